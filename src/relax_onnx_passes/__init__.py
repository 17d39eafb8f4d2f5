"""Relax passes that give raw `onnx.*` calls their exact ONNX meaning.

The names in public.py are imported on first use, so that running a compiled model needs no rules.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from relax_onnx_passes.errors import OnnxError

if TYPE_CHECKING:
    from relax_onnx_passes.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted([OnnxError.__name__, *_public().__all__])
    # `from . import submodule` asks here first, and must not load the rest.
    if not name.startswith("_") and not importlib.util.find_spec(f"{__name__}.{name}"):
        if name in _public().__all__:
            return getattr(_public(), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_public().__all__]


def _public() -> Any:
    return importlib.import_module(f"{__name__}.public")
