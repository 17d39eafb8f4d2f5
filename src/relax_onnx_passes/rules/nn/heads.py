"""What the attention operators share. Heads are laid out as [batch, heads, sequence, size]."""

import math
from typing import Any

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators.attention import attend
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar


def split_heads(x: Tensor, count: Dim | None) -> Tensor:
    """[batch, sequence, hidden] as `count` heads."""
    op.require(count is not None and count > 0, "the number of heads must be given, and positive")
    op.require(x.ndim == 3, f"expected [batch, sequence, hidden], got {x}")
    size = dims.quotient([x.shape[2]], [count])
    dims.require_equal(size * count, x.shape[2], "the hidden size is not a multiple of the heads")
    return x.reshape([*x.shape[:2], count, size]).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape([batch, length, heads * size])


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else op.concat([as_cache(past, new), new], 2)


def as_cache(past: Tensor, new: Tensor) -> Tensor:
    """`past`, which is required to differ from `new` in length only."""
    op.require(past.ndim == 4 and past.dtype == new.dtype, f"{past} cannot be a past of {new}")
    return op.conform(past, sc.replaced(new.shape, 2, past.shape[2]), "the past")


def attend_scaled(q: Tensor, *operands: Any, scale: float | None, **options: Any) -> Tensor:
    """`attend`, where no `scale` means one over the root of the heads' size."""
    if scale is None and not dims.is_static(q.shape[3]):
        wide = op.widened(q)
        root = op.sqrt(op.constant(q.shape[3], np.int64).astype(wide.dtype))
        q, scale = (wide / root).astype(q.dtype), 1.0
    elif scale is None:
        scale = 1 / math.sqrt(max(q.shape[3], 1))
    return attend(q, *operands, scale=scale, **options)


def zero_unless(sees_a_key: Tensor, y: Tensor) -> Tensor:
    """Zeros for the queries that see no key. Unlike `zero_for_nan`, it keeps the data's own NaN."""
    return op.where(op.broadcastable(sees_a_key, y.shape), y, 0)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` with the first pairs of each head turned by the angles of [batch, sequence, pairs].

    A pair is two neighbours if `interleaved`, and else one from each half of what is turned.
    """
    batch, heads, length, size = x.shape
    pairs = cos.shape[2]
    op.require(2 * pairs <= size, "the rotary tables are wider than half a head")
    sin = op.conform(sin, cos.shape, "the table of sines")
    wide, cos, sin = map(op.widened, (x, cos, sin))

    def element(b: Dim, h: Dim, s: Dim, *at: Dim) -> Scalar:
        pair, side = at if interleaved else at[::-1]
        own, other = (2 * pair + k if interleaved else k * pairs + pair for k in (side, 1 - side))
        sign = sc.cast(2 * side - 1, wide.dtype)
        return wide[b, h, s, own] * cos[b, s, pair] + wide[b, h, s, other] * sin[b, s, pair] * sign

    turned = op.compute(
        [batch, heads, length, *((pairs, 2) if interleaved else (2, pairs))], element
    )
    turned = turned.reshape([batch, heads, length, 2 * pairs]).astype(x.dtype)
    if dims.same(2 * pairs, size):
        return turned
    rest = op.narrow(x, 3, 2 * pairs, size - 2 * pairs)
    return op.concat([turned, rest], 3).reshape(x.shape)


def table_rows(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the rotary tables at `positions`, which the caller has checked."""
    sin = op.conform(sin, cos.shape, "the table of sines")
    return op.take(cos, positions, 0), op.take(sin, positions, 0)


def table_length(cos: Tensor) -> Dim:
    op.require(cos.ndim == 2, f"a rotary table must be a matrix, not {cos}")
    return cos.shape[0]
