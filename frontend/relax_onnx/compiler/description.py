"""Describing a model's file as ONNX Runtime would."""

import contextlib
import math

import onnx

from relax_onnx.compiler import kv_caches
from relax_onnx.runtime.description import Description, ModelMetadata, NodeArg

Shape = list[int | str | None]

_OVERRIDABLE_SINCE = 4  # the IR version before which every initializer had to be an input
_MAX_OPERAND_ELEMENTS = 64  # inference reads the values of shapes and axes, never of weights
_NO_VERSION = 2**63 - 1


def describe(model: onnx.ModelProto) -> Description:
    graph = model.graph
    metadata = ModelMetadata(
        _text(model.producer_name),
        _text(graph.name),
        _text(model.domain),
        _text(model.doc_string),
        _text(graph.doc_string),
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
    )
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = [NodeArg(v.name, _type(v.type), _shape(v.type) or []) for v in graph.input]
    may_override = model.ir_version >= _OVERRIDABLE_SINCE
    return Description(
        metadata,
        tuple(arg for arg in inputs if arg.name not in stored),
        _outputs(model),
        tuple(arg for arg in inputs if arg.name in stored and may_override),
        kv_caches.pairs(graph),
    )


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _type(ty: onnx.TypeProto) -> str:
    match ty.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type(ty.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(ty.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(ty.map_type.key_type)},{_type(ty.map_type.value_type)})"
    return f"tensor({_element(ty.tensor_type.elem_type)})"


def _element(code: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(code).lower() if code in names.values() else str(code)


def _shape(ty: onnx.TypeProto) -> Shape | None:
    if ty.HasField("optional_type"):
        return _shape(ty.optional_type.elem_type)
    if not ty.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else _text(dim.dim_param) or None
        for dim in ty.tensor_type.shape.dim
    ]


def _outputs(model: onnx.ModelProto) -> tuple[NodeArg, ...]:
    graph = model.graph
    named = {d for v in (*graph.input, *graph.value_info) for d in _shape(v.type) or ()}
    inferred = _inferred_outputs(model)
    outputs = []
    for value in graph.output:
        found = inferred.get(value.name, value.type)
        if shape := _shape(found):  # inference makes up names for the dims that it does not know
            shape = [dim if isinstance(dim, int) or dim in named else None for dim in shape]
        ty = found if "undefined" in _type(value.type) else value.type
        outputs.append(NodeArg(value.name, _type(ty), _merged(_shape(value.type), shape)))
    return tuple(outputs)


def _merged(declared: Shape | None, inferred: Shape | None) -> Shape:
    """A size goes before a name, and the declared before the inferred."""
    if declared is None or inferred is None or len(declared) != len(inferred):
        return declared or inferred or []
    return [
        theirs if ours is None or (isinstance(ours, str) and isinstance(theirs, int)) else ours
        for ours, theirs in zip(declared, inferred)
    ]


def _inferred_outputs(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """By ONNX's inference, on a copy with no weights and no declared outputs."""
    graph, helper = model.graph, onnx.helper
    inputs = {value.name: value for value in graph.input}
    operands = []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MAX_OPERAND_ELEMENTS and not tensor.external_data:
            operands.append(tensor)
        elif tensor.name not in inputs:
            inputs[tensor.name] = onnx.ValueInfoProto(name=tensor.name)
            inputs[tensor.name].type.CopyFrom(
                helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            )
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    with contextlib.suppress(Exception):  # the rule for an invalid node gives the better message
        bare = helper.make_graph(
            graph.node, "bare", [*inputs.values()], outputs, operands, value_info=graph.value_info
        )
        copy = helper.make_model(bare, opset_imports=model.opset_import, functions=model.functions)
        found = onnx.shape_inference.infer_shapes(copy).graph
        return {value.name: value.type for value in (*found.output, *found.input)}
    return {}
