"""Matrix products.

The right operand is packed into panels `[panel, depth, width]`, at compile time if it is constant,
so that the inner loop reads it in a straight line. That loop keeps a tile of `height` rows by one
panel in registers: for each step in depth it loads the panel's vectors once, and multiplies them
by one broadcast element of each row. The left operand is read in place, through any view. A
partial tile repeats its last row rather than testing for it.

Small weights stay in cache, so a task takes a tile of rows through all panels and writes whole
rows. Large ones come from memory, so a task takes one panel through a block of rows, and
meanwhile prefetches the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu.graph import Access, Map, Node, Order, Source, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel, prefetch, split_index
from relax_onnx_passes.targets.cpu.machine import Machine
from relax_onnx_passes.targets.cpu.pointwise import broadcast_index
from relax_onnx_passes.targets.cpu.statements import let_index, stack_buffer
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_CACHED_WEIGHT_BYTES = 256 << 10
_BLOCK_ROWS = 192
_SHORT_TILE = 2  # rows of the tile for a small remainder, and for a product with a vector
_MAX_TILE_ROWS = 12  # each row's address takes a general register
_UNROLL = 4
_CACHE_LINE = 16  # elements

Left = Callable[[Shape], Scalar]  # one row of the left operand, by index in depth


@dataclass(frozen=True)
class Tile:
    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @staticmethod
    def choose(machine: Machine, dtype: str, columns: Dim) -> Tile:
        """Three quarters of the registers accumulate, in the shape that pads `columns` least."""
        accumulators, lanes = machine.registers * 3 // 4, machine.lanes(dtype)
        counts = (2, 3, 1) if machine.registers < 32 else (4, 3, 2, 1)
        tiles = [Tile(min(accumulators // n, _MAX_TILE_ROWS), n, lanes) for n in counts]
        if not dims.is_static(columns):
            return tiles[0]
        # A single vector needs a load for each multiplication; 3% spares needless odd shapes.
        penalty = {counts[0]: 1.0, 1: 1.3}
        return min(
            tiles,
            key=lambda t: sc.ceildiv(columns, t.width) * t.width * penalty.get(t.vectors, 1.03),
        )


class Panels(Map):
    """A right operand packed at run time."""

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return self.row_major


def pack(matrices: Node, tile: Tile) -> Node:
    """`[..., depth, columns]` as `[..., panel, depth, width]`."""
    *batch, depth, columns = matrices.shape
    count = dims.simplify(sc.ceildiv(columns, tile.width))
    if matrices.value is not None:
        return pack_constant(matrices.value, tile)
    is_whole = dims.provable(sc.equal(columns % tile.width, 0))

    def column(panel: Dim, j: Dim) -> Dim:
        position = panel * tile.width + j
        return position if is_whole else sc.minimum(position, columns - 1)

    return Panels(
        (*batch, count, depth, tile.width),
        matrices.dtype,
        lambda read, i: read(matrices, (*i[:-3], i[-2], column(i[-3], i[-1]))),
    )


def pack_constant(matrices: np.ndarray, tile: Tile) -> Source:
    *batch, depth, columns = matrices.shape
    shape = (*batch, sc.ceildiv(columns, tile.width), depth, tile.width)
    packed = dtypes.to_constant(np.broadcast_to(matrices.dtype.type(0), shape))
    panels = dtypes.from_constant(packed)  # filled in place: weights are too large to copy twice
    for panel, start in enumerate(range(0, columns, tile.width)):
        part = matrices[..., start : start + tile.width]
        panels[..., panel, :, : part.shape[-1]] = part
    return Source(packed)


def _quotient(a: Dim, b: Dim) -> Dim:
    return let_index(tirx.truncdiv(sc.as_expr(a), sc.as_expr(b)))


class Gemm(Node):
    """For each index in `batch`, a `rows` by `depth` matrix times the packed `right` one."""

    batch: Shape
    rows: Shape
    depth: Shape
    columns: Dim
    tile: Tile
    right: Node

    def left(self, kernel: Kernel, batch: Shape, row: Shape, k: Shape) -> Scalar:
        raise NotImplementedError

    def place(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        """The index of the result's element."""
        raise NotImplementedError

    @property
    def panels(self) -> Dim:
        return self.right.shape[-3]

    def write(self, kernel: Kernel, store: Store) -> None:
        rows, height = dims.product(self.rows), self.tile.height
        tiles = dims.simplify(sc.ceildiv(rows, height))
        weights = dims.product(self.right.shape[-3:])
        work = dims.product([*self.batch, rows, weights])

        def run(batch: Shape, tile: Dim, panel: Dim, pacing: tuple[Dim, Dim] | None) -> None:
            def left(row: Dim) -> Left:
                index = split_index(row, self.rows)
                return lambda k: self.left(kernel, batch, index, k)

            def finish(row: Dim) -> Callable[[Dim, Scalar], None]:
                index = split_index(row, self.rows)
                return lambda column, value: store(self.place(batch, index, column), value)

            self.multiply(kernel, batch, panel, tile * height, rows, left, finish, pacing)

        if dims.is_static(weights) and weights * 4 <= _CACHED_WEIGHT_BYTES:
            with kernel.tasks([*self.batch, tiles], work) as (*batch, tile):
                with loops.loop(self.panels) as panel:
                    run(tuple(batch), tile, panel, None)
            return
        blocks = dims.simplify(sc.ceildiv(rows, _BLOCK_ROWS))
        with kernel.tasks([*self.batch, blocks, self.panels], work) as (*batch, block, panel):
            first, end = (_quotient(b * tiles, blocks) for b in (block, block + 1))
            pace = _quotient(_UNROLL * self.tile.width - 1 + end - first, end - first)
            pace = loops.let(sc.minimum(pace, _CACHE_LINE))
            with loops.loop(end - first) as step:
                run(tuple(batch), first + step, panel, (step, pace))

    def multiply(
        self,
        kernel: Kernel,
        batch: Shape,
        panel: Dim,
        first_row: Dim,
        rows: Dim,
        left: Callable[[Dim], Left],
        finish: Callable[[Dim], Callable[[Dim, Scalar], None]],
        pacing: tuple[Dim, Dim] | None = None,
    ) -> None:
        """One tile from `first_row` of `rows`. `finish(row)(column, value)` gets each sum."""
        tile = self.tile
        sums = stack_buffer(tile.height * tile.width, self.dtype)
        count = loops.let(sc.minimum(rows - first_row, tile.height))
        packed = (*broadcast_index(self.right.shape[:-3], batch), panel, 0, 0)
        start = loops.let(sc.flatten_index(packed, self.right.shape))
        remainder = dims.simplify(rows % tile.height)
        is_whole = dims.is_static(remainder) and remainder == 0

        def accumulate(height: int) -> None:
            positions = [first_row + r for r in range(height)]
            lefts = [left(p if is_whole else loops.let(sc.minimum(p, rows - 1))) for p in positions]
            self._accumulate(kernel, start, lefts, sums, pacing)

        if dims.is_static(rows) and rows <= tile.height:
            accumulate(rows)
        elif dims.is_static(remainder) and not 0 < remainder <= _SHORT_TILE:
            accumulate(tile.height)
        else:
            with loops.when(count > _SHORT_TILE):
                accumulate(tile.height)
            with loops.otherwise():
                accumulate(_SHORT_TILE)

        first = panel * tile.width
        fills = dims.provable(sc.equal(self.columns % tile.width, 0))
        width = tile.width if fills else loops.let(sc.minimum(self.columns - first, tile.width))
        in_vectors = dims.provable(sc.equal(self.columns % kernel.machine.lanes(), 0))
        with loops.loop(count) as r:
            emit = finish(loops.let(first_row + r))
            kernel.along(
                width,
                lambda j: emit(first + j, sums[r * tile.width + j]),
                in_vectors and tile.width % kernel.machine.lanes() == 0,
            )

    def _accumulate(
        self,
        kernel: Kernel,
        start: Dim,
        lefts: list[Left],
        sums: loops.Buffer,
        pacing: tuple[Dim, Dim] | None,
    ) -> None:
        tile, lanes, right = self.tile, self.tile.lanes, kernel.memory(self.right)
        registers = kernel.accumulators(len(lefts) * tile.vectors, lanes, self.dtype)
        *taps, length = self.depth
        unroll = 1
        if dims.is_static(length):
            unroll = length if length < _UNROLL else math.gcd(length, _UNROLL)
        steps = (*taps, length // unroll)

        def add_products(step: Shape, lane: Dim) -> None:
            for k in range(unroll):
                index = (*step[:-1], step[-1] * unroll + k)
                at = start + sc.flatten_index(index, self.depth) * tile.width + lane
                vectors = [loops.let(right[at + v * lanes]) for v in range(tile.vectors)]
                for row, left in enumerate(lefts):
                    factor = loops.let(left(index))
                    for vector, total in zip(vectors, registers[row * tile.vectors :]):
                        total[lane] = factor * vector + total[lane]

        with loops.grid(steps) as step:
            if pacing and unroll == _UNROLL:
                tiles_done, pace = pacing
                steps_done = sc.flatten_index((tiles_done, *step), (1, *steps))
                prefetch(right[start + dims.product(self.depth) * tile.width + steps_done * pace])
            kernel.lanes(lanes, lambda lane: add_products(step, lane))
        kernel.spill(registers, sums)


class Matmul(Gemm):
    """NumPy's `matmul`. With a single matrix on the right, all leading axes count as rows."""

    def __init__(self, a: Node, b: Node, shape: Shape, machine: Machine, batched: bool = False):
        self.a, self.b = a, b
        self.tile = Tile.choose(machine, a.dtype, shape[-1])
        self.right = pack(b, self.tile)
        split = len(shape) - 2 if batched or len(b.shape) > 2 else 0
        self.batch, self.rows = shape[:split], shape[split:-1]
        self.depth, self.columns = a.shape[-1:], shape[-1]
        super().__init__(shape, a.dtype, [Access(a), Access(self.right)])

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return wanted if wanted and wanted[-1] == self.row_major[-1] else self.row_major

    def left(self, kernel: Kernel, batch: Shape, row: Shape, k: Shape) -> Scalar:
        return kernel.read(self.a, broadcast_index(self.a.shape, (*batch, *row, *k)))

    def place(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (*batch, *row, column)
