"""Lowering a node once for each rank that its inputs may have."""

from collections.abc import Callable
from typing import Any

from relax_onnx_passes.flow import control

Results = tuple[Any, ...] | None


def lower_each(op: str, inputs: list[Any], lower: Callable[[list[Any]], Results]) -> Results:
    """`lower(inputs)`, for inputs that all have a rank."""
    forked = control.for_either_rank(inputs, lambda ranked: lower_each(op, ranked, lower) or ())
    return tuple(forked) if forked else lower(inputs)
