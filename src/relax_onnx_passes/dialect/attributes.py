"""Node attributes as plain Python values."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.signature import ValueType


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Numbers, strings, arrays, and lists of them. A type is a `ValueType`'s fields, in order."""
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [string.decode(errors="replace") for string in value]
    return value if attribute.type in (attribute.INTS, attribute.FLOATS) else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto) and value.data_type == onnx.TensorProto.STRING:
        return _plain(list(value.string_data))
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return dtypes.from_proto(value)
    if isinstance(value, onnx.TypeProto):
        return list(asdict(ValueType.from_proto(value)).values())
    if isinstance(value, int | float):
        return value
    raise ValueError("its type is not supported")


def bind_references(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A copy of a function's `node` with the caller's attributes in place of its references."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    _bind_in_place(bound, arguments)
    return bound


def _bind_in_place(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in list(node.attribute):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in arguments:
            attribute.CopyFrom(arguments[reference])
            attribute.name = name
        elif reference:
            node.attribute.remove(attribute)
        else:
            for inner in attribute.g.node:
                _bind_in_place(inner, arguments)
