"""The quantization step of a model's outputs."""

import numpy as np
import onnx

from relax_onnx.loading import Model
from relax_onnx_passes.dialect.graph import initializers

# Operators whose result is off by no more than their first input is.
_NO_GAIN = {
    *"Cast Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split(),
    *"Clip MaxPool Relu Sigmoid Softmax Tanh".split(),
}


def output_steps(model: Model) -> dict[str, float]:
    """For each output that was quantized on its way, the distance between two levels."""
    graph = model.proto.graph
    producers = {name: node for node in graph.node for name in node.output if name}
    stored = initializers(graph)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    steps = {}
    for output in graph.output:
        name = output.name
        for _ in producers:  # bounded, since a bad graph may have a cycle
            if name not in producers or producers[name].op_type not in _NO_GAIN:
                break
            name = producers[name].input[0]
        last = producers.get(name, onnx.NodeProto())
        if _rounds(last):
            steps[output.name] = 1.0
        elif last.op_type == "DequantizeLinear" and last.input[1] in stored:
            if last.input[0] in producers:  # a fed or stored integer cannot round another way
                steps[output.name] = float(np.abs(model.read(stored[last.input[1]])).max(initial=0))
    return steps


def _rounds(node: onnx.NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" or node.op_type.startswith("QLinear")
