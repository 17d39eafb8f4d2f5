"""Quantized tensors and their products. Codes stay as narrow as the file stored them."""

from typing import Any

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators.convolution import convolved_shape, plain_convolution
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.narrow import unpack_bits
from relax_onnx_passes.tensor.operator import operator
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

INT32 = np.dtype(np.int32)


def centered(x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero`, as int32 or float32."""
    x = x.astype(np.float32 if x.is_float else np.int32)
    return x if zero is None else x - zero.astype(x.dtype)


@operator(lambda x, *_, **__: (x.shape, dtypes.FLOAT32), folds=False)
def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int, block: int) -> Tensor:
    """`(x - zero) * scale`. Those two broadcast, once they are `repeated`."""
    steps = centered(x, None if zero is None else repeated(zero, x.shape, axis, block))
    return steps.astype(np.float32) * repeated(scale, x.shape, axis, block).astype(np.float32)


def repeated(parameter: Tensor, shape: sc.Shape, axis: int, block: int) -> Tensor:
    """With `block`, each element of a parameter that is no scalar serves so many along `axis`."""
    if not (block and parameter.ndim):
        return parameter
    if parameter.value is not None and dims.is_static(shape[axis]):
        return op.constant(parameter.value.take(np.arange(shape[axis]) // block, axis))

    def element(*i: Dim) -> Scalar:
        return parameter[sc.replaced(i, axis, i[axis] // block)]

    return op.compute(shape, element, parameter.dtype)


@operator(lambda steps, zero, *, dtype: (steps.shape, np.dtype(dtype)))
def saturate(steps: Tensor, zero: Tensor | None, *, dtype: str) -> Tensor:
    """`round(steps) + zero`, clamped to an integer type of 8 or 16 bits. NaN is its lowest."""
    y, limits = op.round_to_even(steps), np.iinfo(dtype)
    y = y if zero is None else y + zero.astype(y.dtype)
    y = op.where(y > limits.min, op.where(y < limits.max, y, limits.max), limits.min)
    return y.astype(dtype)


def _product(a: Tensor, b: Tensor, *_: Any) -> tuple[sc.Shape, np.dtype]:
    return (*a.shape[:-1], b.shape[1]), INT32


@operator(_product)
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """8-bit rows times an 8-bit matrix. `a_zero` is a scalar, and `b_zero` may be one a column."""
    return centered(a, a_zero) @ centered(b, b_zero)


@operator(lambda x, w, *_, **window: (convolved_shape(x, w, **window), INT32))
def integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **window: Any
) -> Tensor:
    """`x_zero` is a scalar, and `w_zero` may be one a filter. The padding stands for zero."""
    w_zero = w_zero if w_zero is None else op.along(w_zero, 0, w.ndim)
    return plain_convolution(centered(x, x_zero), centered(w, w_zero), **window)


@operator(lambda a, codes, *_, **__: ((*a.shape[:-1], codes.shape[0]), a.dtype), folds=False)
def block_matmul(
    a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int, may_round: bool
) -> Tensor:
    """`a @ ((codes - zeros) * scales).T`, for weights in blocks along their depth.

    Args:
        a: [..., depth] of float32. The last block may reach past the depth.
        codes: [columns, blocks, bytes] of uint8. A byte holds its first code in its lowest bits.
        scales: [columns, blocks], of a float type.
        zeros: [columns, blocks], of a float type or uint8. By default `2 ** (bits - 1)`.
        may_round: Whether a back end may round each block of `a` to integers of 8 bits or more.
    """
    columns, blocks, size = codes.shape
    steps = unpack_bits(codes.reshape([codes.size]), bits=bits, count=codes.size * 8 // bits)
    steps = steps.reshape([columns, blocks, size * 8 // bits]).astype(a.dtype)
    steps -= 1 << (bits - 1) if zeros is None else op.expand_dims(zeros.astype(a.dtype), 2)
    weights = (steps * op.expand_dims(scales.astype(a.dtype), 2)).reshape([columns, -1])
    return a @ op.narrow(weights, 1, 0, a.shape[-1]).transpose(1, 0)
