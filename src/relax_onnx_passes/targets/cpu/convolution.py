"""Convolutions, on images with their channels innermost.

An ordinary or grouped one is a matrix product whose rows are the output's pixels and whose depth
is the window times the channels; the rows are read from the padded image in place.

A depthwise one has no depth to speak of. Its vectors run along the channels, and a tile is a run
of neighbouring pixels, which share their loads. It reads the image unpadded, since copying it
would cost as much as the convolution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu.gemm import Gemm, Tile, pack, pack_constant
from relax_onnx_passes.targets.cpu.graph import Access, Node, Order, Source, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel
from relax_onnx_passes.targets.cpu.machine import Machine
from relax_onnx_passes.targets.cpu.pointwise import ChannelsLast, channels_last, view
from relax_onnx_passes.targets.cpu.statements import stack_buffer
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_MAX_UNROLLED_TAPS = 32
_RUN = 7  # pixels of a depthwise tile; the usual widths are multiples of it


@dataclass(frozen=True)
class Window:
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]


def convolution(
    image: Node, weights: Node, window: Window, groups: int, shape: Shape, machine: Machine
) -> Node:
    filters, depth, *taps = weights.shape
    if (
        dims.is_static(*weights.shape)
        and (depth, filters) == (1, groups)
        and filters >= machine.lanes(image.dtype)
        and taps[-1] <= _MAX_UNROLLED_TAPS
    ):
        return Depthwise(image, weights, window, shape)
    if any(window.before) or any(window.after):
        image = ChannelsLast(image, window.before, window.after)
    return Dense(image, weights, window, groups, shape, machine)


class Dense(Gemm):
    def __init__(
        self,
        image: Node,
        weights: Node,
        window: Window,
        groups: int,
        shape: Shape,
        machine: Machine,
    ) -> None:
        filters, channels, *taps = weights.shape
        self._image, self._window = image, window
        self.batch, self.rows = (groups,), (shape[0], *shape[2:])
        self.depth, self.columns = (*taps, channels), dims.simplify(filters // groups)
        self.tile = Tile.choose(machine, image.dtype, self.columns)
        self.right = self._packed(weights, groups)
        super().__init__(shape, image.dtype, [Access(image), Access(self.right)])

    def _packed(self, weights: Node, groups: int) -> Node:
        shape = (groups, dims.product(self.depth), self.columns)
        if weights.value is not None:
            grouped = weights.value.reshape(groups, self.columns, *weights.shape[1:])
            return pack_constant(np.moveaxis(grouped, (2, 1), (-2, -1)).reshape(shape), self.tile)

        def index_of(i: Shape) -> Shape:
            *tap, channel = sc.unflatten_index(i[1], self.depth)
            return (i[0] * self.columns + i[2], channel, *tap)

        return pack(view(weights, shape, index_of), self.tile)

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return channels_last(self)

    def left(self, kernel: Kernel, batch: Shape, row: Shape, k: Shape) -> Scalar:
        steps = zip(row[1:], self._window.strides, k, self._window.dilations)
        pixel = [i * stride + tap * dilation for i, stride, tap, dilation in steps]
        return kernel.read(self._image, (row[0], batch[0] * self.depth[-1] + k[-1], *pixel))

    def place(self, batch: Shape, row: Shape, column: Dim) -> Shape:
        return (row[0], batch[0] * self.columns + column, *row[1:])


class Depthwise(Node):
    def __init__(self, image: Node, weights: Node, window: Window, shape: Shape) -> None:
        self._taps, self._window = weights.shape[2:], window
        if weights.value is not None:
            by_tap: Node = Source(dtypes.to_constant(np.moveaxis(weights.value[:, 0], 0, -1)))
        else:
            by_tap = view(weights, (*self._taps, shape[1]), lambda i: (i[-1], 0, *i[:-1]))
        self._image, self._weights = image, by_tap
        super().__init__(shape, image.dtype, [Access(image), Access(by_tap)])

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return channels_last(self)

    def write(self, kernel: Kernel, store: Store) -> None:
        batch, channels, *outer, width = self.shape
        lanes = kernel.machine.lanes(self.dtype)
        run = min(_RUN, width) if dims.is_static(width) else _RUN
        work = dims.product([*self.shape, *self._taps])
        runs = dims.simplify(sc.ceildiv(width, run))
        with kernel.tasks([batch, *outer, runs], work) as (n, *line, part):
            first = part * run
            is_whole = dims.provable(sc.equal(width % run, 0))
            count = run if is_whole else loops.let(sc.minimum(width - first, run))
            with loops.loop(sc.ceildiv(channels, lanes)) as step:
                # The last vector overlaps the one before, instead of being partial.
                c = (
                    loops.let(sc.minimum(step * lanes, channels - lanes))
                    if channels % lanes
                    else step * lanes
                )
                sums = self._tile(kernel, (n, c, *line, first), run, lanes)
                with loops.loop(count) as x:
                    kernel.lanes(
                        lanes, lambda j: store((n, c + j, *line, first + x), sums[x * lanes + j])
                    )

    def _tile(self, kernel: Kernel, corner: Shape, run: int, lanes: int) -> loops.Buffer:
        n, c, *line, first = corner
        window, (*heights, width) = self._window, self._image.shape[2:]
        stride, dilation, taps = window.strides[-1], window.dilations[-1], range(self._taps[-1])
        registers, zero = kernel.accumulators(run, lanes, self.dtype), sc.as_expr(0, self.dtype)

        with loops.grid(self._taps[:-1]) as tap:
            steps = zip(line, window.strides, tap, window.dilations, window.before)
            source = [i * s + k * d - pad for i, s, k, d, pad in steps]

            def accumulate(j: Dim) -> None:
                weights = [loops.let(kernel.read(self._weights, (*tap, k, c + j))) for k in taps]
                for shift in sorted({x * stride + k * dilation for x in range(run) for k in taps}):
                    column = first * stride + shift - window.before[-1]
                    pixel = kernel.read(self._image, (n, c + j, *source, column))
                    inside = (
                        dims.simplify(column < width)
                        if shift >= window.before[-1]
                        else sc.within(column, width)
                    )
                    value = loops.let(sc.guarded(inside, pixel, zero))
                    for k in taps:
                        x, between = divmod(shift - k * dilation, stride)
                        if not between and 0 <= x < run:
                            registers[x][j] = value * weights[k] + registers[x][j]

            with loops.when(sc.all_of(*map(sc.within, source, heights))):
                kernel.lanes(lanes, accumulate)
        kernel.spill(registers, sums := stack_buffer(run * lanes, self.dtype))
        return sums
