"""Pools: a reduction over each window, or over all spatial axes."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.nn.window import Slide, Window
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar


@lower("MaxPool", 1, 22)
def max_pool(
    x: Tensor, *, storage_order: Literal[0, 1] = 0, outputs: int, **attributes: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """NaN is the largest value, and of equal values the first gives the index."""
    window = Window(x.shape[2:], **attributes)
    y = _pool(x, window, op.max_over, op.lowest(x.dtype))
    return y if outputs == 1 else (y, _indices_of(y, x, window, storage_order))


@lower("relax_onnx.SumPool", 1, 1)
def sum_pool(x: Tensor, **attributes: Any) -> Tensor:
    """The sum of each window. `DecomposeLpPool` needs it, and ONNX has none."""
    return _pool(x, Window(x.shape[2:], **attributes), op.sum_over, 0)


@lower("AveragePool", 1, 22)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    """What `ceil_mode` adds beyond the `pads` does not count as padding.

    Without that attribute it does, as ONNX's own tests expect.
    """
    window = Window(x.shape[2:], **attributes)
    if count_include_pad and "pads" not in attributes:
        taps = op.constant(dims.product(window.kernel), x.dtype)
        return _pool(x, window, op.sum_over, 0) / taps
    counts = (
        op.along(_tap_counts(slide, bool(count_include_pad)), axis, x.ndim)
        for axis, slide in enumerate(window.slides, 2)
    )
    divisor = op.maximum(functools.reduce(operator.mul, counts), 1)
    return _pool(x, window, op.sum_over, 0) / divisor.astype(x.dtype)


@lower("GlobalAveragePool", 1, 22)
def global_average_pool(x: Tensor) -> Tensor:
    return op.reduce_mean(x, _spatial_axes(x), keepdims=True)


@lower("GlobalMaxPool", 1, 22)
def global_max_pool(x: Tensor) -> Tensor:
    return op.reduce_max(x, _spatial_axes(x), keepdims=True)


@lower("relax_onnx.GlobalSumPool", 1, 1)
def global_sum_pool(x: Tensor) -> Tensor:
    return op.reduce_sum(x, _spatial_axes(x), keepdims=True)


def _spatial_axes(x: Tensor) -> range:
    op.require(x.ndim >= 2, f"X is {x}, but needs a batch and a channel axis")
    return range(2, x.ndim)


def _pool(x: Tensor, window: Window, over: Callable[..., Scalar], neutral: Scalar) -> Tensor:
    for slide in window.slides:  # a clamped index needs an element to land on
        op.require(sc.any_of(slide.size > 0, sc.equal(slide.count, 0)), "a spatial axis is empty")

    def element(n: Dim, c: Dim, *stops: Dim) -> Scalar:
        def item(*taps: Dim) -> Scalar:
            at = window.positions(stops, taps)
            return sc.select(window.inside(at), x[n, c, *window.clamped(at)], neutral)

        return over(window.kernel, item)

    return op.compute((*x.shape[:2], *window.counts), element)


def _tap_counts(slide: Slide, include_pad: bool) -> Tensor:
    """For each stop, how many taps an average divides by; one number if all of them always do."""
    padded = not (dims.same(slide.before, 0) and dims.same(slide.after, 0))
    if not slide.overhangs and (include_pad or not padded):
        return op.constant([slide.kernel], np.int64)
    low, high = (-slide.before, slide.size + slide.after) if include_pad else (0, slide.size)
    start = op.arange(slide.count) * slide.stride - slide.before

    def taps_before(limit: Dim) -> Tensor:
        reached = (limit + slide.dilation - 1 - start) // slide.dilation
        return op.minimum(op.maximum(reached, 0), slide.kernel)

    return taps_before(high) - taps_before(low)


def _indices_of(y: Tensor, x: Tensor, window: Window, storage_order: int) -> Tensor:
    """Where in the flattened `x` each maximum first occurs; -1 for a window of padding alone."""
    sizes, none = x.shape[2:], np.iinfo(np.int64).max

    def first_match(n: Dim, c: Dim, *stops: Dim) -> Scalar:
        def candidate(*taps: Dim) -> Scalar:
            at = window.positions(stops, taps)
            value = x[n, c, *window.clamped(at)]
            matches = sc.any_of(sc.equal(value, y[n, c, *stops]), sc.is_nan(value))
            found = sc.all_of(window.inside(at), matches)
            return sc.select(found, sc.flatten_index(at, sizes), none)

        return op.min_over(window.kernel, candidate)

    def index(n: Dim, c: Dim, *stops: Dim) -> Scalar:
        position = offset = first[n, c, *stops]
        if storage_order:
            at = sc.unflatten_index(position, tuple(sc.maximum(size, 1) for size in sizes))
            offset = sc.flatten_index(at[::-1], sizes[::-1])
        plane = (n * x.shape[1] + c) * dims.product(sizes)
        return sc.select(sc.equal(position, none), -1, plane + offset)

    first = op.compute(y.shape, first_match)
    return op.compute(y.shape, index)
