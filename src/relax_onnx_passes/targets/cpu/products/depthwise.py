"""A depthwise convolution, or one whose groups are so small that a vector holds several.

Its vectors run along the channels, and a tile is a run of neighbouring pixels, which share their
loads. It reads the image unpadded, since copying it would cost as much as the convolution.
"""

from collections.abc import Callable

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu.graph import Access, Node, Order, Source, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel
from relax_onnx_passes.targets.cpu.nodes.pointwise import channels_last, view
from relax_onnx_passes.targets.cpu.primitives import vectors
from relax_onnx_passes.targets.cpu.primitives.machine import Machine
from relax_onnx_passes.targets.cpu.primitives.routines import routine
from relax_onnx_passes.targets.cpu.primitives.vectors import Pointer, Register
from relax_onnx_passes.targets.cpu.products.convolution import Window
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_MAX_UNROLLED_TAPS = 32
_RUN = 7  # pixels of a tile; the usual widths are multiples of it
_BLOCK_CHANNELS = 256


def is_depthwise(filters: Node, groups: int, machine: Machine) -> bool:
    count, depth, *taps = filters.shape
    maps, lanes = count // groups, machine.lanes(filters.dtype)
    is_small = depth <= maps < lanes <= count and lanes % maps == maps % depth == 0
    return is_small and taps[-1] * depth <= _MAX_UNROLLED_TAPS


class Depthwise(Node):
    """The sums have the filters' type. `fill`, a scalar, is what lies around the image."""

    def __init__(
        self, image: Node, filters: Node, window: Window, shape: Shape, fill: Node | None = None
    ) -> None:
        depth, self._maps = filters.shape[1], shape[1] * filters.shape[1] // image.shape[1]
        if filters.value is not None:
            by_tap: Node = Source(dtypes.to_constant(np.moveaxis(filters.value, (1, 0), (-2, -1))))
        else:
            layout = (*window.taps, depth, shape[1])
            by_tap = view(filters, layout, lambda i: (i[-1], i[-2], *i[:-2]))
        self._image, self._filters, self._window, self._fill = image, by_tap, window, fill
        inputs = [node for node in (image, by_tap, fill) if node]
        super().__init__(shape, filters.dtype, [Access(node) for node in inputs])

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return channels_last(self)

    def write(self, kernel: Kernel, store: Store) -> None:
        batch, channels, *outer, width = self.shape
        window, lanes = self._window, kernel.machine.lanes(self.dtype)
        image = kernel.contiguous(self._image, [*range(2, len(self.shape)), 1], dense=1)
        filters = kernel.contiguous(self._filters, range(len(self._filters.shape)))
        depth = filters.shape[-2]
        blocks = sc.ceildiv(channels, _BLOCK_CHANNELS)
        span = min(sc.ceildiv(channels, blocks * lanes) * lanes, channels)
        runs = dims.simplify(sc.ceildiv(width, _RUN))
        line_count = dims.product(window.taps[:-1])
        with kernel.tasks([batch, *outer, runs], dims.product([*self.shape, *window.taps])) as task:
            n, line, first = task[0], task[1:-1], task[-1] * _RUN
            fill = vectors.on_stack(1, self.dtype)
            fill[0] = kernel.read(self._fill, ()) if self._fill else 0
            lines = vectors.on_stack(line_count, "int64")
            with loops.grid(window.taps[:-1]) as tap:
                steps = zip(line, window.strides, tap, window.dilations, window.before)
                source = [i * stride + k * dilation - pad for i, stride, k, dilation, pad in steps]
                start = kernel.pointer(image, (n, 0, *source, 0))
                is_inside = sc.all_of(*map(sc.within, source, image.shape[2:]))
                lines[sc.flatten_index(tap, window.taps)] = sc.select(is_inside, start.offset, -1)
            sums = vectors.on_stack(_RUN * span, self.dtype)
            with loops.loop(blocks) as block:
                # The last block overlaps the one before, instead of being partial.
                c = loops.let(sc.minimum(block * span, channels - span))
                with loops.loop(_RUN) as x:
                    kernel.claim((n, c, *line, first + x), span)
                first_filter = kernel.pointer(filters, (*(0 for _ in window.taps), 0, c))
                _convolve_run(
                    Pointer(start.buffer, c // self._maps * depth),
                    *(lines, line_count, kernel.strides(image)[-1]),
                    *(first * window.strides[-1] - window.before[-1], image.shape[-1], fill),
                    *(first_filter, channels, sums, span),
                    group=(depth, self._maps),
                    taps=window.taps[-1],
                    stride=window.strides[-1],
                    dilation=window.dilations[-1],
                    lanes=lanes,
                )
                with loops.loop(sc.minimum(width - first, _RUN)) as x:
                    kernel.along(
                        span, lambda j: store((n, c + j, *line, first + x), sums[x * span + j])
                    )


@routine
def _convolve_run(
    image: Pointer,
    lines: Pointer,
    line_count: Dim,
    pitch: Dim,
    first: Dim,
    width: Dim,
    fill: Pointer,
    filters: Pointer,
    filter_pitch: Dim,
    out: Pointer,
    channels: Dim,
    *,
    group: tuple[int, int],
    taps: int,
    stride: int,
    dilation: int,
    lanes: int,
) -> None:
    """`lines` has the offset of each line of the window, or -1 for one outside the image.

    `group` is a group's inputs and outputs.
    """
    depth, maps = group
    loaded = lanes // maps * depth
    shifts = sorted({x * stride + k * dilation for x in range(_RUN) for k in range(taps)})
    outside = loops.let(vectors.splat(fill[0], lanes))
    is_interior = sc.all_of(first >= 0, first + shifts[-1] < width)
    with loops.loop(sc.ceildiv(channels, lanes)) as step:
        c = loops.let(sc.minimum(step * lanes, channels - lanes))
        sums = [Register(vectors.splat(0, lanes, out.dtype)) for _ in range(_RUN)]
        with loops.loop(line_count) as line:
            start = loops.let(lines[line])
            row = (filters + line * taps * depth * filter_pitch + c).fixed()

            def pixel(shift: int, d: int) -> Scalar:
                at = image + start + c // maps * depth + (first + shift) * pitch
                inputs = vectors.convert(at.load(loaded), out.dtype)
                picks = [lane // maps * depth + d for lane in range(lanes)]
                # No `let` here: it would load ahead of the guard.
                return inputs if maps == 1 else vectors.spread(inputs, picks)

            def guarded(shift: int, d: int) -> Scalar:
                is_inside = sc.all_of(start >= 0, sc.within(first + shift, width))
                return sc.guarded(is_inside, pixel(shift, d), outside)

            def accumulate(load: Callable[[int, int], Scalar]) -> None:
                for d in range(depth):
                    places = (row + (k * depth + d) * filter_pitch for k in range(taps))
                    weights = [loops.let(place.load(lanes)) for place in places]
                    for shift in shifts:
                        value = loops.let(load(shift, d))
                        for k, weight in enumerate(weights):
                            x, between = divmod(shift - k * dilation, stride)
                            if not between and 0 <= x < _RUN:
                                sums[x].value = value * weight + sums[x].value

            with loops.when(sc.all_of(is_interior, start >= 0)):
                accumulate(pixel)
            with loops.otherwise():
                accumulate(guarded)
        for x, total in enumerate(sums):
            (out + x * channels + c).store(total.value)
