"""The name under which users' rules import `tensor.op`."""

from relax_onnx_passes.tensor.op import *  # noqa: F403
