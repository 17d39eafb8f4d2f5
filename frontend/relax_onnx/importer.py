"""The naive frontend: one ONNX node becomes one raw `onnx.*` call."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
import tvm
from tvm import relax, tirx

from relax_onnx.loading import ModelSource, load_model
from relax_onnx_passes import OnnxError
from relax_onnx_passes.dialect import dtypes, signature
from relax_onnx_passes.dialect.graph import Translator, initializers
from relax_onnx_passes.dialect.ops import find_schema, qualify
from relax_onnx_passes.dialect.signature import Port, Signature, ValueType
from relax_onnx_passes.dialect.strings import Encoding

ShapeDict = Mapping[str, Sequence[int | str | tirx.Var | None]]

_MAX_OPERAND_ELEMENTS = 64  # of an initializer that may be a shape, an axis or a scale
# Tools add nodes of these domains without importing them, which ONNX Runtime allows.
_IMPLIED_OPSETS = {"com.microsoft": 1, "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
_NON_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable


def from_onnx(
    model: ModelSource,
    shape_dict: ShapeDict | None = None,
    dtype_dict: str | Mapping[str, str] | None = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
) -> tvm.IRModule:
    """Import a model, or the file at a path, as raw calls for `OnnxSemanticsPipeline`.

    Args:
        shape_dict: Shapes that replace the declared ones, by input name. A string is a named dim.
        dtype_dict: Element types that replace the declared ones, by input name. A single type
            serves the inputs that declare none.
        opset: The default domain's opset, in place of the model's.
        keep_params_in_input: Make the weights further parameters of `main`, with their values in
            its "params" attribute. Shapes, axes and scales stay constants.
        sanitize_input_names: Give parameters names that are valid in Python.
    """
    source = load_model(model)
    encoding = Encoding(source.proto)
    proto, graph = encoding.model, encoding.model.graph
    if not graph.output:
        raise OnnxError("the model has no outputs")
    opsets = _opsets(proto, opset)
    stored = initializers(graph)
    inputs = input_ports(graph, shape_dict, dtype_dict)
    weights = _weights(graph) if keep_params_in_input else {}
    ports = [*inputs, *(Port(n, ValueType(w.dtype, w.shape)) for n, w in weights.items())]

    symbols = {
        str(dim.name): dim
        for shape in (shape_dict or {}).values()
        for dim in shape
        if isinstance(dim, tirx.Var)
    }
    params = {
        port.name: relax.Var(
            _identifier(port.name) if sanitize_input_names else port.name,
            _parameter_type(port, symbols),
        )
        for port in ports
    }
    types = {value.name: value.type for value in graph.input if value.name in params}
    types |= {port.name: _tensor_proto(port.type) for port in ports if _is_tensor(port.type)}

    module = relax.BlockBuilder()
    translator = Translator(module, proto.functions, source.read)
    main = translator.main(graph, opsets, params, types, symbols)
    main = main.with_attr({"global_symbol": "main", "num_input": len(inputs)})
    if weights:
        values = [dtypes.to_constant(source.read(stored[name])).value for name in weights]
        main = main.with_attr("params", values)
    module.add_func(main, "main")

    hints = main.ret_ty.fields if len(graph.output) > 1 else [main.ret_ty]
    outputs = tuple(map(_output, graph.output, hints))
    folded = tuple(value.name for value in graph.input if value.name not in params)
    declared = encoding.declared(Signature(tuple(ports), outputs, folded))
    return module.finalize().with_attr(signature.ATTRIBUTE, declared.to_json())


def _opsets(model: onnx.ModelProto, override: int | None) -> list[onnx.OperatorSetIdProto]:
    versions = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    if model.ir_version < 3:  # before opset imports existed
        versions.setdefault("", 1)
    if override is not None:
        versions[""] = override
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= versions.get("", 1) <= newest:
        raise OnnxError(f"the model needs opset {versions['']}; opsets 1 to {newest} are known")
    versions = _IMPLIED_OPSETS | versions
    return [onnx.helper.make_opsetid(domain, version) for domain, version in versions.items()]


def input_ports(
    graph: onnx.GraphProto,
    shapes: ShapeDict | None = None,
    types: str | Mapping[str, str] | None = "float32",
) -> list[Port]:
    """The inputs that must be fed, with `shapes` and `types` in place of the declared ones."""
    stored, shapes = initializers(graph), shapes or {}
    declared = {v.name: ValueType.from_proto(v.type) for v in graph.input if v.name not in stored}
    named_types = types if isinstance(types, Mapping) else {}
    for name in [*shapes, *named_types]:
        if name not in declared and name not in stored:
            raise OnnxError(f"the model has no input {name!r}; its inputs are {list(declared)}")
    ports = []
    for name, ty in declared.items():
        if name in shapes:
            ty = replace(ty, shape=tuple(map(_given_dim, shapes[name])))
        if name in named_types:
            ty = replace(ty, dtype=dtypes.from_name(named_types[name]).name)
        elif ty.dtype == "undefined" and isinstance(types, str):
            ty = replace(ty, dtype=types)
        ports.append(Port(name, ty))
    return ports


def _output(value: onnx.ValueInfoProto, hint: tvm.ir.Type) -> Port:
    """The declared type, with the inferred element type where the file gives none."""
    ty = ValueType.from_proto(value.type)
    inferred = str(hint.dtype) if isinstance(hint, relax.TensorType) else ""
    if ty.dtype == "undefined" and inferred in dtypes.NAMES:
        ty = replace(ty, dtype=inferred)
    return Port(value.name, ty)


def _given_dim(dim: int | str | tirx.Var | None) -> int | str | None:
    if dim is None or isinstance(dim, str):
        return dim
    if isinstance(dim, tirx.Var):
        return str(dim.name)
    return int(dim) if int(dim) >= 0 else None


def _weights(graph: onnx.GraphProto) -> dict[str, ValueType]:
    """The initializers that are not shapes, axes or scales, which the schemas call
    non-differentiable."""
    structural = set()
    for node in graph.node:
        schema = find_schema(qualify(node.domain, node.op_type), onnx.defs.onnx_opset_version())
        if schema and schema.inputs:
            categories = [formal.differentiation_category for formal in schema.inputs]
            structural |= {n for n, c in zip(node.input, categories) if c == _NON_DIFFERENTIABLE}
    weights = {}
    for tensor in graph.initializer:
        dtype = dtypes.code_name(tensor.data_type)
        small = len(tensor.dims) <= 1 and math.prod(tensor.dims) <= _MAX_OPERAND_ELEMENTS
        if not (small and (dtype == "int64" or tensor.name in structural)):
            weights[tensor.name] = ValueType(dtype, tuple(tensor.dims))
    return weights


def _is_tensor(ty: ValueType) -> bool:
    return not ty.containers and ty.dtype in dtypes.NAMES


def _tensor_proto(ty: ValueType) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(dtypes.to_code(dtypes.from_name(ty.dtype)), ty.shape)


def _parameter_type(port: Port, symbols: dict[str, tirx.Var]) -> tvm.ir.Type:
    if not _is_tensor(port.type):
        return relax.AnyType()
    if port.type.shape is None:
        return relax.TensorType(None, port.type.dtype)
    dims = []
    for axis, dim in enumerate(port.type.shape):
        if dim is None:
            dims.append(tirx.Var(_identifier(f"{port.name}_dim{axis}"), "int64"))
        elif isinstance(dim, str):
            dims.append(symbols.setdefault(dim, tirx.Var(_identifier(dim), "int64")))
        else:
            dims.append(dim)
    return relax.TensorType(dims, port.type.dtype)


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    return name if name.isidentifier() else f"input_{name}"
