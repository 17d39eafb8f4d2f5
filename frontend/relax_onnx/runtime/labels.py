"""Strings and maps as callers have them, and as the numbers that compiled code takes and gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relax_onnx_passes import OnnxError
from relax_onnx_passes.dialect.signature import Signature, ValueType


class Codes:
    """One run's codes: the model's own, and a further one for each other string that is fed."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._fed: dict[str, int] = {}

    def encode(self, strings: np.ndarray) -> np.ndarray:
        known, fed = self._signature.codes, self._fed
        texts = strings.ravel().tolist()
        codes = [*map(known.get, texts)]
        if None in codes:
            codes = [
                fed.setdefault(text, len(known) + len(fed)) if code is None else code
                for text, code in zip(texts, codes)
            ]
        return np.array(codes, np.int64).reshape(strings.shape)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        own = self._signature.strings
        texts = (*own, *self._fed) if self._fed else own
        return np.array([texts[code] for code in codes.ravel().tolist()], object).reshape(
            codes.shape
        )


def as_strings(value: Any, name: str) -> np.ndarray:
    """An array of `str`. As in ONNX Runtime, None and NaN among objects count as their text."""
    array = np.asarray(value, None if hasattr(value, "__array__") else object)
    if array.dtype.kind not in "OSUT":
        raise OnnxError(f"the input {name!r} must be of type string, not {array.dtype}")
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds <= {str}:
        return array
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        raise OnnxError(f"the input {name!r} cannot be read as a tensor: its rows differ in length")
    texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in items]
    return np.array(texts, object).reshape(array.shape)


def as_row(value: Any, ty: ValueType, name: str) -> np.ndarray:
    """A map's values for the type's keys, 0 where it has none. Without keys, all in their order."""
    if not isinstance(value, Mapping):
        raise OnnxError(f"the input {name!r} is a map: feed a dict, not {type(value).__name__}")
    kind = str if ty.keys and isinstance(ty.keys[0], str) else int | np.integer
    if not all(isinstance(key, kind) for key in value):
        raise OnnxError(f"the input {name!r} is a {ty}, but has a key of another type")
    keys = ty.keys or sorted(value)
    try:
        return np.array([value.get(key, 0) for key in keys], ty.dtype).reshape(1, len(keys))
    except (TypeError, ValueError, OverflowError):
        raise OnnxError(f"the input {name!r} is a {ty}, but has a value of another type") from None


def as_maps(rows: np.ndarray, ty: ValueType) -> list[dict[int | str, float]]:
    return [dict(zip(ty.keys, row)) for row in rows.tolist()]
