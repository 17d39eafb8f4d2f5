"""Comparing an engine with a witness, and finding the first node on which they part."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import onnx

from relax_onnx.diagnosis.comparison import Comparison, Tolerance
from relax_onnx.diagnosis.cutting import Case, Cutter
from relax_onnx.diagnosis.engines import Engine
from relax_onnx.diagnosis.quantization import slack_of_outputs


@dataclass(frozen=True)
class Outcome:
    """How each output compares, or else the error that the engine raised."""

    outputs: dict[str, Comparison]
    error: str | None = None

    @property
    def problem(self) -> str | None:
        problems = (f"{name!r}: {c.problem}" for name, c in self.outputs.items() if c.problem)
        return self.error or next(problems, None)

    def fails_like(self, other: "Outcome") -> bool:
        return self.problem is not None and (self.error is None) == (other.error is None)


@dataclass(frozen=True)
class Finding:
    node: onnx.NodeProto
    case: Case  # the smallest part of the model that was found to fail
    outcome: Outcome


def attempt(engine: Engine, case: Case, tolerance: Tolerance) -> Outcome:
    try:
        actual = engine(case.model, case.feeds)
    except Exception as error:  # any failure of the engine under test is a result
        return Outcome({}, str(error).strip() or type(error).__name__)
    names = [value.name for value in case.model.proto.graph.output]
    comparisons = map(tolerance.compare, actual, case.expected, slack_of_outputs(case.model))
    return Outcome(dict(zip(names, comparisons)))


def locate(cutter: Cutter, run: Callable[[Case], Outcome], failure: Outcome) -> Finding | None:
    """The first node that goes wrong in the way that the whole model does."""
    for search in (_first_wrong_value, _shortest_failing_prefix):
        position = search(cutter, run, failure)
        if position is not None and (finding := _shrink(cutter, run, failure, position)):
            return finding
    return None


def _first_wrong_value(
    cutter: Cutter, run: Callable[[Case], Outcome], failure: Outcome
) -> int | None:
    """One run with every value as an output. That undoes fusion, so it can hide a fault."""
    if failure.error:
        return None
    everything = range(len(cutter.nodes))
    outputs = run(cutter.cut(everything, cutter.used_outputs(everything))).outputs
    wrong = {name for name, comparison in outputs.items() if comparison.problem}
    return next((i for i, node in enumerate(cutter.nodes) if wrong.intersection(node.output)), None)


def _shortest_failing_prefix(
    cutter: Cutter, run: Callable[[Case], Outcome], failure: Outcome
) -> int | None:
    def fails(last: int) -> bool:
        prefix = range(last + 1)
        return run(cutter.cut(prefix, cutter.used_outputs(prefix, last + 1))).fails_like(failure)

    count = len(cutter.nodes)
    return bisect.bisect_left(range(count - 1), True, key=fails) if count else None


def _shrink(
    cutter: Cutter, run: Callable[[Case], Outcome], failure: Outcome, position: int
) -> Finding | None:
    """The node alone if that fails, and else with twice as many of its ancestors each time."""
    ancestry, outputs = cutter.ancestry(position), cutter.used_outputs([position])
    for power in range((len(ancestry) - 1).bit_length() + 1):
        case = cutter.cut(ancestry[-(2**power) :], outputs)
        if (outcome := run(case)).fails_like(failure):
            return Finding(cutter.nodes[position], case, outcome)
    return None
