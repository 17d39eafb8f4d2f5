"""GELU and SiLU."""

import math

from tvm.relax.dpl import DFPattern

from relax_onnx_passes.rewrite.matching import Match
from relax_onnx_passes.rewrite.nodes import node
from relax_onnx_passes.rewrite.patterns import is_onnx
from relax_onnx_passes.rules.patterns.spelling import (
    add,
    keeps_rank,
    mul,
    number,
    number_of,
    product,
    real,
    scalar,
    square,
    times,
)
from relax_onnx_passes.rules.sets import recognize
from relax_onnx_passes.tensor.core import Tensor

x = real()


def _gelu(curve: DFPattern) -> DFPattern:
    """`x * (1 + curve) / 2`."""
    gate = add(curve, number(1))
    return times(mul(x, gate), 0.5) | mul(times(x, 0.5), gate) | mul(x, times(gate, 0.5))


def _applies(match: Match, costly: DFPattern) -> bool:
    return keeps_rank(match, match[x]) and match.is_private(costly)


erf = is_onnx("Erf", times(x, math.sqrt(0.5)))


@recognize.pattern(_gelu(erf))
def spelled_out_gelu(match: Match) -> Tensor | None:
    return node("Gelu", 20, match[x]) if _applies(match, erf) else None


outer, inner = number(math.sqrt(2 / math.pi)), number(0.044715)
quadratic = mul(inner, square(x)) | mul(mul(inner, x), x)
cubic = mul(inner, is_onnx("Pow", x, number(3)) | mul(square(x), x)) | mul(quadratic, x)
tanh = is_onnx("Tanh", mul(outer, add(x, cubic)) | product(outer, x, add(number(1), quadratic)))


@recognize.pattern(_gelu(tanh))
def spelled_out_gelu_tanh(match: Match) -> Tensor | None:
    return node("Gelu", 20, match[x], approximate="tanh") if _applies(match, tanh) else None


alpha = scalar()
sigmoid = is_onnx("Sigmoid", x | mul(x, alpha))


@recognize.pattern(mul(x, sigmoid))
def spelled_out_swish(match: Match) -> Tensor | None:
    slope = number_of(match[alpha]) if alpha in match else 1.0
    return node("Swish", 24, match[x], alpha=slope) if _applies(match, sigmoid) else None
