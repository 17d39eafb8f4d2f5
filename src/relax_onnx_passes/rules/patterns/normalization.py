"""LayerNormalization and RMSNormalization.

Each matches without its scale and bias first, and again at each of them; the longest match is the
one that is read. A scale of another shape therefore still leaves the rest recognized.
"""

from typing import Any

from tvm.relax.dpl import DFPattern

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rewrite.matching import Match
from relax_onnx_passes.rewrite.nodes import node
from relax_onnx_passes.rewrite.patterns import is_onnx
from relax_onnx_passes.rules.patterns.spelling import (
    add,
    div,
    keeps_rank,
    mul,
    number,
    number_of,
    real,
    scalar,
    square,
    sub,
)
from relax_onnx_passes.rules.sets import recognize
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

x, scale, bias, epsilon = real(), real(), real(), scalar()


def _mean(of: DFPattern) -> DFPattern:
    return is_onnx("ReduceMean", of, ...) | is_onnx("GlobalAveragePool", of)


def _over_root(of: DFPattern, variance: DFPattern) -> tuple[DFPattern, DFPattern]:
    """`of / sqrt(variance + epsilon)`, and `1 / sqrt(variance + epsilon)`."""
    padded = add(variance, epsilon)
    root = is_onnx("Sqrt", padded)
    inverse = is_onnx("Reciprocal", root) | div(number(1), root)
    inverse |= is_onnx("Pow", padded, number(-0.5))
    return div(of, root) | mul(of, inverse), inverse


mean = _mean(x)
deviation = sub(x, mean | is_onnx("Identity", mean))  # TensorFlow stops the gradient there
variance = _mean(square(deviation))
standardized, inverse_deviation = _over_root(deviation, variance)
gain = mul(inverse_deviation, scale)
scaled = mul(standardized, scale) | mul(deviation, gain) | standardized
folded = add(mul(x, gain), sub(bias, mul(mean, gain)))  # as TensorFlow arranges it


@recognize.pattern(folded | add(scaled, bias) | scaled)
def spelled_out_layer_norm(match: Match) -> Tensor | None:
    axis = _first_reduced_axis(match, mean)
    if axis is None or axis != _first_reduced_axis(match, variance):
        return None
    if (parameters := _parameters(match, axis, scale, bias)) is None:
        return None
    return node("LayerNormalization", 17, match[x], *parameters, **_attributes(match, axis))


mean_square = _mean(square(x))
unit, inverse_rms = _over_root(x, mean_square)
narrow = real()
widened_unit, _ = _over_root(is_onnx("Cast", narrow) & x, mean_square)
rounded = is_onnx("Cast", widened_unit | unit)


@recognize.pattern(mul(rounded | unit, scale) | mul(x, mul(inverse_rms, scale)) | unit)
def spelled_out_rms_norm(match: Match) -> Tensor | None:
    axis = _first_reduced_axis(match, mean_square)
    if axis is None or (parameters := _parameters(match, axis, scale)) is None:
        return None
    source = match[x]
    if narrow in match:  # models in half precision widen x for this alone
        if source.dtype != dtypes.FLOAT32 or match[narrow].dtype != match[scale].dtype:
            return None
        if match[narrow].dtype in dtypes.HALVES:
            source = match[narrow]
    return node("RMSNormalization", 23, source, *parameters, **_attributes(match, axis))


def _first_reduced_axis(match: Match, reduction: DFPattern) -> int | None:
    """The axis from which on a mean reduces all of them, if it does and keeps them as ones."""
    rank = match[x].ndim
    if match.node(reduction).op == "GlobalAveragePool":
        return 2 if rank > 2 else None
    attributes, (_, *operand) = match.attributes(reduction), match.inputs(reduction)
    axes = attributes.get("axes")
    if operand and operand[0] is not None:
        axes = None if operand[0].value is None else operand[0].ints()
    if not axes or not attributes["keepdims"] or match[reduction].ndim != rank:
        return None
    reduced = sorted(axis % rank for axis in axes)
    return reduced[0] if reduced == [*range(reduced[0], rank)] else None


def _parameters(match: Match, axis: int, *parts: DFPattern) -> list[Tensor | None] | None:
    """The scale and the bias, if each has just the normalized dims. No scale is one of ones."""
    source = match[x]
    shape = source.shape[axis:]
    if not keeps_rank(match, source):
        return None
    for parameter in (match[part] for part in parts if part in match):
        expected = (1,) * (parameter.ndim - len(shape)) + shape
        if parameter.ndim != len(expected) or not all(map(dims.same, parameter.shape, expected)):
            return None
    found = [match[part].reshape(shape) if part in match else None for part in parts]
    return [op.full(shape, 1, source.dtype) if found[0] is None else found[0], *found[1:]]


def _attributes(match: Match, axis: int) -> dict[str, Any]:
    dtype = match[x].dtype
    stash = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype
    return {"axis": axis, "epsilon": number_of(match[epsilon]), "stash_type": dtypes.to_code(stash)}
