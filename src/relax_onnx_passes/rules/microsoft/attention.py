"""The attention operators that ONNX Runtime's transformer optimizer and quantizer write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rewrite.nodes import node
from relax_onnx_passes.rules.microsoft.fused import plus_bias
from relax_onnx_passes.rules.nn import heads
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar


@lower("com.microsoft.Attention", 1, 1)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    past_length: Tensor | None,
    *,
    outputs: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Limit: do_rotary is refused, as it is by ONNX Runtime on the CPU."""
    op.require(x.ndim == 3 and weights.ndim == 2, f"cannot project {x} by {weights}")
    if past_present_share_buffer and past is not None:
        op.require(past_length is not None, "a shared buffer needs past_sequence_length")
    used = past_length if past_present_share_buffer else None
    qkv = plus_bias(x @ weights, bias)
    return _Heads(**attributes).within(
        qkv, qkv_hidden_sizes, mask, attention_bias, past, used, outputs
    )


@lower("com.microsoft.QAttention", 1, 1)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    weight_zero: Tensor | None,
    past: Tensor | None,
    *,
    outputs: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Limit: do_rotary and past_present_share_buffer are refused."""
    op.require(x.ndim == 3 and weights.ndim == 2, f"cannot project {x} by {weights}")
    operands = (x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    qkv = node("com.microsoft.MatMulIntegerToFloat", 1, *operands)
    return _Heads(**attributes).within(qkv, (), mask, None, past, None, outputs)


@lower("com.microsoft.MultiHeadAttention", 1, 1)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    past_length: Tensor | None,
    cache_indirection: Tensor | None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Limit: cache_indirection is refused for more than one query."""
    own = _Heads(**attributes)
    op.require((past_k is None) == (past_v is None), "past_key and past_value go together")
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    if k.ndim == 4:  # a cache, which has its bias already
        q = own.split(plus_bias(q, None if bias is None else _first(bias, q.shape[-1])))
    else:
        sizes = [x.shape[-1] for x in (q, k, v)]
        biases = [None] * 3 if bias is None else op.split(bias, sizes, 0)
        q, k, v = (own.split(plus_bias(x, b)) for x, b in zip((q, k, v), biases))
    keys, present_k = _cached(past_k, k, past_length)
    values, present_v = _cached(past_v, v, past_length)
    past = dims.simplify(keys.shape[2] - k.shape[2])
    if cache_indirection is not None and past_k is not None:
        op.require(q.shape[2] <= 1, "cache_indirection is not supported for several queries")
        keys, values = (_from_beams(x, cache_indirection, past) for x in (keys, values))
    results = (own.attend(q, keys, values, mask, attention_bias, past), present_k, present_v)
    return (*results, own.scores(q, keys, mask, attention_bias, past)) if outputs > 3 else results


