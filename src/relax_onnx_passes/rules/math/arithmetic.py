"""Arithmetic and rounding."""

import functools
import operator
from typing import Literal

import numpy as np
from tvm import relax

from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.elementwise import Elementwise

_fmod = Elementwise(relax.op.mod, np.fmod)


@lower("Add", 7, 14)
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@lower("Sub", 7, 14)
def sub(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@lower("Mul", 7, 14)
def mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@lower("Div", 7, 14)
def div(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero. The lowest one over -1 wraps around, as in NumPy."""
    if a.is_float:
        return a / b
    divisor = _safe_divisor(b)
    return a / b if divisor is b else op.where(op.equal(b, -1), -a, a / divisor)


@lower("Mod", 10, 28)
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    """The remainder has the sign of `b`, or with `fmod` that of `a`."""
    if not a.is_float:
        b = _safe_divisor(b)
        # TVM cannot compile `%` on unsigned vectors, where the two kinds agree anyway.
        return a - a / b * b if fmod or a.dtype.kind == "u" else a % b
    rest = _fmod(a, b)
    if fmod:
        return rest
    opposed = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    magnitude = abs(op.where(opposed, rest + b, rest))
    return op.where(b < 0, -magnitude, magnitude)


def _safe_divisor(b: Tensor) -> Tensor:
    """The integers `b`, checked for 0, with 1 in place of -1: the processor traps on both."""
    op.require(~op.equal(b, 0), "integer division by zero")
    if b.dtype.kind == "u":
        return b
    risky = op.equal(b, -1)
    return b if risky.value is not None and not risky.value.any() else op.where(risky, 1, b)


@lower("Sum", 6, 13)
def total(*inputs: Tensor) -> Tensor:
    return functools.reduce(operator.add, inputs)


@lower("Mean", 6, 13)
def mean(*inputs: Tensor) -> Tensor:
    return total(*inputs) / len(inputs)


@lower("Neg", 6, 13)
def neg(x: Tensor) -> Tensor:
    return -x


@lower("Abs", 6, 13)
def absolute(x: Tensor) -> Tensor:
    return abs(x)


@lower("Reciprocal", 6, 13)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@lower("Floor", 6, 13)
def floor(x: Tensor) -> Tensor:
    return op.floor(x)


@lower("Ceil", 6, 13)
def ceil(x: Tensor) -> Tensor:
    return op.ceil(x)


@lower("Round", 11, 22)
def round_to_even(x: Tensor) -> Tensor:
    return op.round_to_even(x)
