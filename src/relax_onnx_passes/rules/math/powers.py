"""Powers and roots."""

from collections.abc import Callable

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc


@lower("Sqrt", 6, 13)
def sqrt(x: Tensor) -> Tensor:
    return op.sqrt(x)


@lower("Pow", 7, 15)
def power(x: Tensor, y: Tensor) -> Tensor:
    """Integer powers of integers are exact, wrap around, and round toward zero if negative."""
    if y.value is not None and y.value.size == 1:
        shape = dims.broadcast_shapes(x.shape, y.shape)
        exponent = y.value.item()
        if x.is_float and exponent in _CHEAP_POWERS:
            return _CHEAP_POWERS[exponent](x).reshape(shape)
        if not x.is_float and exponent >= 0 and float(exponent).is_integer():
            return _by_squaring(x, int(exponent)).reshape(shape)
    if not x.is_float and not y.is_float:
        return _integer_power(x, y)
    common = np.result_type(x.dtype, y.dtype)
    return (x.astype(common) ** y.astype(common)).astype(x.dtype)


def _half_power(x: Tensor) -> Tensor:
    """Unlike a square root, a power gives +0 for -0 and infinity for minus infinity."""
    return op.where(op.equal(x, -np.inf), np.inf, abs(op.sqrt(x)))


def _three_quarters_power(x: Tensor) -> Tensor:
    root = _half_power(x)
    return root * op.sqrt(root)


# Within two roundings of `pow`, with the same special values, and they vectorize.
_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _half_power(x),
    0.5: _half_power,
    0.75: _three_quarters_power,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _by_squaring(x: Tensor, exponent: int) -> Tensor:
    if exponent <= 1:
        return x if exponent else op.full(x.shape, 1, x.dtype)
    even = _by_squaring(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    shape = dims.broadcast_shapes(x.shape, y.shape)
    # Unsigned products wrap around, and a negative exponent keeps its parity.
    bases, exponents = (op.broadcast_to(v.astype(np.uint64), shape) for v in (x, y))
    one = sc.as_expr(1, "uint64")

    def multiply_squares(result: loops.Buffer) -> None:
        with loops.grid(shape) as i:
            square, bits = loops.variable(bases[i]), loops.variable(exponents[i])
            result[i] = one
            with loops.repeat_while(bits.value >= one):
                result[i] *= sc.select(sc.equal(bits.value & one, one), square.value, one)
                square.value *= square.value
                bits.value >>= one

    result = op.procedure([(shape, np.uint64)], multiply_squares)[0].astype(x.dtype)
    if y.dtype.kind == "u":
        return result
    op.require(~(op.equal(x, 0) & (y < 0)), "the integer 0 is raised to a negative power")
    return op.where((y < 0) & ((x < -1) | (x > 1)), 0, result)
