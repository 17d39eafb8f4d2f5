"""The name under which users' rules import `tir.loops`."""

from relax_onnx_passes.tir.loops import *  # noqa: F403
