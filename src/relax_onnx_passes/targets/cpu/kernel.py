"""Writing one kernel: reading nodes, and the parallel and vector loops that all kernels share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm import relax, tirx

from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.kernel_calls import OPAQUE, with_symbol_params
from relax_onnx_passes.targets.cpu.graph import Map, Node, Order
from relax_onnx_passes.targets.cpu.machine import Machine
from relax_onnx_passes.targets.cpu.statements import (
    add_vector_loop,
    let_index,
    stack_buffer,
    with_short_chains,
)
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

SCHEDULED = "tirx.is_scheduled"
_MIN_PARALLEL_WORK = 8192  # element operations; below this, waking the threads costs more
_ROW_CHUNK = 2048  # a longer row is shared among tasks


@dataclass(frozen=True)
class Storage:
    """Where a node's elements are: densely in the tensor `expr`, with its axes in `order`."""

    expr: relax.Expr
    order: Order


class Kernel:
    def __init__(
        self,
        machine: Machine,
        storage: Mapping[Node, Storage],
        order_of: Callable[[Node], Order],
        order: Order,
    ) -> None:
        self.machine = machine
        self.order_of = order_of
        self.order = order  # of the output
        self._storage = storage
        self._inputs: dict[relax.Expr, _Parameter] = {}
        self._given: dict[Node, Scalar] = {}
        self._computed: dict[tuple[object, ...], Scalar] = {}

    def read(self, node: Node, index: Shape) -> Scalar:
        """An element of `node`: loaded if the node is stored, else computed here."""
        if node in self._given:
            return self._given[node]
        if node in self._storage:
            return self.memory(node)[offset(node.shape, self._storage[node].order, index)]
        assert isinstance(node, Map)
        if node.is_view:
            return node.element(self.read, index)
        key = (node, *(sc.key(index[axis]) for axis in node.row_major))
        if key not in self._computed:
            self._computed[key] = loops.let(node.element(self.read, index))
        return self._computed[key]

    def memory(self, node: Node) -> loops.Buffer:
        """A stored node's elements, flat."""
        expr = self._storage[node].expr
        if expr not in self._inputs:
            self._inputs[expr] = _Parameter(list(expr.ty.shape.values), node.dtype)
        return self._inputs[expr].flat

    @contextlib.contextmanager
    def scope(self, given: Mapping[Node, Scalar] | None = None) -> Iterator[None]:
        """A block whose computed elements end with it. Some nodes have `given` ones in it."""
        outer = self._given, self._computed
        self._given, self._computed = {**self._given, **(given or {})}, {}
        try:
            yield
        finally:
            self._given, self._computed = outer

    def build(
        self, root: Node, anchor: Node
    ) -> tuple[tirx.PrimFunc, list[relax.Expr], relax.TensorType]:
        """The function that runs `anchor`'s loops and stores `root`, its operands, and its type."""
        is_row_major = self.order == root.row_major
        shape = root.shape if is_row_major else tuple(root.shape[axis] for axis in self.order)
        output = _Parameter(shape, root.dtype)

        def store(index: Shape, value: Scalar) -> None:
            with self.scope({anchor: loops.let(value)}):
                output.flat[offset(root.shape, self.order, index)] = self.read(root, index)

        with loops.collect() as statements:
            if not any(dims.same(dim, 0) for dim in root.shape if dims.is_static(dim)):
                anchor.write(self, store)
        params = [*self._inputs.values(), output]
        body = loops.root_block([*(param.declaration for param in params), *statements])
        body = with_short_chains(body)
        function = tirx.PrimFunc([param.buffer.var for param in params], body).with_attr(
            {"op_pattern": OPAQUE, "tirx.noalias": True, "s_tir": True, SCHEDULED: True}
        )
        function, symbols = with_symbol_params(function, len(self._inputs))
        return function, [*self._inputs, *symbols], relax.TensorType(list(shape), root.dtype)

    @contextlib.contextmanager
    def tasks(self, extents: Sequence[Dim], work: Dim) -> Iterator[Shape]:
        """One loop over all indices below `extents`, on all threads if `work` in total is much."""
        count = dims.product(extents)
        is_small = dims.is_one(count) or (dims.is_static(work) and work < _MIN_PARALLEL_WORK)
        kind = tirx.ForKind.SERIAL if is_small else tirx.ForKind.PARALLEL
        with loops.loop(count, kind) as task:
            yield split_index(task, tuple(extents))

    def for_each(self, shape: Shape, order: Order, body: Callable[[Shape], None]) -> None:
        """`body` at each index: threads share the rows, and vectors run along each row."""
        with self.rows(shape, order, dims.product(shape)) as (length, index_at):
            self.along(length, lambda j: body(index_at(j)))

    @contextlib.contextmanager
    def rows(
        self, shape: Shape, order: Order, work: Dim
    ) -> Iterator[tuple[Dim, Callable[[Dim], Shape]]]:
        """Tasks that are each a run along the last axis of `order`: its length, and its indices."""
        length = shape[order[-1]] if order else 1
        is_short = dims.is_static(length) and length <= _ROW_CHUNK
        chunks = 1 if is_short else dims.simplify(sc.ceildiv(length, _ROW_CHUNK))
        with self.tasks([*(shape[axis] for axis in order[:-1]), chunks], work) as (*outer, chunk):
            start = chunk * _ROW_CHUNK

            def index_at(j: Dim) -> Shape:
                at = dict(zip(order, [*outer, start + j]))
                return tuple(at.get(axis, 0) for axis in range(len(shape)))

            yield (
                length if is_short else loops.let(sc.minimum(length - start, _ROW_CHUNK)),
                index_at,
            )

    def along(self, count: Dim, body: Callable[[Dim], None], is_whole: bool = False) -> None:
        """`body(j)` for each `j` below `count`, in vectors. With `is_whole`, none is partial."""
        for start, steps, width in strips(count, self.machine.lanes(), is_whole):
            with loops.loop(steps) as step:
                self.lanes(width, lambda lane: body(start + step * width + lane))  # noqa: B023

    def lanes(self, width: int, body: Callable[[Dim], None]) -> None:
        """`body(lane)` for each lane: as one vector operation if TVM has a vector form of it."""
        if width == 1:
            with self.scope():
                body(0)
            return
        lane = tirx.Var("lane", "int64")
        with self.scope(), loops.collect() as statements:
            body(lane)
        add_vector_loop(statements, lane, width)

    def accumulators(self, count: int, lanes: int, dtype: str) -> list[loops.Buffer]:
        """Vectors of zeros. Each is a buffer of its own, which LLVM turns into a register."""
        registers = [stack_buffer(lanes, dtype) for _ in range(count)]

        def clear(lane: Dim) -> None:
            for register in registers:
                register[lane] = 0

        self.lanes(lanes, clear)
        return registers

    def spill(self, registers: list[loops.Buffer], tile: loops.Buffer) -> None:
        """Put accumulators side by side in `tile`, where one rolled loop can finish them all."""
        (lanes,) = registers[0].shape

        def copy(lane: Dim) -> None:
            for position, register in enumerate(registers):
                tile[position * lanes + lane] = register[lane]

        self.lanes(lanes, copy)


