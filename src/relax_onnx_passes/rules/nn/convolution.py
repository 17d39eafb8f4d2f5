"""Convolution."""

from collections.abc import Sequence
from typing import Any

from relax_onnx_passes.operators.convolution import plain_convolution
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc


@lower("Conv", 1, 22)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    x, w = checked_operands(x, w, group, kernel_shape)
    return add_bias(plain_convolution(x, w, group=group, **attributes), b)


def checked_operands(
    x: Tensor, w: Tensor, group: int, kernel_shape: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    w = checked_filters(x, w, group, kernel_shape)
    return op.conform(x, sc.replaced(x.shape, 1, w.shape[1] * group), "X"), w


def checked_filters(x: Tensor, w: Tensor, group: int, kernel_shape: Sequence[int] | None) -> Tensor:
    op.require(x.ndim == w.ndim > 2, f"X is {x} and W is {w}, but they need one rank, 3 or more")
    op.require(group > 0, "group must be positive")
    op.require(sc.equal(w.shape[0] % group, 0), f"W is {w}, which has no {group} equal groups")
    return op.conform(w, (*w.shape[:2], *kernel_shape), "W") if kernel_shape else w


def add_bias(y: Tensor, b: Tensor | None) -> Tensor:
    if b is None:
        return y
    # At the full rank, since `ConvertLayout` cannot carry a layout past a shorter operand.
    return y + op.conform(b, [y.shape[1]], "B").reshape([1, y.shape[1], *[1] * (y.ndim - 2)])
