"""Linear quantization, and the products of quantized tensors."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rewrite.sweep import node
from relax_onnx_passes.rules.nn.convolution import conv
from relax_onnx_passes.rules.sets import lower, upgrade
from relax_onnx_passes.tensor import casts, op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Value
from relax_onnx_passes.tir import scalar as sc


@upgrade("QuantizeLinear", 10, 21)
def quantize_in_float32(x: Value, scale: Value, zero: Value | None, **attributes: Any) -> Value:
    """Only from version 23 does a float16 scale round the quotient to float16."""
    precision = onnx.TensorProto.FLOAT
    return node("QuantizeLinear", 23, x, scale, zero, precision=precision, **attributes)


@lower("QuantizeLinear", 23, 28, widen=False)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int,
    saturate: int,
) -> Tensor:
    implied = np.dtype(np.uint8) if zero is None else zero.dtype
    dtype = dtypes.from_code(output_dtype) if output_dtype else implied
    op.require(zero is None or dtype == implied, f"the zero point is {implied}, but y is {dtype}")
    op.require(dtypes.bits(dtype) <= 16 and dtype != bool, f"it cannot quantize to {dtype}")
    stated = dtypes.from_code(precision) if precision else scale.dtype
    exact = dtypes.FLOAT64 if dtypes.bits(stated) == 64 or stated.kind == "i" else dtypes.FLOAT32

    def rounded(value: Tensor) -> Tensor:
        return (value.astype(stated) if stated in dtypes.HALVES else value).astype(exact)

    steps = rounded(rounded(x) / _spread(rounded(scale), x, axis, block_size))
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return quantized(steps, zero, dtype, bool(saturate))


@lower("DequantizeLinear", 10, 28, widen=False)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtypes.from_code(output_dtype) if output_dtype else scale.dtype
    op.require(dtype in (dtypes.FLOAT32, *dtypes.HALVES), f"it cannot dequantize to {dtype}")
    steps = centered(x, None if zero is None else _spread(zero, x, axis, block_size))
    y = steps.astype(np.float32) * _spread(scale.astype(np.float32), x, axis, block_size)
    return y.astype(dtype)


@lower("DynamicQuantizeLinear", 11, 11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = op.minimum(op.reduce_min(x), 0), op.maximum(op.reduce_max(x), 0)
    scale = op.where(op.equal(low, high), 1, (high - low) / 255)
    zero = quantized(-low / scale, None, np.dtype(np.uint8))
    return quantized(x / scale, zero, zero.dtype), scale, zero


@lower("MatMulInteger", 10, 10)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return centered(a, None if a_zero is None else _per_row(a_zero)) @ centered(b, b_zero)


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
    a, b = centered(a, _per_row(a_zero)), centered(b, b_zero)
    total = a @ b if a.dtype == b.dtype else a.astype(np.float32) @ b.astype(np.float32)
    return requantized(total, _per_row(a_scale) * b_scale, y_scale, y_zero)


@lower("ConvInteger", 10, 10)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **attributes: Any
) -> Tensor:
    return _centered_conv(x, x_zero, w, w_zero, None, attributes)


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
    total = _centered_conv(x, x_zero, w, w_zero, bias, attributes)
    return requantized(total, x_scale.reshape(()) * _spread(w_scale, total, 1), y_scale, y_zero)


def _centered_conv(
    x: Tensor,
    x_zero: Tensor | None,
    w: Tensor,
    w_zero: Tensor | None,
    bias: Tensor | None,
    attributes: dict[str, Any],
) -> Tensor:
    x = centered(x, None if x_zero is None else x_zero.reshape(()))
    w = centered(w, None if w_zero is None else _spread(w_zero, w, 0))
    return conv(x, w, bias, **attributes)


def centered(x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero`, as int32 or float32."""
    x = x.astype(np.float32 if x.is_float else np.int32)
    return x if zero is None else x - _within(zero, x).astype(x.dtype)


def quantized(steps: Tensor, zero: Tensor | None, dtype: np.dtype, saturate: bool = True) -> Tensor:
    """`saturate(round(steps) + zero)`. NaN becomes an integer type's lowest value."""
    y = steps if dtypes.is_float(dtype) else node("Round", 22, steps)
    if zero is not None:
        y = y + _within(zero, y).astype(y.dtype)
    if not dtypes.is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        y = op.where(y > limits.min, op.where(y < limits.max, y, limits.max), limits.min)
    return casts.cast(y, dtype, saturate)


def requantized(total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """An accumulator whose unit is `scale`, quantized anew."""
    steps = total.astype(np.float32) * _within(scale / y_scale, total)
    return quantized(steps, y_zero, y_zero.dtype)


def _within(parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, which may broadcast to `x` but never enlarge it."""
    if dims.is_one(parameter.size):
        return parameter.reshape(())
    return op.broadcastable(parameter, x.shape)


def _per_row(parameter: Tensor) -> Tensor:
    is_vector = parameter.ndim == 1 and not dims.is_one(parameter.size)
    return op.expand_dims(parameter, 1) if is_vector else parameter


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A per-tensor, per-axis or blocked scale or zero point, made to broadcast against `x`."""
    op.require(block_size >= 0, "block_size must not be negative")
    if dims.is_one(parameter.size) and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    axis = dims.axis(axis, x.ndim)
    length = x.shape[axis]
    if not block_size:
        return op.along(op.broadcast_to(parameter, [length]), axis, x.ndim)
    blocks = sc.replaced(x.shape, axis, sc.ceildiv(length, block_size))
    blocked = op.conform(parameter, blocks, "the scale or the zero point")
    if blocked.value is not None and dims.is_static(length):
        return op.constant(blocked.value.take(np.arange(length) // block_size, axis))
    return op.compute(
        x.shape, lambda *i: blocked[sc.replaced(i, axis, i[axis] // block_size)], blocked.dtype
    )
