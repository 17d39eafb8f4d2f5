"""ONNX's backend API, on top of `Session`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import relax_onnx.compiler  # noqa: F401  Every caller compiles, so forked workers share this.
from relax_onnx.session import Session
from relax_onnx_passes import OnnxError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run on a list of inputs in the graph's order, a dict of them, or the only one."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.session.signature.inputs]
            if len(values) != len(names):
                raise OnnxError(f"got {len(values)} inputs, but the model takes {names}")
            inputs = dict(zip(names, values))
        outputs = [port.name for port in self.session.signature.outputs]
        return base.namedtupledict("Outputs", outputs)(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """Compile `model`. `options` are `Session`'s."""
        if not cls.supports_device(device):
            raise OnnxError(f"the device {device!r} is not supported")
        # ONNX's test runner passes its tolerances along.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(Session(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feeds.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.prepare(model, device, **options).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
