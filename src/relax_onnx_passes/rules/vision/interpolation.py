"""Reading a tensor between its elements: which neighbours count, and by how much."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Operand, Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

_MAX_UNROLLED_CORNERS = 8
_FAR = float(1 << 41)  # beyond any axis, yet safe to convert to an integer


@dataclass(frozen=True)
class Filter:
    radius: int
    weight: Callable[[Tensor], Tensor]  # of a distance


@dataclass(frozen=True)
class Taps:
    """The neighbours of each coordinate along one axis; the last axis of both counts them."""

    indices: Tensor
    weights: Tensor

    def clamped(self, size: Dim) -> "Taps":
        """A neighbour outside the axis stands for the element at its edge."""
        return Taps(clamp(self.indices, 0, size - 1), self.weights)

    def zeroed(self, size: Dim) -> "Taps":
        """A neighbour outside the axis has no weight."""
        inside = (self.indices >= 0) & (self.indices < size)
        return Taps(self.indices, op.where(inside, self.weights, 0)).clamped(size)

    def normalized(self) -> "Taps":
        return Taps(self.indices, self.weights / op.reduce_sum(self.weights, -1, keepdims=True))


LINEAR = Filter(1, lambda distance: op.where(distance > 1, 0, 1 - distance))


def cubic(a: float) -> Filter:
    """Keys' cubic convolution, factored so that it is exactly 0 at distances 1 and 2."""

    def weight(d: Tensor) -> Tensor:
        near = (d - 1) * (((a + 2) * d - 1) * d - 1)
        far = a * (d - 1) * (d - 2) * (d - 2)
        return op.where(d > 2, 0, op.where(d > 1, far, near))

    return Filter(2, weight)


def neighbours(coordinates: Tensor, kernel: Filter, stretch: Tensor | None = None) -> Taps:
    """The taps of `kernel`, widened by `stretch`, around each coordinate. NaN gives NaN weights."""
    radius: Dim = kernel.radius
    if stretch is not None:
        (radius,) = op.read_sizes(op.ceil(stretch * kernel.radius), "the filter's width")
    coordinates = op.expand_dims(clamp(coordinates, -_FAR, _FAR), -1)
    steps = op.arange(2 * radius) - (radius - 1)
    below = op.floor(coordinates)
    distance = abs(steps.astype(coordinates.dtype) - (coordinates - below))
    weights = kernel.weight(distance if stretch is None else distance / stretch)
    return Taps(to_index(below) + steps, weights)


def to_index(whole: Tensor) -> Tensor:
    """Whole floats as integers. NaN and the infinities land far outside any axis."""
    return op.where(whole > -_FAR, op.where(whole < _FAR, whole, _FAR), -_FAR).astype(np.int64)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return op.where(x < low, low, op.where(x > high, high, x))


def weighted(weight: Scalar, value: Scalar) -> Scalar:
    """An element that has no weight must not spread its NaN."""
    return sc.select(sc.equal(weight, 0), 0, weight * value)


def sample(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """`x`, as [N, C, spatial...], read at points [N, ...] that have taps for each spatial axis."""
    require_elements(x.shape[2:], taps[0].indices.size)

    sizes, points = x.shape[2:], taps[0].indices.shape[1:-1]
    widths = tuple(axis.indices.shape[-1] for axis in taps)
    layout = (x.shape[0], math.prod(widths), *points)

    # All channels share these two tables, in which the points of one corner are adjacent.
    def offset(n: Dim, corner: Dim, *point: Dim) -> Dim:
        choices = zip(taps, sc.unflatten_index(corner, widths))
        return sc.flatten_index(tuple(axis.indices[n, *point, k] for axis, k in choices), sizes)

    def weight(n: Dim, corner: Dim, *point: Dim) -> Scalar:
        choices = zip(taps, sc.unflatten_index(corner, widths))
        return functools.reduce(operator.mul, (axis.weights[n, *point, k] for axis, k in choices))

    offsets, weights = op.compute(layout, offset), op.compute(layout, weight)
    planes = x.reshape([*x.shape[:2], dims.product(sizes)])

    def element(n: Dim, c: Dim, *point: Dim) -> Scalar:
        def term(corner: Dim) -> Scalar:
            return weighted(weights[n, corner, *point], planes[n, c, offsets[n, corner, *point]])

        if layout[1] <= _MAX_UNROLLED_CORNERS:
            return functools.reduce(operator.add, map(term, range(layout[1])))
        return op.sum_over([layout[1]], term)

    return op.compute((*x.shape[:2], *points), element)


def require_elements(sizes: Sequence[Dim], reads: Dim) -> None:
    """A clamped index needs an element to land on."""
    filled = sc.all_of(*(size > 0 for size in sizes))
    op.require(sc.any_of(filled, sc.equal(reads, 0)), "an empty axis cannot be sampled")


def saturate(x: Tensor, dtype: np.dtype) -> Tensor:
    """Whole float64 values as the integer type `dtype`."""
    limits = np.iinfo(dtype)
    high = float(limits.max) if limits.bits < 64 else np.nextafter(float(limits.max), 0)
    return clamp(x, float(limits.min), high).astype(dtype)
