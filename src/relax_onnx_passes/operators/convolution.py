"""Convolution: Relax's own where that can state it. `window` is ONNX's attributes."""

from typing import Any

from tvm import relax

from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.builder import current
from relax_onnx_passes.operators.window import Window
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_RELAX_CONVS = {3: relax.op.nn.conv1d, 4: relax.op.nn.conv2d, 5: relax.op.nn.conv3d}


def convolved_shape(x: Tensor, w: Tensor, *, group: int, **window: Any) -> Shape:
    return (x.shape[0], w.shape[0], *Window(x.shape[2:], kernel_shape=w.shape[2:], **window).counts)


def plain_convolution(x: Tensor, w: Tensor, *, group: int, **attributes: Any) -> Tensor:
    window = Window(x.shape[2:], kernel_shape=w.shape[2:], **attributes)
    shape = (x.shape[0], w.shape[0], *window.counts)
    if any(dims.same(dim, 0) for dim in (*x.shape, *shape)):
        return op.full(shape, 0, x.dtype)
    if x.ndim in _RELAX_CONVS and dims.is_static(*w.shape):
        return _relax_conv(x, w, group, window)
    return _direct_conv(_padded(x, window), w, group, window, shape)


def _padded(x: Tensor, window: Window) -> Tensor:
    """`x` padded to just what the windows cover, which keeps the formulas for its dims short."""
    after = [s.position(s.count - 1, s.kernel - 1) + 1 - s.size for s in window.slides]
    return op.pad(x, (0, 0, *window.before), (0, 0, *after))


def _relax_conv(x: Tensor, w: Tensor, group: int, window: Window) -> Tensor:
    pads = [*window.before, *window.after]
    if not dims.is_static(*pads) or min(pads) < 0:
        x, pads = _padded(x, window), [0] * len(pads)
    call = _RELAX_CONVS[x.ndim](x.expr, w.expr, window.strides, pads, window.dilations, group)
    # The dims stay as Relax spells them: a reshape between layers would block a change of layout.
    return Tensor.of(current().emit(call))


def _direct_conv(padded: Tensor, w: Tensor, group: int, window: Window, shape: Shape) -> Tensor:
    depth = w.shape[1]

    def element(n: Dim, m: Dim, *stops: Dim) -> Scalar:
        first = m // sc.maximum(w.shape[0] // group, 1) * depth if group > 1 else 0

        def term(c: Dim, *taps: Dim) -> Scalar:
            at = (p + pad for p, pad in zip(window.positions(stops, taps), window.before))
            return padded[n, first + c, *at] * w[m, c, *taps]

        return op.sum_over(w.shape[1:], term)

    return op.compute(shape, element)
