"""Winograd's transforms for 3 by 3 filters, which give squares of `side` by `side` outputs.

They evaluate polynomials at a few points and at infinity. In memory, a transformed square is one
plane of channels for each of its `(side + 2) ** 2` positions.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tvm import tirx

from relax_onnx_passes.targets.cpu.primitives import vectors
from relax_onnx_passes.targets.cpu.primitives.routines import routine
from relax_onnx_passes.targets.cpu.primitives.vectors import Pointer
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

# Points whose powers stay near 1 round less than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_MAX_CONTRAST = 1024  # of a square's total magnitude to that of its least pixel
_ORDINARY = 16  # a mean magnitude whose rounding is negligible beside any pixel


def _others(side: int) -> list[np.ndarray]:
    """For each point, the polynomial that is zero at all the others."""
    return [np.poly([q for q in _POINTS[side] if q != p]) for p in _POINTS[side]]


def _filter_matrix(side: int) -> np.ndarray:
    rows = [p ** np.arange(3.0) / np.polyval(f, p) for p, f in zip(_POINTS[side], _others(side))]
    return np.array([*rows, [0, 0, 1]])


def transformed_filters(filters: np.ndarray, side: int) -> np.ndarray:
    """`[filter, channel, 3, 3]` as `[position, channel, filter]`."""
    matrix = _filter_matrix(side)
    taps = filters.transpose(2, 3, 1, 0).reshape(9, -1)
    return (np.kron(matrix, matrix) @ taps).astype(np.float32).reshape(-1, *filters.shape[1::-1])


def _input_matrix(side: int) -> np.ndarray:
    return np.array([*([*f[::-1], 0] for f in _others(side)), np.poly(_POINTS[side])[::-1]])


def _output_matrix(side: int) -> np.ndarray:
    return np.array([[*(p**i for p in _POINTS[side]), i == side - 1] for i in range(side)])


def _times(matrix: np.ndarray, items: Sequence[Scalar]) -> Iterator[Scalar]:
    items = [*map(loops.let, items)]
    number = float if vectors.element_type(items[0]) == "float32" else int
    for row in matrix:
        terms = sorted(((number(c), x) for c, x in zip(row, items) if c), key=lambda t: t[0] != 1)
        total = None
        for factor, x in terms:
            term = x if factor == 1 else x * vectors.like(x, factor)
            total = term if total is None else term + total
        yield total


def _apply(matrix: np.ndarray, items: Sequence[Scalar], to: Callable[[int], Pointer]) -> None:
    for position, total in enumerate(_times(matrix, items)):
        to(position).store(total)


@routine
def transform_codes(codes: Pointer, count: Dim, out: Pointer, plane: Dim, *, lanes: int) -> None:
    """Four times `transformed_filters` for a side of 2. Each tap has `count` vectors of pairs."""
    matrix = 2 * _filter_matrix(2)
    with loops.loop(count) as n:
        taps = [(codes + (9 * n + tap) * 2 * lanes).load(2 * lanes) for tap in range(9)]
        wide = [vectors.convert(tap, "int16") for tap in taps]
        for i, row in enumerate(zip(*(_times(matrix, wide[j::3]) for j in range(3)))):
            for j, pairs in enumerate(_times(matrix, row)):
                (out + (4 * i + j) * plane + n * lanes).store(vectors.bits_as(pairs, "int32"))


@routine
def transform_input(
    image: Pointer,
    top: Dim,
    left: Dim,
    height: Dim,
    width: Dim,
    line_pitch: Dim,
    pixel_pitch: Dim,
    channels: Dim,
    out: Pointer,
    plane: Dim,
    *,
    side: int,
    lanes: int,
) -> None:
    """The square from `top` and `left`, which may reach outside. `out` holds whole vectors."""
    size, matrix, steps = side + 2, _input_matrix(side), sc.ceildiv(channels, lanes)
    lines = [loops.let(sc.clamp(top + i, 0, height - 1) * line_pitch) for i in range(size)]
    with loops.loop(size) as j:
        column = loops.let(sc.clamp(left + j, 0, width - 1) * pixel_pitch)
        inside = (
            sc.all_of(sc.within(top + i, height), sc.within(left + j, width)) for i in range(size)
        )
        masks = [loops.let(sc.select(x, sc.as_expr(-1, "int32"), 0)) for x in inside]
        with loops.loop(steps) as step:
            c = loops.let(sc.minimum(step * lanes, channels - lanes))
            pixels = (
                vectors.bits_as((image + at + column + c).load(lanes), "int32") for at in lines
            )
            kept = (pixel & vectors.like(pixel, mask) for pixel, mask in zip(pixels, masks))
            values = [vectors.bits_as(x, image.dtype) for x in kept]
            _apply(matrix, values, lambda i: out + (i * size + j) * plane + c)
    with loops.grid([size, steps]) as (i, step):
        row = (out + i * size * plane + step * lanes).fixed()
        _apply(
            matrix, [(row + j * plane).load(lanes) for j in range(size)], lambda j: row + j * plane
        )


@routine
def transform_output(
    sums: Pointer, plane: Dim, channels: Dim, out: Pointer, *, side: int, lanes: int
) -> None:
    """`out` is [side, side, channels]; `sums` is overwritten."""
    size, matrix, steps = side + 2, _output_matrix(side), channels // lanes
    with loops.grid([size, steps]) as (j, step):
        column = (sums + j * plane + step * lanes).fixed()
        items = [(column + i * size * plane).load(lanes) for i in range(size)]
        _apply(matrix, items, lambda i: column + i * size * plane)
    with loops.grid([side, steps]) as (i, step):
        row = (sums + i * size * plane + step * lanes).fixed()
        pixels = [out + (i * side + j) * channels + step * lanes for j in range(side)]
        _apply(matrix, [(row + j * plane).load(lanes) for j in range(size)], pixels.__getitem__)


@routine
def judge(
    square: Pointer, rows: Dim, columns: Dim, channels: Dim, ok: Pointer, *, side: int, lanes: int
) -> None:
    """`ok` unless the results are not finite, or so large that their rounding swamps a pixel."""
    total, least = (vectors.Register(vectors.splat(x, lanes)) for x in (0.0, math.inf))
    with loops.grid([rows, columns]) as (i, j):
        own = vectors.Register(vectors.splat(0.0, lanes))
        with loops.loop(channels // lanes) as step:
            own.value += tirx.abs((square + (i * side + j) * channels + step * lanes).load(lanes))
        total.value, least.value = total.value + own.value, sc.minimum(least.value, own.value)
    floor = vectors.splat(sc.cast(channels * (side * side * _ORDINARY // lanes), "float32"), lanes)
    margin = least.value * vectors.like(floor, _MAX_CONTRAST) + floor - total.value
    (parts := vectors.on_stack(lanes, "float32")).store(margin)
    ok[0] = sum((parts[lane] for lane in range(1, lanes)), parts[0]) > sc.as_expr(0.0)


@routine
def convolve_directly(
    image: Pointer,
    top: Dim,
    left: Dim,
    height: Dim,
    width: Dim,
    line_pitch: Dim,
    pixel_pitch: Dim,
    channels: Dim,
    filters: Pointer,
    filter_pitch: Dim,
    count: Dim,
    out: Pointer,
    *,
    side: int,
    lanes: int,
) -> None:
    """The same square for `count` filters `[3, 3, channel, filter]`, by the definition."""
    with loops.grid([side * side, count // lanes]) as (pixel, step):
        total = vectors.Register(vectors.splat(0.0, lanes))
        with loops.loop(9) as tap:
            y, x = (
                loops.let(top + pixel // side + tap // 3),
                loops.let(left + pixel % side + tap % 3),
            )
            with loops.when(sc.all_of(sc.within(y, height), sc.within(x, width))):
                with loops.loop(channels) as c:
                    value = vectors.splat(image[y * line_pitch + x * pixel_pitch + c], lanes)
                    at = filters + (tap * channels + c) * filter_pitch + step * lanes
                    total.value = value * at.load(lanes) + total.value
        (out + pixel * count + step * lanes).store(total.value)
