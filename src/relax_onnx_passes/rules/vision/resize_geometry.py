"""For Resize: how long each axis becomes, and where in the input each output lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim

Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]

_EXACT_DENOMINATOR = 64  # with no larger one, a product in float32 is exact for any real image


@dataclass(frozen=True)
class Stretch:
    """One axis, going from `size` to `count` elements."""

    axis: int
    size: Dim
    count: Dim
    scale: Tensor | tuple[Dim, Dim]  # as given, or an exact fraction

    @property
    def factor(self) -> int | None:
        """The scale, if it is known to be a whole number."""
        if isinstance(self.scale, Tensor):
            value = None if self.scale.value is None else float(self.scale.value.item())
            return int(value) if value and value.is_integer() else None
        resized, original = self.scale
        whole = dims.quotient([resized], [original])
        exact = dims.is_static(whole) and whole > 0 and dims.same(resized, whole * original)
        return int(whole) if exact else None

    def unscaled(self, x: Tensor, single: bool = False) -> Tensor:
        """`x / scale`. With `single`, a float32 scale divides in float32: 3 / 0.6 is then 5."""
        if not isinstance(self.scale, Tensor):
            resized, original = self.scale
            return x * real(original) / real(sc.maximum(resized, 1))
        dtype = np.float32 if single else np.float64
        return (x.astype(dtype) / self.scale.astype(dtype)).astype(np.float64)

    @property
    def step(self) -> Tensor:
        """The distance between two outputs, in input elements."""
        return self.unscaled(real(1))

    def coordinates(self, transform: Transform, roi: Sequence[Tensor], single: bool) -> Tensor:
        """The specification's `x_original` for each output."""
        x = op.arange(self.count, np.float64)
        last, intervals = real(self.size - 1), real(sc.maximum(self.count - 1, 1))
        several = real(self.count) > 1
        centres = self.unscaled(x + 0.5, single)
        match transform:
            case "half_pixel":
                return centres - 0.5
            case "half_pixel_symmetric":
                return (real(self.size) - self.unscaled(real(self.count))) / 2 + centres - 0.5
            case "pytorch_half_pixel":
                return op.where(several, centres - 0.5, 0)
            case "align_corners":
                return x * last / intervals
            case "asymmetric":
                return self.unscaled(x, single)
            case "tf_half_pixel_for_nn":  # an axis that keeps its size does not shift
                return op.where(op.equal(self.step, 1), x, centres)
            case "tf_crop_and_resize":
                start, end = roi
                spread = start * last + x * (end - start) * last / intervals
                return op.where(several, spread, (start + end) * last / 2)


def real(dim: Dim) -> Tensor:
    return op.constant([dim], np.int64).astype(np.float64)


def by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    scales = op.conform(scales, [len(axes)], "scales")
    op.require((scales > 0) & (scales < np.inf), "a scale is not a positive number")
    return [
        Stretch(axis, x.shape[axis], _scaled_size(x.shape[axis], scale), scale)
        for axis, scale in zip(axes, op.split(scales, [1] * len(axes), 0))
    ]


def _scaled_size(size: Dim, scale: Tensor) -> Dim:
    """The product is taken in float32, as in ONNX Runtime: 10 * 0.7 is then 7."""
    if scale.value is not None:
        numerator, denominator = float(scale.value.item()).as_integer_ratio()
        if denominator <= _EXACT_DENOMINATOR and numerator < 1 << 20:
            return dims.settle(size * numerator // denominator)
    product = op.constant([size], np.int64).astype(np.float32) * scale
    return op.read_sizes(op.floor(product), "a scaled size")[0]


def by_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: AspectPolicy) -> list[Stretch]:
    wanted = op.read_sizes(op.conform(sizes, [len(axes)], "sizes"))
    ratios = [(count, x.shape[axis]) for axis, count in zip(axes, wanted)]
    if policy == "stretch":
        return [Stretch(axis, x.shape[axis], r[0], r) for axis, r in zip(axes, ratios)]
    top, bottom = ratios[0]
    for count, size in ratios[1:]:
        ours, theirs = top * size, count * bottom
        replace = theirs < ours if policy == "not_larger" else theirs > ours
        top = dims.settle(sc.select(replace, count, top))
        bottom = dims.settle(sc.select(replace, size, bottom))

    def rounded(size: Dim) -> Dim:
        return dims.settle((2 * size * top + bottom) // sc.maximum(2 * bottom, 1))

    return [Stretch(axis, x.shape[axis], rounded(x.shape[axis]), (top, bottom)) for axis in axes]
