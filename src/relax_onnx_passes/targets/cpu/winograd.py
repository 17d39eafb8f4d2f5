"""A 3 by 3 convolution with a quarter to a half of the multiplications.

A task transforms a band of squares, multiplies each position's plane by its own matrix, and
transforms the sums back, all in its cache. The transforms would spread a NaN, an infinity or a huge
value's rounding over a whole square, so such a square is computed again, directly.
"""

from collections.abc import Callable

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu import tiles, vectors, weights
from relax_onnx_passes.targets.cpu import winograd_transforms as transforms
from relax_onnx_passes.targets.cpu.convolution import Window, matrices_of
from relax_onnx_passes.targets.cpu.gemm import bands_of
from relax_onnx_passes.targets.cpu.graph import Access, Node, Order, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel, split_index
from relax_onnx_passes.targets.cpu.pointwise import channels_last, constant
from relax_onnx_passes.targets.cpu.statements import quotient
from relax_onnx_passes.targets.cpu.tiles import Left, Tile
from relax_onnx_passes.targets.cpu.vectors import Pointer
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Shape

_MIN_CHANNELS, _MIN_FILTERS = 32, 16  # with fewer, the transforms cost what the products save
# Transformed filters are 4 or 1.8 times as large, and must not outgrow the caches.
_SIDE_BY_SIZE = ((4, 128 * 128), (2, 256 * 256))
_BAND_TILES = 3
_BLOCK_FILTERS = 128


def side_for(filters: Node, window: Window, groups: int) -> int | None:
    """The side of the squares to compute, if the method applies and pays."""
    count, channels, *taps = filters.shape
    if taps != [3, 3] or groups != 1 or {*window.strides, *window.dilations} != {1}:
        return None
    if filters.value is None or filters.dtype != "float32" or filters.is_widened:
        return None
    if channels < _MIN_CHANNELS or count < _MIN_FILTERS or not np.isfinite(filters.value).all():
        return None
    return next((side for side, most in _SIDE_BY_SIZE if count * channels <= most), None)


class Winograd(Node):
    def __init__(
        self, image: Node, filters: np.ndarray, window: Window, side: int, shape: Shape, tile: Tile
    ) -> None:
        self._image, self._before, self._side = image, window.before, side
        self._weights = weights.packed(transforms.transformed_filters(filters, side), tile)
        panels = self._weights.panels
        self._blocks = sc.ceildiv(panels * tile.width, _BLOCK_FILTERS)
        self._span = sc.ceildiv(panels, self._blocks)
        spare = self._blocks * self._span * tile.width - len(filters)
        self._plain = constant(np.pad(matrices_of(filters, 1)[0], [(0, 0), (0, spare)]))
        inputs = (image, self._weights.node, self._plain)
        super().__init__(shape, image.dtype, [Access(node) for node in inputs])

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return channels_last(self)

    def write(self, kernel: Kernel, store: Store) -> None:
        image = kernel.contiguous(self._image, [2, 3, 1], dense=1)
        side, tile, positions = self._side, self._weights.tile, (self._side + 2) ** 2
        grid = (self.shape[0], *(dims.simplify(sc.ceildiv(n, side)) for n in self.shape[2:]))
        squares, channels = dims.product(grid), image.shape[1]
        tile_count = dims.simplify(sc.ceildiv(squares, tile.height))
        bands, most = bands_of(tile_count, _BAND_TILES), _BAND_TILES * tile.height
        pitch, width = sc.ceildiv(channels, tile.lanes) * tile.lanes, self._span * tile.width
        # The odd extra keeps the planes from sharing a cache's sets.
        plane, sum_plane = most * pitch + 16, most * width + 16
        options = {"side": side, "lanes": tile.lanes}

        def source(square: Shape) -> tuple[Pointer | Dim, ...]:
            corner = (i * side - pad for i, pad in zip(square[1:], self._before))
            start = kernel.pointer(image, (square[0], 0, 0, 0))
            return start, *corner, *image.shape[2:], *kernel.strides(image)[2:], channels

        work = dims.product([*self.shape, channels])
        with kernel.tasks([self._blocks, bands], work) as (block, band):
            first, end = (quotient(b * tile_count, bands) * tile.height for b in (band, band + 1))
            count = loops.let(sc.minimum(end, squares) - first)
            planes = vectors.on_heap(positions * plane, self.dtype)
            sums = vectors.on_heap(positions * sum_plane, self.dtype)
            offsets = vectors.on_stack(most, "int64")
            with loops.loop(count) as s:
                offsets[s] = s * pitch
                square = split_index(first + s, grid)
                transforms.transform_input(*source(square), planes + s * pitch, plane, **options)

            panel = block * self._span
            panels = loops.let(sc.minimum(self._weights.panels - panel, self._span))
            with loops.grid([positions, sc.ceildiv(count, tile.height)]) as (position, turn):
                row = turn * tile.height
                left = Left(planes + position * plane, offsets + row, count - row, channels)
                right = self._weights.right(self._weights.panel(kernel, (position,), panel), panels)
                pace = tile.unroll * tile.width * 4 // _BAND_TILES
                upcoming = self._weights.panel(kernel, (position + 1,), panel)
                ahead = upcoming + turn * panels * channels * tile.width // _BAND_TILES, pace
                tiles.multiply(
                    tile, left, right, sums + position * sum_plane + row * width, width, ahead
                )

            done = vectors.on_stack(side * side * width, self.dtype)
            ok = vectors.on_stack(1, "int32")
            filled, start = loops.let(panels * tile.width), panel * tile.width
            with loops.loop(count) as s:
                square = split_index(first + s, grid)
                inside = [
                    sc.minimum(n - i * side, side) for n, i in zip(self.shape[2:], square[1:])
                ]
                transforms.transform_output(sums + s * width, sum_plane, filled, done, **options)
                transforms.judge(done, *inside, filled, ok, **options)
                with loops.when(sc.equal(ok[0], 0)):
                    filters = kernel.pointer(self._plain, (0, start)), self._plain.shape[1]
                    transforms.convolve_directly(*source(square), *filters, filled, done, **options)
                self._finish(kernel, store, square, start, done, filled)

    def _finish(
        self, kernel: Kernel, store: Store, square: Shape, start: Dim, done: Pointer, pitch: Dim
    ) -> None:
        side, (n, *corner) = self._side, (square[0], *(i * self._side for i in square[1:]))
        extents = [sc.minimum(size - at, side) for size, at in zip(self.shape[2:], corner)]
        count = loops.let(sc.minimum(self.shape[1] - start, pitch))
        with loops.grid(extents) as (i, j):
            pixel, at = (corner[0] + i, corner[1] + j), loops.let((i * side + j) * pitch)
            is_whole = self.shape[1] % kernel.machine.lanes() == 0
            kernel.along(count, lambda c: store((n, start + c, *pixel), done[at + c]), is_whole)
