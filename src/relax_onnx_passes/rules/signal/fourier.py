"""The discrete Fourier transform of each row: by matrix products where the length suits them.

A complex tensor has a last axis of 2; a last axis of 1 is a real one.
"""

import math

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.signal.fft import fft
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim

FORWARD, INVERSE = -1, 1  # the sign of the exponent

_MAX_DENSE = 512  # the longest transform that is one matrix


def transform(z: Tensor, bins: Dim, sign: int) -> Tensor:
    """The first `bins` frequencies of `z`, which is [rows, length, parts]. It is not normalized."""
    length = z.shape[1]
    if dims.is_static(length):
        if length <= _MAX_DENSE:
            return _dense(z, bins, sign)
        divisor = next(d for d in range(math.isqrt(length), 0, -1) if length % d == 0)
        if length // divisor <= _MAX_DENSE:
            return op.narrow(_factored(z, divisor, length // divisor, sign), 1, 0, bins)
    return fft(z, bins, sign)


def resized(z: Tensor, length: Dim) -> Tensor:
    """The rows cut to `length`, or filled up with zeros."""
    if dims.provable(length <= z.shape[1]):
        return op.narrow(z, 1, 0, length)
    padded = op.pad(z, (0, 0, 0), (0, length - z.shape[1], 0))
    return op.conform(padded, sc.replaced(z.shape, 1, length), "the signal")


def _roots(steps: Tensor, period: Dim, sign: int) -> Tensor:
    """`exp(sign * 2j * pi * steps / period)` in float64, with the steps reduced exactly first."""
    period = op.constant([sc.maximum(period, 1)], np.int64)
    angle = (steps % period).astype(np.float64) / period.astype(np.float64) * (sign * math.tau)
    return op.stack([op.cos(angle), op.sin(angle)], -1)


def _products(rows: Dim, columns: Dim) -> Tensor:
    return op.expand_dims(op.arange(rows), 1) * op.arange(columns)


def _times_j(z: Tensor) -> Tensor:
    return op.flip(z, z.ndim - 1) * op.constant([-1, 1], z.dtype)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """The product of a real or complex `a` and a complex `b`."""
    if a.shape[-1] == 1:
        return a * b
    return op.narrow(a, -1, 0, 1) * b + op.narrow(a, -1, 1, 1) * _times_j(b)


def _dense(z: Tensor, bins: Dim, sign: int) -> Tensor:
    """The definition, along the axis before the last."""
    *rows, length, parts = z.shape
    roots = _roots(_products(length, bins), length, sign).astype(z.dtype)
    matrix = op.stack([roots, _times_j(roots)][:parts], 1).reshape([length * parts, bins * 2])
    return (z.reshape([dims.product(rows), length * parts]) @ matrix).reshape([*rows, bins, 2])


def _factored(z: Tensor, first: Dim, second: Dim, sign: int) -> Tensor:
    """Cooley and Tukey's step, for a length of `first * second`."""
    rows, length, parts = z.shape
    z = _dense(z.reshape([rows, first, second, parts]).transpose(0, 2, 1, 3), first, sign)
    z = _multiply(z, _roots(_products(second, first), length, sign).astype(z.dtype))
    z = _dense(z.transpose(0, 2, 1, 3), second, sign)
    return z.transpose(0, 2, 1, 3).reshape([rows, length, 2])
