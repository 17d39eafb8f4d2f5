"""Every attribute that a model's rules refuse. Lowering the whole would stop at the first."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax, tirx

from relax_onnx.compiler import analysis
from relax_onnx_passes import OnnxError, OnnxSemanticsPipeline, Rule
from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.ops import RawCall, is_raw

_GUESSED_RANK = 4
_REGARDLESS_OF_SHAPE = re.compile("not supported|must be one of")


@dataclass(frozen=True)
class Refusal:
    node: RawCall
    attribute: str
    reason: str


def refused_attributes(mod: tvm.IRModule, rules: Sequence[Rule]) -> list[Refusal]:
    """Lowers each kind of node alone, on the types that ONNX's inference gives its inputs."""
    verdicts: dict[str, list[tuple[str, str]]] = {}
    refusals = []
    for function in analysis.functions(mod).values():
        for binding in analysis.bindings(function.body):
            if not is_raw(binding.value) or (node := RawCall.from_call(binding.value)).subgraphs:
                continue
            operands = [x is not None and getattr(x.ty, "ndim", None) for x in node.inputs]
            if (kind := repr((node.op, node.version, node.attributes, operands))) not in verdicts:
                verdicts[kind] = [*_refused(node, binding.var.ty, rules)]
            refusals += [Refusal(node, *verdict) for verdict in verdicts[kind]]
    return refusals


def _refused(node: RawCall, hint: tvm.ir.Type, rules: Sequence[Rule]) -> Iterator[tuple[str, str]]:
    """Each refused attribute is dropped in turn, to reach the next."""
    is_guessed = any(x is not None and getattr(x.ty, "ndim", -1) < 0 for x in node.inputs)
    while node.attributes and (reason := _error_alone(node, hint, rules)):
        if is_guessed and not _REGARDLESS_OF_SHAPE.search(reason):
            return
        words = re.findall(r"\w+", reason)
        if (culprit := next((word for word in words if word in node.attributes), None)) is None:
            return
        yield culprit, reason
        node = replace(node, attributes={k: v for k, v in node.attributes.items() if k != culprit})


def _error_alone(node: RawCall, hint: tvm.ir.Type, rules: Sequence[Rule]) -> str | None:
    inputs = [x if x is None or dtypes.is_constant(x) else _stand_in(x.ty) for x in node.inputs]
    builder = relax.BlockBuilder()
    with builder.function("main", [x for x in inputs if isinstance(x, relax.Var)]):
        with builder.dataflow():
            result = builder.emit_output(replace(node, inputs=inputs).to_call(hint))
        builder.emit_func_output(result)
    try:
        OnnxSemanticsPipeline(False, rules)(builder.get())
    except OnnxError as error:
        return str(error).partition(f"{node.name!r}: ")[2]
    return None


def _stand_in(ty: tvm.ir.Type) -> relax.Var:
    is_tensor = isinstance(ty, relax.TensorType)
    if is_tensor and ty.shape is not None:
        return relax.Var("x", ty)
    rank = ty.ndim if is_tensor and ty.ndim >= 0 else _GUESSED_RANK
    shape = [tirx.Var("n", "int64") for _ in range(rank)]
    return relax.Var("x", relax.TensorType(shape, ty.dtype if is_tensor else "float32"))
