"""A model's inputs and outputs as ONNX declares them, kept in a module attribute."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

import onnx
import tvm

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.text import require_text

ATTRIBUTE = "onnx.signature"


@dataclass(frozen=True)
class ValueType:
    """A tensor type inside zero or more containers, outermost first."""

    dtype: str
    shape: tuple[int | str | None, ...] | None = None
    containers: tuple[str, ...] = ()  # each "sequence" or "optional"

    @staticmethod
    def from_proto(proto: onnx.TypeProto) -> ValueType:
        kind = proto.WhichOneof("value") or "tensor_type"
        if kind in ("sequence_type", "optional_type"):
            inner = ValueType.from_proto(getattr(proto, kind).elem_type)
            containers = (kind.removesuffix("_type"), *inner.containers)
            return ValueType(inner.dtype, inner.shape, containers)
        if kind != "tensor_type":
            return ValueType(kind.removesuffix("_type"))
        tensor = proto.tensor_type
        shape = tuple(map(_read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        return ValueType(dtypes.code_name(tensor.elem_type), shape)

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> ValueType:
        shape = None if fields["shape"] is None else tuple(fields["shape"])
        return ValueType(fields["dtype"], shape, tuple(fields["containers"]))

    @property
    def element(self) -> ValueType:
        """The type inside the outermost container."""
        return ValueType(self.dtype, self.shape, self.containers[1:])


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    require_text([dim.dim_param])
    # Exporters write these for "unknown"; two such dims need not be equal.
    return None if dim.dim_param in ("", "?", "*", "None", "-1") else dim.dim_param


@dataclass(frozen=True)
class Port:
    name: str
    type: ValueType

    def __post_init__(self) -> None:
        require_text([self.name])


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    folded: tuple[str, ...] = ()  # initializers that the graph also lists as inputs

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Signature:
        fields = json.loads(text)
        inputs, outputs = (
            tuple(Port(port["name"], ValueType.from_dict(port["type"])) for port in fields[side])
            for side in ("inputs", "outputs")
        )
        return Signature(inputs, outputs, tuple(fields["folded"]))

    @staticmethod
    def of(mod: tvm.IRModule) -> Signature | None:
        text = mod.attrs.get(ATTRIBUTE) if mod.attrs else None
        return None if text is None else Signature.from_json(str(text))
