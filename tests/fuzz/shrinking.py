"""Cutting a failing case down to a few nodes. It works on the model, so crashes shrink too."""

import onnx
from onnx import helper

from fuzz import witnesses
from fuzz.case import Case, reads


def smaller_cases(case):
    """Cases with one set of feeds, one output, or a node's result fed in place of the node."""
    graph = case.model.graph
    values = [witnesses.evaluate(case.model, feeds) for feeds in case.feed_sets]
    outputs = [output.name for output in graph.output]
    made = [name for node in graph.node for name in node.output]
    candidates = [_slice(case, values, [name], []) for name in made if [name] != outputs]
    ranked = [name for name in made if len({run[name].ndim for run in values}) == 1]
    candidates += [_slice(case, values, outputs, [name]) for name in ranked if name not in outputs]
    if len(outputs) > 2:
        candidates += [_slice(case, values, [o for o in outputs if o != x], []) for x in outputs]
    candidates = sorted((c for c in candidates if _size(c) < _size(case)), key=_size)
    if len(case.feed_sets) > 1:
        candidates += [Case(case.model, [feeds]) for feeds in case.feed_sets]
    return candidates


def _size(case):
    return len(case.model.graph.node), len(case.model.graph.output)


def _slice(case, values, outputs, fed):
    graph, nodes, needed = case.model.graph, [], set(outputs)
    for node in reversed(graph.node):
        if needed.difference(fed).intersection(node.output):
            nodes.insert(0, node)
            needed.update(reads(node))
    made = {name for node in nodes for name in node.output}
    inputs = [value for value in graph.input if value.name in needed]
    inputs += [_declared(name, values) for name in fed if name in needed - made]
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    sliced = helper.make_graph(nodes, "main", inputs, results, constants)
    model = witnesses.model_of(sliced, case.model.opset_import[0].version)
    return Case(model, [{value.name: run[value.name] for value in inputs} for run in values])


def _declared(name, values):
    first, columns = values[0][name], zip(*(run[name].shape for run in values))
    shape = [c[0] if len(set(c)) == 1 else "_".join(["n", *map(str, c)]) for c in columns]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(first.dtype), shape)
