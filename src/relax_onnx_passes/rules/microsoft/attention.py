"""The attention operators that ONNX Runtime's transformer optimizer writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.microsoft.fused import plus_bias
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim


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
    past_present_share_buffer: Literal[0] = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Limit: rotary embedding, a shared past buffer, and masks of rank 4 are refused."""
    heads = _Heads(**attributes)
    op.require(x.ndim == 3 and weights.ndim == 2, f"cannot project {x} by {weights}")
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    op.require(len(sizes) == 3, "qkv_hidden_sizes must hold three sizes")
    parts = zip(op.split(weights, sizes, 1), _split_bias(bias, sizes))
    q, k, v = (heads.split(plus_bias(x @ w, b)) for w, b in parts)
    if past is not None:
        past_k, past_v = (op.squeeze(half, 0) for half in op.split(past, [1, 1], 0))
        k, v = op.concat([past_k, k], 2), op.concat([past_v, v], 2)
    y = heads.attend(q, k, v, mask, attention_bias, k.shape[2] - q.shape[2])
    return (y, op.stack([k, v], 0)) if outputs > 1 else (y,)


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
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """A single unidirectional query sees every key.

    Limit: a shared past buffer, cache_indirection, the output qk, and several unidirectional
    queries on a greater number of new keys are refused.
    """
    heads = _Heads(**attributes)
    op.require(past_length is cache_indirection is None, "a shared past buffer is not supported")
    op.require((past_k is None) == (past_v is None), "past_key and past_value go together")
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    if k.ndim == 4:  # a cache, which has its bias already
        q = heads.split(plus_bias(q, None if bias is None else _first(bias, q.shape[-1])))
    else:
        biases = _split_bias(bias, [x.shape[-1] for x in (q, k, v)])
        q, k, v = (heads.split(plus_bias(x, b)) for x, b in zip((q, k, v), biases))
    if past_k is not None and past_v is not None:
        k, v = op.concat([past_k, k], 2), op.concat([past_v, v], 2)
    return (
        heads.attend(q, k, v, mask, attention_bias, 0 if past_k is None else past_k.shape[2]),
        k,
        v,
    )


@dataclass(frozen=True)
class _Heads:
    """The attributes that both operators have."""

    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = -10000.0

    def split(self, x: Tensor) -> Tensor:
        """[batch, sequence, hidden] as [batch, heads, sequence, size]."""
        op.require(self.num_heads > 0, "num_heads must be positive")
        op.require(x.ndim == 3, f"expected [batch, sequence, hidden], got {x}")
        shape = (*x.shape[:2], self.num_heads, x.shape[2] // self.num_heads)
        return x.reshape(shape).transpose(0, 2, 1, 3)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Dim
    ) -> Tensor:
        batch, heads, length, size = q.shape
        k = op.conform(k, (batch, heads, k.shape[-2], size), "the key")
        v = op.conform(v, (*k.shape[:3], v.shape[-1]), "the value")
        total = k.shape[2]
        offset = None
        if mask is not None:
            visible = _visible(mask, batch, length, total)
            offset = op.where(visible, op.constant(0, q.dtype), self.mask_filter_value)
        if self.unidirectional:
            aligned = sc.any_of(length <= 1, total <= past + length)
            op.require(aligned, "unidirectional attention has more new keys than queries")
            last = op.arange(length) + sc.select(sc.equal(length, 1), total, past)
            earlier = op.arange(total) <= op.expand_dims(last, 1)
            kept = op.constant(0, q.dtype) if offset is None else offset
            offset = op.where(earlier, kept, np.finfo(q.dtype).min)
        if bias is not None:
            offset = bias if offset is None else offset + bias

        scale = self.scale or 1 / op.sqrt(op.constant(size, np.int64).astype(q.dtype))
        scores = q @ k.transpose(0, 1, 3, 2) * scale
        if offset is not None:
            scores += op.broadcastable(offset, scores.shape)
        y = op.softmax(scores, -1) @ v
        return y.transpose(0, 2, 1, 3).reshape([batch, length, heads * v.shape[3]])


def _visible(mask: Tensor, batch: Dim, length: Dim, total: Dim) -> Tensor:
    """Which keys each query sees, shaped to broadcast against the scores."""
    if mask.ndim == 3:
        return op.expand_dims(op.conform(mask, (batch, length, total), "the mask") > 0, 1)
    if mask.ndim == 2:
        return op.expand_dims(op.broadcast_to(mask, (batch, total)) > 0, 1, 2)
    op.require(mask.ndim == 1, f"a mask like {mask} is not supported")
    # Each sequence's end, and then perhaps each one's start.
    has_starts = dims.simplify(sc.equal(mask.size, 2 * batch))
    op.require(sc.any_of(has_starts, sc.equal(mask.size, batch)), f"the mask {mask} does not fit")
    bounds = mask.astype(np.int64)

    def inside(row: Dim, _head: Dim, _query: Dim, key: Dim) -> sc.Scalar:
        start = sc.guarded(has_starts, bounds[batch + row], 0)
        return sc.all_of(key >= start, key < bounds[row])

    return op.compute((batch, 1, 1, total), inside)


def _split_bias(bias: Tensor | None, sizes: Sequence[Dim]) -> Sequence[Tensor | None]:
    return [None] * len(sizes) if bias is None else op.split(bias, sizes, 0)


def _first(bias: Tensor, count: Dim) -> Tensor:
    op.require(count <= bias.shape[0], "the bias is too short")
    return op.narrow(bias, 0, 0, count)


def _unpacked(packed: Tensor, count: int) -> list[Tensor]:
    """[batch, sequence, heads, count, size] as `count` of [batch, sequence, hidden]."""
    op.require(packed.ndim == 5, f"a packed input must have rank 5, unlike {packed}")
    batch, length, heads, _, size = packed.shape
    return [x.reshape([batch, length, heads * size]) for x in op.split(packed, [1] * count, 3)]
