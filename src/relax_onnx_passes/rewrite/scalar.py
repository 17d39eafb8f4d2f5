"""The name under which users' rules import `tir.scalar`."""

from relax_onnx_passes.tir.scalar import *  # noqa: F403
