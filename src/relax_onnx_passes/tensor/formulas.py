"""Arithmetic on dims that stays a formula, and so leaves no kernel.

TVM's analyzer takes integers for unbounded and floats for reals. So a formula holds only what means
the same to it as to the processor: integers that do not overflow, floored division by a positive
number, and at its very top a conversion to float. Each function here gives None for anything else,
which is then computed on tensors, when the model runs.
"""

from collections.abc import Callable, Sequence

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.builder import current
from relax_onnx_passes.tensor.core import MAX_SYMBOLIC_ELEMENTS, Tensor, constant
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_MAX_NODES = 96  # a formula that reads a value twice doubles at each step
_HUGE = 1 << 62

# A formula that could overflow is kept if that takes dims that multiply to more than this.
_INT32_ELEMENTS = 1 << 18
_INT64_ELEMENTS = 1 << 24


def apply(
    formula: Callable[..., Scalar], operands: Sequence[Tensor], shape: Shape, dtype: np.dtype
) -> Tensor | None:
    """`formula` on each element of tensors whose elements are known, broadcast to `shape`."""
    if np.prod(shape) > MAX_SYMBOLIC_ELEMENTS or any(x.is_float for x in operands):
        return None
    columns = [np.broadcast_to(x.known, shape).ravel().tolist() for x in operands]  # type: ignore[arg-type]
    if any(dims.is_static(item) and item >= 1 << 63 for column in columns for item in column):
        return None
    return _tensor([formula(*row) for row in zip(*columns)], shape, dtype)


def reduced(formula: Callable[[Scalar, Scalar], Scalar], x: Tensor) -> Tensor | None:
    """All the known elements of `x`, combined."""
    assert x.known is not None
    total, *rest = (Tensor((), x.dtype, known=item.reshape(())) for item in x.known.reshape(-1, 1))
    for item in rest:
        if (combined := apply(formula, [total, item], (), x.dtype)) is None:
            return None
        total = combined
    return total


def converted(x: Tensor, dtype: np.dtype) -> Tensor | None:
    """A tensor of formulas in another type."""
    if x.known is None or x.value is not None or x.is_float:
        return None
    items = [dims.simplify(sc.cast(item, "int64")) for item in x.known.flat]
    if dtype in (np.float32, np.float64):
        return constant(items, dtype).reshape(x.shape)
    return _tensor(items, x.shape, dtype) if dtype in (np.int32, np.int64) else None


def _tensor(items: list[Scalar], shape: Shape, dtype: np.dtype) -> Tensor | None:
    if any(item is None or dims.node_count(item) > _MAX_NODES for item in items):
        return None
    if dtype != dtypes.BOOL:
        doubtful = [item for item in items if not _fits(item, dtype)]
        is_wide = dtypes.bits(dtype) == 64
        elements = _INT64_ELEMENTS if is_wide else _INT32_ELEMENTS
        if not all(_fits(item, dtype, elements) for item in doubtful):
            return None
        for item in () if is_wide else doubtful:
            limits = np.iinfo(dtype)
            fits = sc.all_of(item >= int(limits.min), item <= int(limits.max))
            dims.require(fits, f"the size {dims.spell(item)} is too large for {dtype}")
    return constant(items, dtype).reshape(shape)


def _fits(value: Dim, dtype: np.dtype, elements: int | None = None) -> bool:
    """Whether `dtype` holds `value`: always, or while its dims multiply to at most `elements`."""
    low, high = current().facts.range(value, elements)
    limits = np.iinfo(dtype)
    if dims.is_static(value):
        return bool(limits.min <= value <= limits.max and value < 1 << 63)
    return bool(max(limits.min, -_HUGE) <= low and high <= min(limits.max, _HUGE))


def _unless_huge(formula: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """TVM's own arithmetic would overflow on constants such as INT64_MAX."""

    def guarded(*operands: Dim) -> Scalar:
        is_huge = any(dims.is_static(x) and abs(x) >= _HUGE for x in operands)
        return None if is_huge and not dims.is_static(*operands) else formula(*operands)

    return guarded


def _saturating(comparison: Callable[[Dim, Dim], Scalar]) -> Callable[[Dim, Dim], Scalar]:
    """No formula is huge, so all huge constants of one sign compare with it alike."""

    def compare(a: Dim, b: Dim) -> Scalar:
        if dims.is_static(a, b):
            return comparison(a, b)
        if dims.is_static(a) and abs(a) > _HUGE:
            return comparison(a, 0)
        return comparison(0, b) if dims.is_static(b) and abs(b) > _HUGE else comparison(a, b)

    return compare


less = _saturating(lambda a, b: a < b)
less_equal = _saturating(lambda a, b: a <= b)
add = _unless_huge(lambda a, b: a + b)
subtract = _unless_huge(lambda a, b: a - b)


def equal(a: Scalar, b: Scalar) -> Scalar:
    if any(sc.is_symbolic(x) and sc.dtype_of(x) == "bool" for x in (a, b)):
        return sc.negate(either(a, b))
    return _saturating(sc.equal)(a, b)


def either(a: Scalar, b: Scalar) -> Scalar:
    """Exclusive or. TVM cannot compile a comparison of truth values."""
    return sc.any_of(sc.all_of(a, sc.negate(b)), sc.all_of(sc.negate(a), b))


def negative(a: Dim) -> Dim:
    return 0 - a


def absolute(a: Dim) -> Dim:
    return a if dims.provable(a >= 0) else sc.maximum(a, 0 - a)


def minimum(a: Dim, b: Dim) -> Dim:
    first = less_equal(a, b)
    return sc.select(first, a, b) if dims.is_static(first) else sc.minimum(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    first = less_equal(b, a)
    return sc.select(first, a, b) if dims.is_static(first) else sc.maximum(a, b)


def sign(a: Dim) -> Dim:
    return sc.clamp(a, -1, 1)


@_unless_huge
def multiply(a: Dim, b: Dim) -> Dim:
    if dims.is_static(a, b):
        return a * b
    return dims.product([a, b]) if _fits(a * b, dtypes.INT64, _INT64_ELEMENTS) else None


def _by_positive(formula: Callable[[Dim, Dim], Dim], flips: bool) -> Callable[..., Scalar]:
    """A division for any sign of the divisor, from one for a positive divisor.

    Dims are evaluated before the checks that would catch a zero, so that counts as 1.
    """

    @_unless_huge
    def division(a: Dim, b: Dim) -> Dim:
        # TVM's analysis of one division by a dim inside another may never end.
        if sc.is_symbolic(b) and any(map(dims.has_hard_division, (a, b))):
            return None
        if dims.provable(b >= 0):
            result = formula(a, b)
            # Simplifying can turn a constant divisor negative.
            return None if dims.has_nested_hard_divisions(dims.simplify(result)) else result
        if not dims.provable(b <= 0):
            return None
        result = formula(dims.simplify(0 - a), dims.simplify(0 - b))
        return 0 - result if flips else result

    return division


def _truncated(a: Dim, b: Dim) -> Dim:
    if dims.provable(a >= 0):
        return dims.quotient([a], [b])
    return _floored(sc.maximum(a, 0), b) - _floored(sc.maximum(0 - a, 0), b)


def _floored(a: Dim, b: Dim) -> Dim:
    return a // sc.maximum(b, 1)


divide = _by_positive(_truncated, flips=False)
floor_divide = _by_positive(_floored, flips=False)
floor_mod = _by_positive(lambda a, b: a % sc.maximum(b, 1), flips=True)
