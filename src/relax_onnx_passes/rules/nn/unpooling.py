"""Operators that put the contents of windows back where they came from."""

from collections.abc import Sequence
from typing import Any

from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators.window import Window, explicit_pads, per_axis
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar


@lower("MaxUnpool", 9, 22)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Tensor:
    """The indices count through the whole output. Of two equal ones, the later wins."""
    rank = x.ndim - 2
    kernel = per_axis("kernel_shape", kernel_shape, rank)
    strides = per_axis("strides", strides, rank, default=1)
    if output_shape is None:
        axes = zip(x.shape[2:], kernel, strides, explicit_pads(pads, "NOTSET", rank))
        shape = [*x.shape[:2], *((n - 1) * stride + k - sum(pad) for n, k, stride, pad in axes)]
        op.require(sc.all_of(*(dim >= 0 for dim in shape)), "the pads remove the whole output")
    else:
        shape = op.read_sizes(op.conform(output_shape, [x.ndim], "output_shape"))
    indices, total = op.conform(indices, x.shape, "I"), dims.product(shape)
    op.require((indices >= 0) & (indices < total), "an index is out of range")

    def scatter(y: loops.Buffer) -> None:
        with loops.loop(total) as position:
            y[position] = 0
        with loops.grid(x.shape) as index:
            y[indices[index]] = x[index]

    return op.procedure([([total], x.dtype)], scatter)[0].reshape(shape)


@lower("Col2Im", 18, 18)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    """Each pixel sums the taps that fall on it."""
    op.require(x.ndim == 3, f"the input is {x}, but must have rank 3")
    image = tuple(op.read_sizes(image_shape))
    window = Window(image, kernel_shape=op.read_sizes(block_shape), **attributes)
    block = dims.product(window.kernel)
    channels = dims.settle(dims.quotient([x.shape[1]], [block]))
    dims.require_equal(x.shape[1], channels * block, "the input's rows are not whole blocks")
    dims.require_equal(x.shape[2], dims.product(window.counts), "the number of blocks is wrong")

    def element(n: Dim, c: Dim, *pixel: Dim) -> Scalar:
        def term(*taps: Dim) -> Scalar:
            stops, hits = [], []
            for slide, at, tap in zip(window.slides, pixel, taps):
                distance = at - slide.position(0, tap)
                stop = distance // slide.stride
                hits += [sc.equal(distance % slide.stride, 0), sc.within(stop, slide.count)]
                stops.append(sc.clamp(stop, 0, slide.count - 1))
            row = c * block + sc.flatten_index(taps, window.kernel)
            value = x[n, row, sc.flatten_index(tuple(stops), window.counts)]
            return sc.select(sc.all_of(*hits), value, 0)

        if x.dtype == bool:
            return op.reduce_over(window.kernel, term, sc.any_of, lambda _: False)
        return op.sum_over(window.kernel, term)

    return op.compute((x.shape[0], channels, *image), element)
