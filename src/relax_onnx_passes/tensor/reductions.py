"""Operations that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from relax_onnx_passes.emit import dims
from relax_onnx_passes.tensor import elementwise, formulas, kernels, movement
from relax_onnx_passes.tensor.core import MAX_GROWN_ELEMENTS, Tensor, constant, emit, respell
from relax_onnx_passes.tensor.operator import operator
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.reducers import REDUCERS
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

Axes = int | Sequence[int] | None  # None is all of them


class Reduction:
    """`reduction(x, axes, keepdims)`, as in NumPy. An empty range gives the identity."""

    def __init__(
        self,
        on_constants: np.ufunc,
        on_symbols: Callable[[Scalar, Scalar], Scalar],
        kind: str,
        call: Callable[..., relax.Expr] | None = None,
    ) -> None:
        self._on_constants, self._kind, self._call = on_constants, kind, call
        self._on_symbols, self._identity = on_symbols, REDUCERS[kind].identity

    def __call__(self, x: Tensor, axes: Axes = None, keepdims: Any = False) -> Tensor:
        reduced = sorted(_axis_list(axes, x.ndim))
        shape = reduced_shape(x.shape, reduced, keepdims)
        extents = [x.shape[axis] for axis in reduced]
        if all(map(dims.is_one, extents)):
            return respell(x, shape)
        if dims.same(dims.product(extents), 0):
            return movement.full(shape, self._identity(x.dtype), x.dtype)
        if x.value is not None and x.value.size <= MAX_GROWN_ELEMENTS:
            with np.errstate(all="ignore"):
                total = self._on_constants.reduce(x.value, tuple(reduced), x.dtype)
            return constant(total).reshape(shape)
        if x.known is not None and x.value is None and len(reduced) == x.ndim:
            if (formula := formulas.reduced(self._on_symbols, x)) is not None:
                return formula.reshape(shape)
        if self._call:
            result = emit(self._call(x.expr, reduced, bool(keepdims)), shape, x.dtype)
            return kernels.or_if_empty(result, extents, self._identity(x.dtype))
        return _reduce(x, kind=self._kind, axes=reduced, keepdims=bool(keepdims))


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes)


def reduced_index(index: Shape, inner: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    """The input's index, from the result's and one along `axes`."""
    at = dict(zip(axes, inner))
    kept = (i for axis, i in enumerate(index) if not (keepdims and axis in at))
    rank = len(index) if keepdims else len(index) + len(axes)
    return tuple(at[axis] if axis in at else next(kept) for axis in range(rank))


@operator(lambda x, *, kind, **how: (reduced_shape(x.shape, **how), x.dtype), folds=False)
def _reduce(x: Tensor, *, kind: str, axes: list[int], keepdims: bool) -> Tensor:
    """The reductions that Relax lacks, or whose NaN and identity it gets wrong."""

    def element(*index: Dim) -> Scalar:
        def item(*inner: Dim) -> Scalar:
            return x[reduced_index(index, inner, axes, keepdims)]

        return kernels.reduce_over([x.shape[axis] for axis in axes], item, *REDUCERS[kind])

    return kernels.compute(reduced_shape(x.shape, axes, keepdims), element)


def _axis_list(axes: Axes, rank: int) -> list[int]:
    return dims.axes(
        range(rank) if axes is None else [axes] if isinstance(axes, int) else axes, rank
    )


reduce_sum = Reduction(np.add, formulas.add, "sum", relax.op.sum)
reduce_prod = Reduction(np.multiply, formulas.multiply, "product", relax.op.prod)
reduce_max = Reduction(np.maximum, formulas.maximum, "max")
reduce_min = Reduction(np.minimum, formulas.minimum, "min")
reduce_all = Reduction(np.logical_and, sc.all_of, "all")
reduce_any = Reduction(np.logical_or, sc.any_of, "any")


def reduce_mean(x: Tensor, axes: Axes = None, keepdims: Any = False) -> Tensor:
    count = dims.product(x.shape[axis] for axis in _axis_list(axes, x.ndim))
    divisor = constant(count if x.is_float else sc.maximum(count, 1), np.int64)
    return reduce_sum(x, axes, keepdims) / divisor.astype(x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    return emit(relax.op.nn.softmax(x.expr, dims.axis(axis, x.ndim)), x.shape, x.dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`."""
    a, b = elementwise.as_tensors(a, b)
    dims.require(min(a.ndim, b.ndim) >= 1, f"cannot multiply {a} by {b}")
    if a.ndim == 1:
        return movement.squeeze(matmul(movement.expand_dims(a, 0), b), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return movement.squeeze(matmul(a, movement.expand_dims(b, 1)), -1)
    depth = dims.require_equal(a.shape[-1], b.shape[-2], "the inner dimensions differ")
    batch = dims.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    shape = (*batch, rows, columns)
    if dims.same(depth, 0):
        return movement.full(shape, 0, a.dtype)
    if a.value is not None and b.value is not None and math.prod(shape) <= MAX_GROWN_ELEMENTS:
        with np.errstate(all="ignore"):
            return constant(a.value @ b.value)
    a = movement.align(respell(a, (*a.shape[:-1], depth)), (*batch, rows, depth))
    b = movement.align(respell(b, (*b.shape[:-2], depth, columns)), (*batch, depth, columns))
    return kernels.or_if_empty(emit(relax.op.matmul(a.expr, b.expr), shape, a.dtype), [depth], 0)
