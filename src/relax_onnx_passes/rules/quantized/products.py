"""Products and convolutions of quantized tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators.quantization import integer_convolution, integer_matmul
from relax_onnx_passes.rules.nn.convolution import add_bias, checked_operands
from relax_onnx_passes.rules.quantized.quantization import centered, requantized, spread, within
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


@lower("MatMulInteger", 10, 10)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return integer_product(a, None if a_zero is None else _per_row(a_zero), b, b_zero)


@lower("QLinearMatMul", 10, 21)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    total = integer_product(a, _per_row(a_zero), b, b_zero)
    return requantized(total, _per_row(a_scale) * b_scale, y_scale, y_zero)


def integer_product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`, as int32; as float32 if one of them is a float8."""
    a_zero = None if a_zero is None else within(a_zero, a)
    b_zero = None if b_zero is None else within(b_zero, b)
    is_by_column = b_zero is None or all(map(dims.is_one, b_zero.shape[:-1]))
    is_plain = a.ndim > 0 and b.ndim == 2 and (a_zero is None or not a_zero.ndim) and is_by_column
    if is_plain and a.dtype in BYTES and b.dtype in BYTES:
        depth = dims.require_equal(a.shape[-1], b.shape[0], "the inner dimensions differ")
        a, b = a.reshape([*a.shape[:-1], depth]), b.reshape([depth, b.shape[1]])
        b_zero = None if b_zero is None else b_zero.reshape([b_zero.size])
        return integer_matmul(a, b, a_zero, b_zero)
    a, b = centered(a, a_zero), centered(b, b_zero)
    return a @ b if a.dtype == b.dtype else a.astype(np.float32) @ b.astype(np.float32)


@lower("ConvInteger", 10, 10)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **window: Any,
) -> Tensor:
    x, w = checked_operands(x, w, group, kernel_shape)
    x_zero = None if x_zero is None else x_zero.reshape(())
    w_zero = None if w_zero is None else spread(w_zero, w, 0)
    w_zero = None if w_zero is None else w_zero.reshape([w_zero.size])
    return integer_convolution(x, w, x_zero, w_zero, group=group, **window)


@lower("QLinearConv", 10, 10)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None,
    **attributes: Any,
) -> Tensor:
    total = add_bias(conv_integer(x, w, x_zero, w_zero, **attributes), bias)
    return requantized(total, x_scale.reshape(()) * spread(w_scale, total, 1), y_scale, y_zero)


def _per_row(parameter: Tensor) -> Tensor:
    is_vector = parameter.ndim == 1 and not dims.is_one(parameter.size)
    return op.expand_dims(parameter, 1) if is_vector else parameter
