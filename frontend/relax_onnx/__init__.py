"""Import, compile and run ONNX models on Apache TVM."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax_onnx import backend
    from relax_onnx.importer import from_onnx
    from relax_onnx.inference.binding import IOBinding, OrtValue
    from relax_onnx.inference.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from relax_onnx.inference.session import InferenceSession
    from relax_onnx.session import Session
    from relax_onnx_passes import OnnxError

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OnnxError",
    "OrtValue",
    "RunOptions",
    "Session",
    "SessionOptions",
    "backend",
    "from_onnx",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

_HOMES = {
    "IOBinding": "relax_onnx.inference.binding",
    "InferenceSession": "relax_onnx.inference.session",
    "OnnxError": "relax_onnx_passes",
    "OrtValue": "relax_onnx.inference.binding",
    "Session": "relax_onnx.session",
    "from_onnx": "relax_onnx.importer",
}
_OTHERS_HOME = "relax_onnx.inference.options"


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line's help needs no TVM."""
    if name == "backend":
        return importlib.import_module("relax_onnx.backend")
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, _OTHERS_HOME)), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
