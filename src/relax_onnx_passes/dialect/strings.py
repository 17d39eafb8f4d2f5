"""A model on strings and maps, rewritten as one on numbers.

Each string that the model mentions gets an integer code. Labels and categories are only moved,
compared and looked up, which their codes can do as well. A map becomes a row with a column for each
key. The signature keeps the codes and the keys, with which a session converts feeds and results.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from relax_onnx_passes.dialect import dtypes, ordering
from relax_onnx_passes.dialect.ops import qualify
from relax_onnx_passes.dialect.signature import STRING, Port, Signature, ValueType
from relax_onnx_passes.dialect.text import require_text_in
from relax_onnx_passes.errors import OnnxError

_ML = "ai.onnx.ml"
_NUMERIC_LABEL_ENCODER = 4  # the opset of ai.onnx.ml that a rewritten model imports, at least
_MAX_MAP_WIDTH = 1 << 24

# The operators that are gone afterwards, and their versions.
REWRITTEN = {
    f"{_ML}.{op}": 1 for op in ("CastMap", "CategoryMapper", "DictVectorizer", "LabelEncoder")
}

_TEXT = (
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "com.microsoft.Tokenizer",
)
_FIRST, _ALL = slice(0, 1), slice(None)
_MOVES = {  # the inputs whose elements make up the results
    **dict.fromkeys(("Compress", "Expand", "Flatten", "Identity", "Reshape", "Slice"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Split", "Squeeze"), _FIRST),
    **dict.fromkeys(("Tile", "Transpose", "Unsqueeze", f"{_ML}.ArrayFeatureExtractor"), _FIRST),
    "Concat": _ALL,
    "Where": slice(1, 3),
}
_INSPECTS = ("Equal", "Shape", "Size")
_KEYS = {  # an attribute of strings that the input is compared with, and its twin for integers
    f"{_ML}.LabelEncoder": ("keys_strings", "keys_int64s"),
    f"{_ML}.OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_LABELS = {  # the same for the strings that the first output is chosen from
    f"{_ML}.LabelEncoder": ("values_strings", "values_int64s"),
    f"{_ML}.LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    f"{_ML}.SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    f"{_ML}.TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
}


class Encoding:
    """`model` is the given one, or a rewritten copy if it has strings or maps.

    A model with a text operator stays as it is, so that the passes refuse that operator by name.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self._codes: dict[str, int] = {}
        self._strings: set[str] = set()
        self._maps: dict[str, ValueType] = {}
        graph = model.graph
        if not (any(map(_is_coded, graph.node)) or _has_strings(graph)):
            return
        if not any(_operator(node) in _TEXT for node in _live_nodes(graph)):
            self.model = copy.deepcopy(model)
            self._rewrite(self.model)

    def declared(self, signature: Signature) -> Signature:
        """The signature of `model`, with the strings and maps that callers feed and get."""

        def restored(port: Port) -> Port:
            if port.name in self._strings:
                return replace(port, type=replace(port.type, dtype=STRING))
            return replace(port, type=self._maps.get(port.name, port.type))

        inputs, outputs = (tuple(map(restored, s)) for s in (signature.inputs, signature.outputs))
        return replace(signature, inputs=inputs, outputs=outputs, strings=tuple(self._codes))

    def _rewrite(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        for tensor in graph.initializer:
            if self._encode_tensor(tensor):
                self._strings.add(tensor.name)
        for value in graph.input:
            if value.type.tensor_type.elem_type == TensorProto.STRING:
                value.type.tensor_type.elem_type = TensorProto.INT64
                self._strings.add(value.name)
        fed_maps = {value.name: value for value in graph.input if value.type.HasField("map_type")}
        for node in _live_nodes(graph):
            try:
                self._node(node, fed_maps)
            except OnnxError as error:
                label = f"{_operator(node)} node {ordering.name_of(node)!r}"
                raise OnnxError(f"{label}: {error}") from None
        for opset in model.opset_import:
            if opset.domain == _ML:
                opset.version = max(opset.version, _NUMERIC_LABEL_ENCODER)
        if all(opset.domain not in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.add(domain="", version=onnx.defs.onnx_opset_version())  # for Cast

    def _node(self, node: onnx.NodeProto, fed_maps: dict[str, onnx.ValueInfoProto]) -> None:
        op, read = _operator(node), ordering.read_names(node)
        if any(name in self._maps for name in read):
            raise OnnxError("a map can be read just once, by DictVectorizer or CastMap")
        if op == f"{_ML}.ZipMap":
            attributes = _attributes(node)
            keys = _texts(attributes.get("classlabels_strings", ()))
            keys = keys or tuple(attributes.get("classlabels_int64s", ()))
            rows = ValueType("float32", None, ("sequence", "map"), keys)
            self._maps.update(dict.fromkeys(node.output, rows))
        elif op in (f"{_ML}.DictVectorizer", f"{_ML}.CastMap"):
            if len(read) != 1 or read[0] not in fed_maps:
                raise OnnxError("its input must be a map that the model is fed")
            self._maps[read[0]] = _feed_as_row(node, fed_maps[read[0]])
        elif self._on_codes(node, read):
            self._strings.update(node.output if op in _MOVES else node.output[:1])

    def _on_codes(self, node: onnx.NodeProto, read: list[str]) -> bool:
        """Make `node` work on codes. Whether it gives strings."""
        coded = [name for name in read if name in self._strings]
        _as_newest_label_encoder(node, bool(coded))
        op = _operator(node)
        if op == "Cast" and coded and _attributes(node).get("to") == TensorProto.STRING:
            _replace(node, op := "Identity")
        if op == "Constant":
            return self._encode_constant(node)
        gives_strings = op in _MOVES and bool(coded)
        expected = list(node.input[_MOVES[op]]) if gives_strings else []
        if op in _INSPECTS and coded:
            expected = read
        if op in _KEYS and self._encode_attribute(node, *_KEYS[op]):
            expected = read
        if coded != expected:
            mixed = "it mixes strings and numbers"
            raise OnnxError(
                mixed if expected else "strings are supported only as labels and categories"
            )
        if op in _LABELS and self._encode_attribute(node, *_LABELS[op]):
            if op == f"{_ML}.LabelEncoder":
                self._encode_default(node)
            return True
        return gives_strings

    def _encoded(self, strings: Iterable[bytes]) -> list[int]:
        return [self._codes.setdefault(text, len(self._codes)) for text in _texts(strings)]

    def _encode_tensor(self, tensor: TensorProto) -> bool:
        if tensor.data_type != TensorProto.STRING:
            return False
        tensor.data_type = TensorProto.INT64
        tensor.int64_data[:] = self._encoded(tensor.string_data)
        tensor.ClearField("string_data")
        return True

    def _encode_constant(self, node: onnx.NodeProto) -> bool:
        for attribute in node.attribute:
            if attribute.name == "value_string":
                (code,) = self._encoded([attribute.s])
                attribute.CopyFrom(helper.make_attribute("value_int", code))
                return True
        return self._encode_attribute(node, "value_strings", "value_ints", "value")

    def _encode_attribute(
        self, node: onnx.NodeProto, strings: str, integers: str, tensor: str = ""
    ) -> bool:
        tensor = tensor or strings.replace("_strings", "_tensor")
        found = {attribute.name: attribute for attribute in node.attribute}
        if strings in found:
            node.attribute.remove(found[strings])
            if found[strings].strings:
                _set(node, integers, self._encoded(found[strings].strings))
                return True
        return tensor in found and self._encode_tensor(found[tensor].t)

    def _encode_default(self, node: onnx.NodeProto) -> None:
        tensors = [
            attribute.t for attribute in node.attribute if attribute.name == "default_tensor"
        ]
        if not any(map(self._encode_tensor, tensors)):
            (code,) = self._encoded([_attributes(node).get("default_string", b"_Unused")])
            _set(node, "default_tensor", numpy_helper.from_array(np.array([code], np.int64)))


def _as_newest_label_encoder(node: onnx.NodeProto, reads_strings: bool) -> None:
    """CategoryMapper and the first LabelEncoder map either way, by the type of their input."""
    op = _operator(node)
    if op not in (f"{_ML}.CategoryMapper", f"{_ML}.LabelEncoder"):
        return
    attributes = _attributes(node)
    if op == f"{_ML}.CategoryMapper":
        strings, integers = attributes.pop("cats_strings", []), attributes.pop("cats_int64s", [])
    elif "classes_strings" in attributes:
        strings = attributes.pop("classes_strings")
        integers = list(range(len(strings)))
    else:
        return
    if not strings or len(strings) != len(integers):
        raise OnnxError(f"it has {len(strings)} strings for {len(integers)} integers")
    of_strings, of_integers = ("keys", "values") if reads_strings else ("values", "keys")
    attributes |= {f"{of_strings}_strings": strings, f"{of_integers}_int64s": integers}
    _replace(node, "LabelEncoder", _ML, **attributes)


def _feed_as_row(node: onnx.NodeProto, fed: onnx.ValueInfoProto) -> ValueType:
    """Let `fed` be the row that `node` would make of it. Returns the map's type."""
    attributes, element = _attributes(node), fed.type.map_type.value_type.tensor_type.elem_type
    dtype, result = dtypes.from_code(element), element
    if node.op_type == "DictVectorizer":
        keys = _texts(attributes.get("string_vocabulary", ()))
        if not (keys := keys or tuple(attributes.get("int64_vocabulary", ()))):
            raise OnnxError("it has no vocabulary")
    else:
        casts = {b"TO_FLOAT": TensorProto.FLOAT, b"TO_INT64": TensorProto.INT64}
        if not (result := casts.get(attributes.get("cast_to", b"TO_FLOAT"), 0)):
            raise OnnxError("cast_to must be TO_FLOAT or TO_INT64")
        form, width = attributes.get("map_form", b"DENSE"), attributes.get("max_map", 1)
        if form not in (b"DENSE", b"SPARSE") or not 0 < width <= _MAX_MAP_WIDTH:
            raise OnnxError("map_form or max_map is invalid")
        keys = tuple(range(width)) if form == b"SPARSE" else ()
    fed.type.CopyFrom(helper.make_tensor_type_proto(element, [1, len(keys) or None]))
    _replace(node, "Cast", to=result)
    return ValueType(dtype.name, None, ("map",), keys)


def _is_coded(node: onnx.NodeProto) -> bool:
    if node.domain == _ML and node.op_type in ("ZipMap", "DictVectorizer", "CastMap"):
        return True
    return (node.domain == _ML or node.op_type == "Constant") and any(
        a.name.endswith(("_strings", "value_string")) or a.t.data_type == TensorProto.STRING
        for a in node.attribute
    )


def _has_strings(graph: onnx.GraphProto) -> bool:
    inputs = (value.type.tensor_type.elem_type for value in graph.input)
    return TensorProto.STRING in {*inputs, *(tensor.data_type for tensor in graph.initializer)}


def _live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    require_text_in(graph.node)
    return ordering.live_nodes(graph.node, [value.name for value in graph.output])


def _operator(node: onnx.NodeProto) -> str:
    return qualify(node.domain, node.op_type)


def _texts(strings: Iterable[bytes]) -> tuple[Any, ...]:
    return tuple(string.decode(errors="surrogateescape") for string in strings)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _set(node: onnx.NodeProto, name: str, value: object) -> None:
    for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
        node.attribute.remove(attribute)
    node.attribute.append(helper.make_attribute(name, value))


def _replace(node: onnx.NodeProto, op_type: str, domain: str = "", **attributes: Any) -> None:
    ends = list(node.input), list(node.output)
    node.CopyFrom(helper.make_node(op_type, *ends, node.name, domain=domain, **attributes))
