"""The right operand of a product: matrices `[..., depth, columns]`, as panels of columns.

Constants are packed when the model is compiled, so that the inner loop reads in a straight line.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu import encodings, transposition
from relax_onnx_passes.targets.cpu.encodings import Encoding
from relax_onnx_passes.targets.cpu.graph import Node, Source
from relax_onnx_passes.targets.cpu.kernel import Kernel
from relax_onnx_passes.targets.cpu.pointwise import broadcast_index
from relax_onnx_passes.targets.cpu.tiles import Right, Tile
from relax_onnx_passes.targets.cpu.vectors import Pointer
from relax_onnx_passes.tensor.narrow import pack_bits, unpacked_bits
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Shape

# What a step of bytes costs by the length of its run, as an extra step, and as pairs of int16.
_STEP_COSTS, _EXTRA_STEP_COST, _PAIRS_COST = {1: 1.0, 2: 0.87, 4: 0.77, 8: 0.73}, 1.1, 1.35
_SAMPLED_PANELS = 4
_TOP_SIGNS = np.array([0, 0x80, 0, 0x80], np.uint8)  # of the codes at the top of each int16
_SMALL = 1 << 15  # elements; fewer are stored as they are multiplied


class Weights:
    """`node` holds the matrices, which are `steps` lanes deep."""

    is_staged = True  # whether a task must copy its panels before it multiplies them

    def __init__(self, node: Node, tile: Tile, steps: Dim, columns: Dim) -> None:
        self.node, self.tile, self.steps, self.columns = node, tile, steps, columns
        self.panels = dims.simplify(sc.ceildiv(columns, tile.width))
        self.total = tile.arithmetic.total

    def stage(self, kernel: Kernel, batch: Shape, first: Dim, count: Dim, to: Pointer) -> None:
        """Write `count` panels to where `right` will look for them."""
        raise NotImplementedError

    def right(self, data: Pointer, count: Dim) -> Right:
        return Right(data, self.tile.width, self.steps * self.tile.width, count)


class Packed(Weights):
    """`node` is `[..., panel, its data]`."""

    is_staged = False

    def panel(self, kernel: Kernel, batch: Shape, number: Dim) -> Pointer:
        return kernel.pointer(self.node, (*broadcast_index(self.node.shape[:-2], batch), number, 0))

    def right(self, data: Pointer, count: Dim) -> Right:
        stride = self.steps * self.tile.width if self.is_staged else self.node.shape[-1]
        return Right(data, self.tile.width, stride, count)

    @property
    def panel_bytes(self) -> int:
        return int(self.node.shape[-1] * np.dtype(self.node.dtype).itemsize)


class _Split(Packed):
    """`node` is `[panel, its data]`, with the panels of each group in turn, and then spare ones."""

    def panel(self, kernel: Kernel, batch: Shape, number: Dim) -> Pointer:
        return kernel.pointer(self.node, (sum(batch) * self.panels + number, 0))


class Encoded(Packed):
    def __init__(self, node: Node, tile: Tile, columns: int, form: Encoding, chunks: int) -> None:
        size = node.shape[-1] // chunks // tile.width - sum(form.header)
        self.form, self.chunks, self.groups = form, chunks, size // form.group_size
        super().__init__(node, tile, chunks * self.groups * form.steps, columns)
        self.is_staged = not isinstance(form, encodings.BlockPairs)
        self.total = self.total if self.is_staged else "float32"

    def stage(self, kernel: Kernel, batch: Shape, first: Dim, count: Dim, to: Pointer) -> None:
        data = self.panel(kernel, batch, first)
        encodings.decode(data, count * self.chunks, self.groups, to, tile=self.tile, form=self.form)


class Computed(Weights):
    """Matrices that exist only at run time. Narrow integers are grouped along their depth."""

    def stage(self, kernel: Kernel, batch: Shape, first: Dim, count: Dim, to: Pointer) -> None:
        width = self.tile.width
        with loops.loop(count) as p:
            start = loops.let((first + p) * width)
            filled = loops.let(sc.minimum(self.columns - start, width))
            corner = (*broadcast_index(self.node.shape[:-2], batch), 0, start)
            panel = (to + p * self.steps * width).fixed()
            transposition.copy_block(kernel, self.node, corner, self.steps, filled, panel, width)


def of_floats(matrices: Node, tile: Tile, is_narrow: bool = False) -> Weights:
    """With `is_narrow`, constants that half precision holds exactly are stored in it."""
    *_, depth, columns = matrices.shape
    if (values := matrices.value) is None:
        return Computed(matrices, tile, depth, columns)
    if is_narrow and values.dtype == np.float32 and values.size >= _SMALL:
        if (halves := _as_half(values)) is not None:
            form = encodings.Halves(halves.dtype.name)
            codes = _by_vector(halves.view(np.uint16), tile, form.steps)
            return _encoded([], codes, tile, columns, form)
    return packed(values, tile)


def packed(matrices: np.ndarray, tile: Tile) -> Packed:
    *batch, depth, columns = matrices.shape
    shape = (*batch, sc.ceildiv(columns, tile.width), depth * tile.width)
    constant = dtypes.to_constant(np.broadcast_to(matrices.dtype.type(0), shape))
    # Filled in place: weights are too large to copy twice.
    panels = dtypes.from_constant(constant).reshape(*shape[:-1], depth, tile.width)
    for panel, start in enumerate(range(0, columns, tile.width)):
        part = matrices[..., start : start + tile.width]
        panels[..., panel, :, : part.shape[-1]] = part
    return Packed(Source(constant), tile, depth, columns)


def packed_bytes(codes: np.ndarray, tile: Tile) -> Packed:
    return packed(_grouped(codes, 4), tile)


def of_pairs(codes: np.ndarray, zeros: np.ndarray, tile: Tile) -> Weights:
    """`codes - zeros` as int16, for int8 codes of an even depth, and a zero for each column."""
    columns = codes.shape[-1]
    if codes.size < _SMALL:
        return packed(_grouped(codes - zeros[..., None, :].astype(np.int16), 2), tile)
    form = encodings.Bytes(bool(zeros.any()))
    twice = np.repeat(zeros[..., None, :].astype(np.int16), 2, -2)
    header = [_grouped(twice, 2)] * form.has_zeros
    return _encoded(header, _by_vector(_grouped(codes, 2), tile, form.steps), tile, columns, form)


def without_saturation(codes: np.ndarray, tile: Tile, period: int) -> Packed | None:
    """int8 codes for a product that sums in int16, unless too many of its sums could overflow.

    No bytes can overflow a sum whose weights of each sign add up to at most 128. Weights that pass
    this move to extra steps. A panel ends in their count and how far off they lie: after all the
    panels, each as its position and its weights. Runs start anew after each `period` of steps.
    """
    *_, depth, columns = codes.shape
    by_step = _panels(codes.reshape(*codes.shape[:-2], depth // 4, 2, 2, columns), tile)
    sample = by_step[..., :: max(1, by_step.shape[-2] // _SAMPLED_PANELS), :]

    def cost(run: int) -> float:
        is_used = _excess(sample, run).any((-4, -3, -1))
        return _STEP_COSTS[run] + _EXTRA_STEP_COST * float(is_used.mean())

    run = min((run for run in _STEP_COSTS if period % run == 0), key=cost)
    if cost(run) > _PAIRS_COST:
        return None
    moved = _excess(by_step, run)
    moved_again = _excess(moved, 1)
    main, *layers = (
        np.moveaxis(_grouped(x.reshape(*x.shape[:-5], depth, -1), 4), -1, -2)
        for x in (by_step - moved, moved - moved_again, moved_again)
    )
    main, extra = (
        x.reshape(*x.shape[:-2], -1, tile.width, x.shape[-1]).swapaxes(-1, -2)
        for x in (main, np.concatenate(layers, -1))
    )
    is_used = extra.any(-1)
    counts, steps = is_used.sum(-1).ravel(), np.nonzero(is_used)[-1] % (depth // 4)
    records = np.concatenate([steps[:, None], extra[is_used]], -1).ravel()
    size = depth // 4 * tile.width + tile.lanes
    panels = np.zeros((len(counts) + sc.ceildiv(len(records), size), size), np.int32)
    own, spare = panels[: len(counts)], panels[len(counts) :]
    own[:, : -tile.lanes], spare.flat[: len(records)] = main.reshape(len(counts), -1), records
    distances = np.arange(len(counts))[::-1] * size + (counts.cumsum() - counts) * (tile.width + 1)
    own[:, -tile.lanes], own[:, 1 - tile.lanes] = counts, distances + tile.lanes
    tile = replace(tile, arithmetic=replace(tile.arithmetic, run=run))
    return _Split(Source(dtypes.to_constant(panels)), tile, depth // 4, columns)


def _excess(codes: np.ndarray, run: int) -> np.ndarray:
    """Of codes `[..., step, half of a lane, byte, panel, column]`, those that overflow a run."""
    runs = codes.reshape(*codes.shape[:-5], -1, run, *codes.shape[-4:])
    excess, above, below = np.zeros_like(runs), np.int16(0), np.int16(0)
    for step, byte in itertools.product(range(run), range(2)):
        code = runs[..., step, :, byte, :, :]
        above, below = above + np.maximum(code, 0), below + np.minimum(code, 0)
        is_over = ((code > 0) & (above > 128)) | ((code < 0) & (below < -128))
        excess[..., step, :, byte, :, :] = code * is_over
    return excess.reshape(codes.shape)


def of_blocks(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, bits: int, tile: Tile
) -> Weights:
    """The operands of `block_matmul`. A tile of integers takes `RoundedRows`."""
    middle, (columns, _, size) = 1 << (bits - 1), codes.shape
    signs = pack_bits(np.full(8 // bits, middle, np.uint8), bits)
    if size % 4:
        steps = unpacked_bits(codes, bits) - np.float32(
            middle if zeros is None else zeros[..., None]
        )
        return packed((steps * scales[..., None].astype(np.float32)).reshape(columns, -1).T, tile)
    header = [_narrowest(scales.T)]
    if zeros is not None and (offsets := zeros.T.astype(np.float32) - middle).any():
        is_whole = np.array_equal(offsets, offsets.astype(np.int8))
        header.append(offsets.astype(np.int8) if is_whole else offsets)
    is_float = tile.arithmetic.group == 1
    kind = encodings.Blocks if is_float else encodings.BlockPairs
    form = kind(bits, header[0].dtype.name, header[1].dtype.name if header[1:] else None)
    words = codes.view(np.int32) ^ (signs.repeat(4) if is_float else _TOP_SIGNS).view(np.int32)
    words = words.transpose(1, 2, 0)
    return _encoded(header, _panels(words, tile), tile, columns, form)


def _as_half(values: np.ndarray) -> np.ndarray | None:
    for dtype in reversed(dtypes.HALVES):
        with np.errstate(all="ignore"):
            for part in (values.flat[:256], values):  # a sample refutes most at no cost
                halves = part.astype(dtype)
                if not np.array_equal(halves.astype(np.float32).view("u4"), part.view("u4")):
                    break
            else:
                return halves
    return None


def _narrowest(values: np.ndarray) -> np.ndarray:
    halves = _as_half(values) if values.dtype == np.float32 else None
    return values if halves is None else halves


def _padded(x: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    amounts = [(0, 0)] * x.ndim
    amounts[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, amounts) if amounts[axis][1] else x


def _grouped(matrices: np.ndarray, count: int) -> np.ndarray:
    """Each `count` successive elements of a column as one wider integer."""
    *batch, depth, columns = matrices.shape
    groups = matrices.reshape(*batch, depth // count, count, columns).swapaxes(-1, -2)
    return np.ascontiguousarray(groups).view(f"i{count * matrices.itemsize}")[..., 0]


def _panels(x: np.ndarray, tile: Tile) -> np.ndarray:
    """`[..., columns]` as `[..., panel, width]`."""
    return _padded(x, -1, tile.width).reshape(*x.shape[:-1], -1, tile.width)


def _by_vector(matrices: np.ndarray, tile: Tile, steps: int) -> np.ndarray:
    """`[..., depth, columns]` as `[..., chunk, group, panel, data]`, a vector at a time."""
    x = _panels(_padded(matrices, -2, steps), tile)
    x = x.reshape(*x.shape[:-3], 1, -1, steps, x.shape[-2], tile.vectors, tile.lanes)
    x = np.moveaxis(x, -4, -2)
    return x.reshape(*x.shape[:-3], -1)


def _encoded(
    header: Sequence[np.ndarray], groups: np.ndarray, tile: Tile, columns: int, form: Encoding
) -> Encoded:
    """From fields `[..., chunk, columns]` and groups `[..., chunk, group, panel, data]`."""
    fields = [_panels(field, tile)[..., None, :, :] for field in header]
    parts = [np.ascontiguousarray(np.moveaxis(x, -2, -4)).view(np.uint8) for x in (*fields, groups)]
    chunks = np.concatenate([x.reshape(*x.shape[:-2], -1) for x in parts], -1)
    data = chunks.reshape(*chunks.shape[:-2], math.prod(chunks.shape[-2:]))
    return Encoded(Source(dtypes.to_constant(data)), tile, columns, form, chunks.shape[-2])