class _Parameter:
    """A tensor parameter, and a flat view of it. Its dynamic dims are tied to nothing else."""

    def __init__(self, shape: Sequence[Dim], dtype: str) -> None:
        extents = [dims.simplify(dim) for dim in shape]
        extents = [n if dims.is_static(n) else tirx.Var("extent", "int64") for n in extents]
        self.buffer = loops.Buffer(extents, dtype, "tensor")
        size = sc.flatten_index((1, *(0 for _ in extents)), (1, *extents))
        self.flat = loops.Buffer([size], dtype, "flat")
        self.declaration = tirx.DeclBuffer(self.flat.var, data=self.buffer.var.data)


def offset(shape: Shape, order: Order, index: Shape) -> Dim:
    return sc.flatten_index(tuple(index[a] for a in order), tuple(shape[a] for a in order))


def split_index(position: Dim, extents: Shape) -> Shape:
    """The index at a non-negative row-major position, with each part evaluated once."""
    wide = [axis for axis, extent in enumerate(extents) if not dims.is_one(extent)]
    index: list[Dim] = [0] * len(extents)
    position = sc.as_expr(position)
    for axis in reversed(wide[1:]):
        extent = sc.as_expr(extents[axis] if sc.is_symbolic(extents[axis]) else extents[axis] or 1)
        index[axis] = let_index(tirx.truncmod(position, extent))
        position = let_index(tirx.truncdiv(position, extent))
    if wide:
        index[wide[0]] = position
    return tuple(index)


def strips(count: Dim, width: int, is_whole: bool = False) -> list[tuple[Dim, Dim, int]]:
    """Cover `count` elements with vectors and then scalars: (start, steps, width) for each part."""
    while dims.is_static(count) and width > max(count, 1):
        width //= 2
    steps = count // width
    rest = 0 if is_whole else dims.simplify(count % width)
    has_rest = sc.is_symbolic(rest) or rest > 0
    return [(0, steps, width), *([(steps * width, rest, 1)] if has_rest else [])]


def prefetch(element: Scalar) -> None:
    for_reading, to_level_two, as_data = (sc.as_expr(n, "int32") for n in (0, 2, 1))
    address = tirx.address_of(element)
    call = tirx.call_intrin("void", "tirx.prefetch", address, for_reading, to_level_two, as_data)
    loops.add(tirx.Evaluate(call))
