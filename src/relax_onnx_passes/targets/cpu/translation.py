"""From Relax calls to the nodes of the fusion graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.ops import operator_name
from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu import attention, formulas, parsing
from relax_onnx_passes.targets.cpu.convolution import Window, convolution
from relax_onnx_passes.targets.cpu.gemm import Matmul
from relax_onnx_passes.targets.cpu.graph import Alias, Map, Node, Read, Source
from relax_onnx_passes.targets.cpu.machine import Machine
from relax_onnx_passes.targets.cpu.pointwise import Concat, broadcast_index, elementwise, view
from relax_onnx_passes.targets.cpu.reduction import Combine, Reduce
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Scalar, Shape

_MULTIPLIABLE = ("float32", "float64", "int32", "int64")


def _is_plain_tensor(expr: relax.Expr) -> bool:
    ty = expr.ty
    if not (isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)):
        return False
    return str(ty.dtype) in dtypes.NAMES and not dtypes.is_narrow(dtypes.from_name(ty.dtype))


def _ints(values: Sequence[object]) -> list[int]:
    return [int(value) for value in values]  # type: ignore[call-overload]


class Translation:
    """The nodes for one sequence of bindings."""

    def __init__(self, mod: tvm.IRModule, machine: Machine) -> None:
        self.nodes: dict[relax.Expr, Node] = {}
        self._mod, self._machine = mod, machine
        self._softmax_inputs: dict[Node, Node] = {}

    def translate(self, var: relax.Var, call: relax.Expr) -> Node | None:
        """The node for a binding, or None if it must stay as it is."""
        name = operator_name(call)
        if not (name in TRANSLATED or name == "relax.call_tir") or not _is_plain_tensor(var):
            return None
        args = [
            x for arg in call.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg])
        ]
        args = [x for x in args if not isinstance(x, tvm.ir.GlobalVar | relax.ShapeExpr)]
        if not all(_is_plain_tensor(x) or tvm.ir.is_prim_expr(x) for x in args):
            return None
        operands = [x if tvm.ir.is_prim_expr(x) else self._node(x) for x in args]
        shape = tuple(dims.simplify(dim) for dim in var.ty.shape.values)
        node: Node | None
        if name in formulas.FORMULAS:
            node = self._elementwise(name, shape, str(var.ty.dtype), operands)
        else:
            node = _STRUCTURED[name](self, call, shape, *operands)
        if node is not None:
            self.nodes[var] = node
        return node

    def _node(self, expr: relax.Expr) -> Node:
        if expr not in self.nodes:
            value = dtypes.from_constant(expr) if dtypes.is_constant(expr) else None
            if value is not None and value.size == 1:
                scalar = formulas.literal(value.reshape(()))
                self.nodes[expr] = Map(value.shape, value.dtype.name, lambda *_: scalar, True)
                self.nodes[expr].value = value
            else:
                self.nodes[expr] = Source(expr, value)
        return self.nodes[expr]

    def _elementwise(self, name: str, shape: Shape, dtype: str, operands: list[Node]) -> Node:
        return elementwise(shape, dtype, formulas.FORMULAS[name], *operands)

    def _call_tir(self, call: relax.Call, shape: Shape, *operands: Node | Scalar) -> Node | None:
        return parsing.parse(self._mod[call.args[0]], operands, shape)

    def _astype(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        dtype = str(call.ty.dtype)
        return elementwise(shape, dtype, lambda value: sc.cast(value, dtype), x)

    def _broadcast_to(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        node = view(x, shape, lambda index: broadcast_index(x.shape, index))
        if x.value is not None and dims.is_static(*shape):
            node.value = np.broadcast_to(x.value, shape)
        return node

    def _permute_dims(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        rank = len(shape)
        axes = range(rank)[::-1] if call.attrs.axes is None else _ints(call.attrs.axes)
        positions = np.argsort([axis % rank for axis in axes]).tolist()
        return view(x, shape, lambda index: tuple(index[position] for position in positions))

    def _reshape(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        """Splitting axes is a view. Merging them would take divisions, so it shares memory."""
        groups, end = [], 0
        for dim in x.shape:
            start = end
            while not dims.same(dims.product(shape[start:end]), dim):
                if (end := end + 1) > len(shape):
                    return Alias(x.source if isinstance(x, Alias) else x, shape)
            groups.append(slice(start, end))
        if not all(map(dims.is_one, shape[end:])):
            return Alias(x, shape)
        return view(x, shape, lambda i: tuple(sc.flatten_index(i[g], shape[g]) for g in groups))

    def _concat(self, call: relax.Call, shape: Shape, *parts: Node) -> Node:
        return Concat(parts, int(call.attrs.axis) % len(shape), shape)

    def _sum(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        rank = len(x.shape)
        axes = range(rank) if call.attrs.axis is None else _ints(call.attrs.axis)
        return _reduce(x, sorted(a % rank for a in axes), call.attrs.keepdims, tirx.Add, 0)

    def _softmax(self, call: relax.Call, shape: Shape, x: Node) -> Node:
        def apply(name: str, *operands: Node) -> Node:
            return self._elementwise(f"relax.{name}", shape, x.dtype, list(operands))

        axis = int(call.attrs.axis) % len(shape)
        powers = apply("exp", apply("subtract", x, _reduce(x, [axis], True, tirx.Max, -math.inf)))
        node = apply("divide", powers, _reduce(powers, [axis], True, tirx.Add, 0))
        if axis == len(shape) - 1:
            self._softmax_inputs[node] = x
        return node

    def _matmul(self, call: relax.Call, shape: Shape, a: Node, b: Node) -> Node | None:
        if min(len(a.shape), len(b.shape)) < 2 or not _can_multiply(call, a, b):
            return None
        product = Matmul(a, b, shape, self._machine)
        return attention.recognize(product, self._softmax_inputs) or product

    def _convolution(self, call: relax.Call, shape: Shape, x: Node, w: Node) -> Node | None:
        attrs, rank = call.attrs, len(shape) - 2
        spatial = "DHW"[-rank:]
        layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
        if layouts != (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}") or not _can_multiply(
            call, x, w
        ):
            return None
        pads = _ints(attrs.padding)
        window = Window(_ints(attrs.strides), _ints(attrs.dilation), pads[:rank], pads[rank:])
        return convolution(x, w, window, int(attrs.groups), shape, self._machine)


def _can_multiply(call: relax.Call, a: Node, b: Node) -> bool:
    is_empty = any(dims.is_static(dim) and dim == 0 for dim in (*a.shape, *b.shape))
    return a.dtype in _MULTIPLIABLE and a.dtype == b.dtype == str(call.ty.dtype) and not is_empty


def _reduce(x: Node, axes: list[int], keepdims: bool, combine: Combine, identity: float) -> Node:
    kept = [axis for axis in range(len(x.shape)) if keepdims or axis not in axes]

    def item(read: Read, index: Shape) -> Scalar:
        at = dict(zip([*kept, *axes], index))
        return read(x, tuple(at[axis] for axis in range(len(x.shape))))

    shape = [1 if axis in axes else x.shape[axis] for axis in kept]
    return Reduce(shape, [x.shape[a] for a in axes], item, combine, sc.as_expr(identity, x.dtype))


_STRUCTURED: dict[str, Callable[..., Node | None]] = {
    "relax.call_tir": Translation._call_tir,
    "relax.astype": Translation._astype,
    "relax.broadcast_to": Translation._broadcast_to,
    "relax.permute_dims": Translation._permute_dims,
    "relax.reshape": Translation._reshape,
    "relax.concat": Translation._concat,
    "relax.sum": Translation._sum,
    "relax.nn.softmax": Translation._softmax,
    "relax.matmul": Translation._matmul,
    **{f"relax.nn.conv{rank}d": Translation._convolution for rank in (1, 2, 3)},
}
# Any other operator is legalized first, and its kernel parsed.
TRANSLATED = frozenset({*formulas.FORMULAS, *_STRUCTURED} - {"relax.call_tir"})
