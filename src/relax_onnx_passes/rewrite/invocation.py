"""Calling a rule for a node: validation against the schema, defaults and half precision."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.attributes import attribute_value
from relax_onnx_passes.dialect.ops import RawCall, find_schema
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.rewrite.rule import Rule
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Subgraph, Value

_OPTION = onnx.defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class _Formal:
    name: str
    type_variable: str
    optional: bool
    dtypes: frozenset[np.dtype]  # empty if it takes no tensor


@dataclass(frozen=True)
class _Contract:
    """What a schema asks of a node, read once."""

    inputs: list[_Formal]
    input_counts: range
    output_types: list[str]
    max_outputs: int
    attributes: frozenset[str]
    required: frozenset[str]
    defaults: dict[str, Any]

    def formal(self, position: int) -> _Formal:
        return self.inputs[min(position, len(self.inputs) - 1)]


@functools.cache
def _contract(op: str, version: int) -> _Contract | None:
    schema = find_schema(op, version)
    if schema is None:
        return None
    # Files often use a type that only a later version lists; its meaning is not in doubt.
    newest = find_schema(op, onnx.defs.onnx_opset_version()) or schema
    later = dict(enumerate(formal.types for formal in newest.inputs))
    inputs = [
        _Formal(
            formal.name,
            formal.type_str if formal.is_homogeneous else "",
            formal.option == _OPTION.Optional,
            _tensor_dtypes({*formal.types, *later.get(position, ())}),
        )
        for position, formal in enumerate(schema.inputs)
    ]
    declared = schema.attributes
    return _Contract(
        inputs,
        range(schema.min_input, schema.max_input + 1),
        [formal.type_str for formal in schema.outputs],
        schema.max_output,
        frozenset(declared),
        frozenset(name for name, a in declared.items() if a.required),
        {n: attribute_value(a.default_value) for n, a in declared.items() if a.default_value.type},
    )


def _tensor_dtypes(types: set[str]) -> frozenset[np.dtype]:
    return frozenset(
        dtypes.from_code(code)
        for name, code in onnx.TensorProto.DataType.items()
        if f"tensor({name.lower()})" in types and dtypes.is_supported(code)
    )


def validate(raw: RawCall, inputs: list[Value | None]) -> None:
    """Refuse a node that its schema does not allow."""
    contract = _contract(raw.op, raw.version)
    if contract is None:
        return
    given = {*raw.attributes, *raw.subgraphs}
    if unknown := given - contract.attributes:
        raise OnnxError(f"version {raw.version} has no attribute {min(unknown)!r}")
    if missing := contract.required - given:
        raise OnnxError(f"the attribute {min(missing)!r} is required")
    inputs = [*inputs, *[None] * (contract.input_counts.start - len(inputs))]  # trailing omissions
    if len(inputs) not in contract.input_counts or raw.outputs > contract.max_outputs:
        raise OnnxError(f"it cannot have {len(inputs)} inputs and {raw.outputs} outputs")
    bound: dict[str, np.dtype] = {}
    for position, value in enumerate(inputs):
        formal = contract.formal(position)
        if value is None and not formal.optional and not _may_omit(raw, formal):
            raise OnnxError(f"the input {formal.name!r} is required")
        if not isinstance(value, Tensor):
            continue
        if value.dtype not in formal.dtypes:
            raise OnnxError(f"the input {formal.name!r} cannot be a tensor of {value.dtype}")
        expected = bound.setdefault(formal.type_variable, value.dtype)
        if formal.type_variable and value.dtype != expected:
            raise OnnxError(f"the input {formal.name!r} is {value.dtype}, but must be {expected}")


def _may_omit(raw: RawCall, formal: _Formal) -> bool:
    """Exporters leave out an input that a later version made optional."""
    newest = _contract(raw.op, onnx.defs.onnx_opset_version())
    return newest is not None and any(f.optional and f.name == formal.name for f in newest.inputs)


@dataclass(frozen=True)
class _Parameters:
    """What a rule's function accepts."""

    signature: inspect.Signature
    required_inputs: int
    keywords: frozenset[str]
    any_keyword: bool
    choices: dict[str, tuple[Any, ...]]
    input_types: list[Any]  # the annotations; the last one serves any further inputs


@functools.cache
def _parameters(function: Callable[..., Any]) -> _Parameters:
    signature = inspect.signature(function)
    params = signature.parameters.values()
    hints = typing.get_type_hints(function) if inspect.isfunction(function) else {}
    positional = [p for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return _Parameters(
        signature,
        sum(p.default is p.empty for p in positional),
        frozenset(p.name for p in params if p.kind == p.KEYWORD_ONLY),
        any(p.kind == p.VAR_KEYWORD for p in params),
        {
            name: typing.get_args(hint)
            for name, hint in hints.items()
            if typing.get_origin(hint) is typing.Literal
        },
        [hints.get(p.name) for p in params if p in positional or p.kind == p.VAR_POSITIONAL],
    )


def _check_kinds(inputs: list[Value | None], annotations: list[Any]) -> None:
    """Refuse a sequence where the rule's annotation asks for a tensor, and the like."""
    for position, value in enumerate(inputs if annotations else ()):
        annotation = annotations[min(position, len(annotations) - 1)]
        kinds = typing.get_args(annotation) or (annotation,)
        kinds = tuple(kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Value))
        if kinds and value is not None and not isinstance(value, kinds):
            raise OnnxError(f"input {position} cannot be {value}")


def invoke(
    rule: Rule, raw: RawCall, inputs: list[Value | None], subgraphs: dict[str, Subgraph]
) -> tuple[Value, ...] | None:
    """The node's outputs as `rule` computes them, or None if it declines."""
    contract, accepts = _contract(raw.op, raw.version), _parameters(rule.function)
    if rule.needs_shapes:
        _check_kinds(inputs, accepts.input_types)
    keywords = {**(contract.defaults if contract else {}), **raw.attributes, **subgraphs}
    if "outputs" in accepts.keywords:
        keywords["outputs"] = raw.outputs
    if not accepts.any_keyword:
        for name in keywords.keys() - accepts.keywords:
            value = keywords.pop(name)
            if not contract or name not in contract.defaults or value != contract.defaults[name]:
                raise OnnxError(f"the attribute {name!r} is not supported")
    for name, choices in accepts.choices.items():
        if name in keywords and keywords[name] not in choices:
            raise OnnxError(f"{name} is {keywords[name]!r}, but must be one of {list(choices)}")

    halves = {
        contract.formal(position).type_variable if contract else "": x.dtype
        for position, x in enumerate(inputs)
        if rule.widen and isinstance(x, Tensor) and x.dtype in dtypes.HALVES
    }
    arguments = [_widened(x) for x in inputs] if halves else list(inputs)
    arguments += [None] * (accepts.required_inputs - len(inputs))
    result = rule.function(*arguments, **keywords)
    if result is None:
        return None
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(results) < raw.outputs:
        raise OnnxError(f"it has {raw.outputs} outputs, of which only {len(results)} are supported")
    if not halves:
        return results[: raw.outputs]
    types = contract.output_types if contract else [""]
    return tuple(
        _rounded(x, halves.get(types[min(position, len(types) - 1)]))
        for position, x in enumerate(results[: raw.outputs])
    )


def _widened(x: Value | None) -> Value | None:
    return x.astype(dtypes.FLOAT32) if isinstance(x, Tensor) and x.dtype in dtypes.HALVES else x


def _rounded(x: Value, half: np.dtype | None) -> Value:
    return x.astype(half) if half and isinstance(x, Tensor) and x.dtype == dtypes.FLOAT32 else x
