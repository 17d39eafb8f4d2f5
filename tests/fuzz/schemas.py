"""What the schemas and the rules' annotations say about how a node may look."""

import functools
import typing

import numpy as np
import onnx

from relax_onnx_passes.dialect.ops import PREFIX
from relax_onnx_passes.rules.sets import decompose, lower, upgrade

RULES = [*upgrade, *decompose, *lower]

_WEIGHTS = {"float": 12, "double": 2, "float16": 2, "int32": 2, "int64": 2, "bool": 2}
_TYPES = "float double float16 bfloat16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_FLAGS = frozenset(
    """align_corners ceil_mode count_include_pad detect_negative detect_positive exclude_outside
    exclusive interleaved is_causal keepdims largest linear_before_reset noop_with_empty_axes
    periodic reverse select_last_index upper""".split()
)


def operator_of(rule):
    return rule.roots()[0].removeprefix(PREFIX)


@functools.cache
def versions():
    """The versions of each operator of the default domain that has a rule or a function body."""
    covered = {operator_of(rule) for rule in RULES}
    found = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        has_body = schema.has_function or schema.has_context_dependent_function
        if not schema.domain and (schema.name in covered or has_body):
            found.setdefault(schema.name, []).append(schema.since_version)
    return {op: sorted(found[op]) for op in sorted(found)}


def dtypes(formal):
    """The element types that an input or output takes, the common ones several times."""
    return [
        np.dtype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper())))
        for name in _TYPES.split()
        if f"tensor({name})" in formal.types
        for _ in range(_WEIGHTS.get(name, 1))
    ]


@functools.cache
def literals(op, version):
    """The values that the rule for an operator version lists for its attributes."""
    rule = next((r for r in RULES if operator_of(r) == op and version in r.versions), None)
    hints = typing.get_type_hints(rule.function) if rule else {}
    return {
        name: typing.get_args(hint)
        for name, hint in hints.items()
        if typing.get_origin(hint) is typing.Literal
    }


def attribute_choices(schema, name, rank):
    """Values for an attribute that needs no agreement with the others. Empty if none is known."""
    if listed := literals(schema.name, schema.since_version).get(name):
        return list(listed)
    if name in _FLAGS:
        return [0, 1]
    if name == "axis" and "broadcast" not in schema.attributes:
        return list(range(-rank if schema.since_version >= 11 else 0, rank))
    if name in ("to", "dtype", "output_datatype"):
        codes = [*map(onnx.helper.np_dtype_to_tensor_dtype, dtypes(schema.outputs[0]))]
        is_named = schema.attributes[name].type == onnx.defs.OpSchema.AttrType.STRING
        return [*map(onnx.TensorProto.DataType.Name, codes)] if is_named else codes
    if name == "epsilon":
        return [1e-5, 1e-2]
    if name == "consumed_inputs":
        return [[0]]
    if schema.attributes[name].type == onnx.defs.OpSchema.AttrType.FLOAT and name != "clip":
        return [0.25, 0.5, 1.0, 2.0]
    return []
