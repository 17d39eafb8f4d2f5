"""Writing dataflow patterns of raw calls, and reading which operators a pattern names."""

import functools
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any

import tvm
from tvm.relax import dpl

from relax_onnx_passes.dialect.ops import raw_op

# These wrap a `pattern`, and ask something more of what it matches.
CONSTRAINTS = (dpl.AttrPattern, dpl.DataTypePattern, dpl.ShapePattern, dpl.pattern.TypePattern)


def is_onnx(op: str, *inputs: dpl.DFPattern | EllipsisType, **attributes: Any) -> dpl.DFPattern:
    """Matches a node of "Relu" or "com.acme.Relu", even before any model has named that operator.

    It has just these `inputs`, or any further ones if they end in `...` or none is given.
    """
    operands = [x for x in inputs if x is not ...]
    is_open = not inputs or inputs[-1] is ...
    call = dpl.is_op(raw_op(op).name)(*operands, varg_default_wildcard=is_open)
    return call.has_attr(attributes) if attributes else call


TESTS: dict[dpl.DFPattern, Callable[[Any], bool]] = {}


def such_that(test: Callable[[Any], bool]) -> dpl.DFPattern:
    """A wildcard for the values that pass `test`. TVM's patterns cannot look at elements."""
    TESTS[pattern := dpl.wildcard()] = test
    return pattern


def children(pattern: dpl.DFPattern) -> list[dpl.DFPattern]:
    if isinstance(pattern, dpl.CallPattern):
        return [pattern.op, *pattern.args]
    if isinstance(pattern, dpl.OrPattern | dpl.AndPattern):
        return [pattern.left, pattern.right]
    if isinstance(pattern, dpl.TuplePattern | dpl.UnorderedTuplePattern):
        return list(pattern.fields)
    if isinstance(pattern, dpl.TupleGetItemPattern):
        return [pattern.tuple]
    if isinstance(pattern, dpl.NotPattern):
        return [pattern.reject]
    return [pattern.pattern] if isinstance(pattern, CONSTRAINTS) else []


def parts(pattern: dpl.DFPattern) -> list[dpl.DFPattern]:
    """The pattern and all that it is made of, each once."""
    found, pending = {}, [pattern]
    while pending:
        if (part := pending.pop()) not in found:
            found[part] = True
            pending += children(part)
    return list(found)


def named_operator(pattern: dpl.DFPattern) -> str | None:
    """The name in `is_op(name)`."""
    is_op = isinstance(pattern, dpl.ExprPattern) and isinstance(pattern.expr, tvm.ir.Op)
    return str(pattern.expr.name) if is_op else None


def roots(pattern: dpl.DFPattern, is_callee: bool = False) -> list[str]:
    """The operators that a match can end in. Empty if some match need not end in a named one."""
    if isinstance(pattern, dpl.OrPattern | dpl.AndPattern):
        left, right = (roots(side, is_callee) for side in children(pattern))
        if isinstance(pattern, dpl.OrPattern):
            return list(dict.fromkeys(left + right)) if left and right else []
        return [name for name in left if name in right] if left and right else left or right
    if isinstance(pattern, (*CONSTRAINTS, dpl.TupleGetItemPattern)):
        return roots(children(pattern)[0], is_callee)
    if is_callee:
        return list(filter(None, [named_operator(pattern)]))
    return roots(pattern.op, True) if isinstance(pattern, dpl.CallPattern) else []


def calls(pattern: dpl.DFPattern) -> Iterator[dpl.CallPattern]:
    return (part for part in parts(pattern) if isinstance(part, dpl.CallPattern))


def is_one_call(pattern: dpl.DFPattern) -> bool:
    """Whether every match is a single call, whatever gave its operands."""
    picks = any(isinstance(part, dpl.TupleGetItemPattern) for part in parts(pattern))
    return not picks and not any(
        any(True for _ in calls(x)) for c in calls(pattern) for x in c.args
    )


def admits(call: dpl.CallPattern, count: int) -> bool:
    """Whether a call with `count` operands can match."""
    return count == len(call.args) or (count > len(call.args) and is_open(call))


@functools.cache
def is_open(call: dpl.CallPattern) -> bool:
    """`varg_default_wildcard`, which TVM shows only in a pattern's text."""
    return str(call).endswith("...)")
