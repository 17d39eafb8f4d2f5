"""Operators that make a tensor from attributes, a shape or a few scalars."""

import numpy as np
from tvm import tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir.scalar import Dim


@lower("Constant", 1, 25)
def constant(**attributes: object) -> Tensor:
    op.require(len(attributes) == 1, "it must have exactly one value")
    ((name, value),) = attributes.items()
    if name.startswith(("value_float", "value_int")):
        return op.constant(np.array(value, np.float32 if "float" in name else np.int64))
    op.require(isinstance(value, np.ndarray), "strings are not supported")
    return op.constant(value)


@lower("ConstantOfShape", 9, 25)
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = op.constant(np.float32(0) if value is None else value)
    return op.broadcast_to(fill.reshape(()), op.read_sizes(shape))


@lower("Shape", 1, 25, widen=False)
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return op.constant(x.shape[start:end], np.int64)


@lower("Size", 1, 25, widen=False)
def size(x: Tensor) -> Tensor:
    return op.constant(x.size, np.int64)


@lower("EyeLike", 9, 22, widen=False)
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    op.require(x.ndim == 2, f"the input must be a matrix, not {x}")
    rows, columns = map(op.arange, x.shape)
    diagonal = op.equal(columns - op.expand_dims(rows, 1), k)
    return diagonal.astype(x.dtype if dtype is None else dtypes.from_code(dtype))


@lower("Range", 11, 27, widen=False)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """`start + i * delta`, for each `i` below `ceil((limit - start) / delta)`."""
    dtype = start.dtype
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    if dtype in dtypes.HALVES:
        op.require(stash_type in (1, 11), "stash_type must be float or double")
        start, limit, delta = (
            x.astype(dtypes.from_code(stash_type)) for x in (start, limit, delta)
        )
    op.require(delta.astype(bool), "delta is 0")
    values = op.arange(_length(start, limit, delta), start.dtype)
    if delta.value is None or delta.value != 1:
        values = values * delta
    if start.value is None or start.value != 0 or delta.value is None or delta.value < 0:
        values = values + start
    return values.astype(dtype)


def _length(*operands: Tensor) -> Dim:
    whole = [x for x in map(_as_integer, operands) if x is not None]
    if len(whole) == len(operands):
        start, limit, delta = whole
        count = (op.where(delta > 0, limit - start, start - limit) - 1) // abs(delta) + 1
    else:
        start, limit, delta = (x.astype(np.float64) for x in operands)
        steps = op.ceil((limit - start) / delta)
        op.require(steps < 2.0**62, "the length is NaN or too large")
        count = op.where(steps > 0, steps, 0).astype(np.int64)
    return op.read_sizes(op.maximum(count, 0), "the length")[0]


def _as_integer(x: Tensor) -> Tensor | None:
    """A scalar as an int64, if it is known to be whole: a float range up to a dim has that dim."""
    if not x.is_float:
        return x.astype(np.int64)
    exact = 2 ** (np.finfo(x.dtype).nmant + 1)
    item = None if x.known is None else x.known.item()
    if isinstance(item, tirx.FloatImm):
        item = item.value
    if isinstance(item, float) and item.is_integer() and abs(item) <= exact:
        return op.constant(int(item), np.int64)
    if isinstance(item, tirx.Cast) and str(item.value.ty.dtype) == "int64":
        whole = op.constant(item.value, np.int64)
        op.require(abs(whole) <= exact, f"a bound is too large to count to in {x.dtype}")
        return whole
    return None
