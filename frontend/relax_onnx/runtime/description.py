"""What a model says about itself, in ONNX Runtime's terms."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from relax_onnx_passes.dialect.signature import Port


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str  # such as "tensor(float)" or "seq(tensor(int64))"
    shape: list[int | str | None]

    @staticmethod
    def of(port: Port) -> NodeArg:
        shape = () if "sequence" in port.type.containers else port.type.shape or ()
        return NodeArg(port.name, str(port.type), list(shape))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    """The file's own view: no `shape_dict` applies, and the outputs' shapes are inferred."""

    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    inputs: tuple[NodeArg, ...] = ()
    outputs: tuple[NodeArg, ...] = ()
    overridable: tuple[NodeArg, ...] = ()  # initializers that may be fed
    kv_caches: tuple[tuple[str, str], ...] = ()  # a past and a present that may be one buffer

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Description:
        sides = (fields[side] for side in ("inputs", "outputs", "overridable"))
        inputs, outputs, overridable = (tuple(NodeArg(**arg) for arg in side) for side in sides)
        caches = tuple((past, present) for past, present in fields.get("kv_caches", ()))
        return Description(
            ModelMetadata(**fields["metadata"]), inputs, outputs, overridable, caches
        )
