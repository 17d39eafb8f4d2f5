"""Running totals along an axis."""

import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import tirx

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor, respell
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape


@lower("CumSum", 11, 14)
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _accumulate(x, axis.item(), operator.add, 0 if exclusive else None, bool(reverse))


@lower("CumProd", 26, 26)
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _accumulate(x, axis.item(), operator.mul, 1 if exclusive else None, bool(reverse))


@lower("LogCumSumExp", 29, 29)
def log_cum_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    # In float32, a long sum would stop growing.
    return _accumulate(x.astype(np.float64), axis, _log_add_exp).astype(x.dtype)


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    """The difference of equal infinities is NaN, so equal operands are a case of their own."""
    excess = sc.select(sc.equal(a, b), math.log(2), tirx.log1p(tirx.exp(-sc.absolute(a - b))))
    return sc.maximum(a, b) + excess


def _accumulate(
    x: Tensor,
    axis: Dim,
    combine: Callable[[Scalar, Scalar], Scalar],
    start: Scalar | None = None,
    reverse: bool = False,
) -> Tensor:
    """Combine the elements up to each one; given `start`, that and the elements before each."""
    outer, length, inner = shape = _around(x.shape, axis)
    items = respell(x, shape)

    def at(step: Dim) -> Dim:
        return length - 1 - step if reverse else step

    def scan(result: loops.Buffer) -> None:
        with loops.parallel([outer]) as (i,), loops.when(length > 0):
            with loops.loop(inner) as j:
                result[i, at(0), j] = items[i, at(0), j] if start is None else start
            with loops.grid([length - 1, inner]) as (step, j):
                item = items[i, at(step + 1 if start is None else step), j]
                result[i, at(step + 1), j] = combine(result[i, at(step), j], item)

    return (
        x if dims.same(x.size, 0) else respell(op.procedure([(shape, x.dtype)], scan)[0], x.shape)
    )


def _around(shape: Shape, axis: Dim) -> Shape:
    """The number of elements before, along and after an axis that may be known only at run time."""
    rank = len(shape)
    op.require(sc.all_of(axis >= -rank, axis < rank), f"the axis is out of range for rank {rank}")
    axis = dims.settle(axis % max(rank, 1))
    return tuple(
        dims.settle(dims.product(sc.select(side(k, axis), dim, 1) for k, dim in enumerate(shape)))
        for side in (operator.lt, sc.equal, operator.gt)
    )