@dataclass(frozen=True)
class _Heads:
    """The attributes that all three operators have."""

    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = -10000.0

    def split(self, x: Tensor) -> Tensor:
        return heads.split_heads(x, self.num_heads)

    def within(
        self,
        qkv: Tensor,
        sizes: Sequence[Dim],
        mask: Tensor | None,
        bias: Tensor | None,
        past: Tensor | None,
        used: Tensor | None,
        outputs: int,
    ) -> tuple[Tensor, ...]:
        """Self-attention on the three projections side by side, with keys and values stacked."""
        op.require(len(sizes) in (0, 3), "qkv_hidden_sizes must hold three sizes")
        q, k, v = map(self.split, op.split(qkv, sizes or [qkv.shape[2] // 3] * 3, 2))
        halves = (
            [None] * 2 if past is None else [op.squeeze(x, 0) for x in op.split(past, [1, 1], 0)]
        )
        (k, present_k), (v, present_v) = (_cached(old, x, used) for old, x in zip(halves, (k, v)))
        y = self.attend(q, k, v, mask, bias, k.shape[2] - q.shape[2])
        return (y, op.stack([present_k, present_v], 0)) if outputs > 1 else (y,)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Dim
    ) -> Tensor:
        k = op.conform(k, (*q.shape[:2], k.shape[-2], q.shape[3]), "the key")
        y = heads.attend_scaled(
            q, k, v, self._bias(q, k, mask, bias, past), scale=self.scale or None
        )
        return heads.merge_heads(y)

    def scores(
        self, q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, past: Dim
    ) -> Tensor:
        scale = self.scale or 1 / op.sqrt(op.constant(q.shape[3], np.int64).astype(q.dtype))
        scores = q @ k.transpose(0, 1, 3, 2) * scale
        offset = self._bias(q, k, mask, bias, past)
        return scores if offset is None else scores + op.broadcastable(offset, scores.shape)

    def _bias(
        self, q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, past: Dim
    ) -> Tensor | None:
        """No key is out of sight: a masked or a later one only has its score lowered."""
        length, total = q.shape[2], k.shape[2]
        if mask is None and not self.unidirectional:
            return bias
        offset = op.constant(0, q.dtype)
        if mask is not None:
            visible = _visible(mask, q.shape[0], length, total)
            offset = op.where(visible, offset, self.mask_filter_value)
        if self.unidirectional:  # as in ORT, the last query sees every key
            count = op.expand_dims(op.arange(length), 1) + 1
            earlier = (op.arange(total) < count + past) | (count >= length)
            offset = op.where(earlier, offset, np.finfo(q.dtype).min)
        return offset if bias is None else offset + bias


def _cached(past: Tensor | None, new: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor]:
    """All the keys or values, and the present. `past` may be a buffer, filled up to `used`."""
    if past is None or used is None:
        return (whole := heads.appended(past, new)), whole
    past, (start,) = (
        heads.as_cache(past, new),
        op.read_sizes(used.reshape([1]), "the past's length"),
    )
    end = start + new.shape[2]
    op.require(end <= past.shape[2], "the past and the new tokens do not fit into the buffer")

    def element(b: Dim, h: Dim, i: Dim, d: Dim) -> Scalar:
        is_new = sc.all_of(i >= start, i < end)
        return sc.guarded(is_new, new[b, h, i - start, d], past[b, h, i, d])

    present = op.compute(past.shape, element)
    return op.narrow(present, 2, 0, end), present


def _from_beams(x: Tensor, beams: Tensor, past: Dim) -> Tensor:
    """Each past token from the beam that `beams` names: [batch / width, width, positions]."""
    op.require(beams.ndim == 3, f"cache_indirection must have rank 3, unlike {beams}")
    op.require(past <= beams.shape[2], "cache_indirection is shorter than the past")
    width = sc.maximum(beams.shape[1], 1)
    beams = op.narrow(beams, 2, 0, past).astype(np.int64).reshape([x.shape[0], past])
    op.require((beams >= 0) & (beams < width), "cache_indirection names a beam that is not there")

    def element(b: Dim, h: Dim, i: Dim, d: Dim) -> Scalar:
        return x[sc.guarded(i < past, b // width * width + beams[b, i], b), h, i, d]

    return op.compute(x.shape, element)


def _visible(mask: Tensor, batch: Dim, length: Dim, total: Dim) -> Tensor:
    """Which keys each query sees, shaped to broadcast against the scores."""
    if mask.ndim == 4:  # of every position that there can be, against every other
        op.require(total <= sc.minimum(*mask.shape[2:]), "the mask is shorter than the sequence")
        op.require(length <= total, "a mask of rank 4 needs as many keys as queries")
        return op.narrow(op.narrow(mask, 2, total - length, length), 3, 0, total) > 0
    if mask.ndim == 3:
        return op.expand_dims(op.conform(mask, (batch, length, total), "the mask") > 0, 1)
    if mask.ndim == 2:
        return op.expand_dims(op.broadcast_to(mask, (batch, total)) > 0, 1, 2)
    op.require(mask.ndim == 1, f"the mask cannot be {mask}")
    # Each sequence's end; then each one's start, or offsets that only packed kernels read.
    fits = (sc.equal(mask.size, size) for size in (batch, 2 * batch, 3 * batch + 2))
    op.require(sc.any_of(*fits), f"the mask {mask} does not fit")
    has_starts, bounds = dims.simplify(sc.equal(mask.size, 2 * batch)), mask.astype(np.int64)

    def inside(row: Dim, _head: Dim, _query: Dim, key: Dim) -> sc.Scalar:
        start = sc.guarded(has_starts, bounds[batch + row], 0)
        return sc.all_of(key >= start, key < bounds[row])

    return op.compute((batch, 1, 1, total), inside)


def _first(bias: Tensor, count: Dim) -> Tensor:
    op.require(count <= bias.shape[0], "the bias is too short")
    return op.narrow(bias, 0, 0, count)


def _unpacked(packed: Tensor, count: int) -> list[Tensor]:
    """[batch, sequence, heads, count, size] as `count` of [batch, sequence, hidden]."""
    op.require(packed.ndim == 5, f"a packed input must have rank 5, unlike {packed}")
    batch, length, heads, _, size = packed.shape
    return [x.reshape([batch, length, heads * size]) for x in op.split(packed, [1] * count, 3)]
