"""The words in which the patterns are written. Sums and products match in either order."""

import functools
from typing import Any

import numpy as np
from tvm.relax.dpl import DFPattern

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.rewrite.matching import Match
from relax_onnx_passes.rewrite.patterns import is_onnx, such_that
from relax_onnx_passes.tensor.core import Tensor

add, sub, mul, div = (functools.partial(is_onnx, name) for name in ("Add", "Sub", "Mul", "Div"))

_RELATIVE_ERRORS = {"float32": 1e-6, "float64": 2e-15}  # of a constant written with fewer digits


def is_real(x: Any) -> bool:
    """Whether `x` is a tensor of one of the four types that floating-point operators take."""
    return isinstance(x, Tensor) and x.dtype in (*dtypes.HALVES, np.float32, np.float64)


def real() -> DFPattern:
    return such_that(is_real)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.value is not None and x.value.size == 1


def scalar() -> DFPattern:
    """A constant of one element, which `number_of` reads."""
    return such_that(_is_scalar)


def number_of(x: Tensor) -> float:
    assert x.value is not None
    return float(x.value.item())


def number(wanted: float) -> DFPattern:
    """A constant of one element that is `wanted`, as nearly as its type can hold that."""

    def is_wanted(x: Any) -> bool:
        if not _is_scalar(x):
            return False
        nearest = float(x.dtype.type(wanted)) if x.is_float else wanted
        return abs(number_of(x) - nearest) <= abs(nearest) * _RELATIVE_ERRORS.get(x.dtype.name, 0)

    return such_that(is_wanted)


def times(x: DFPattern, factor: float) -> DFPattern:
    return mul(x, number(factor)) | div(x, number(1 / factor))


def product(a: DFPattern, b: DFPattern, c: DFPattern) -> DFPattern:
    """Three factors, however they are bracketed."""
    return mul(mul(a, b), c) | mul(mul(a, c), b) | mul(mul(b, c), a)


def square(x: DFPattern) -> DFPattern:
    return is_onnx("Pow", x, number(2)) | mul(x, x)


def keeps_rank(match: Match, x: Tensor) -> bool:
    """A constant such as `[[0.5]]` would add axes to the result."""
    return all(operand.ndim <= x.ndim for operand in match.inputs() if operand is not None)
