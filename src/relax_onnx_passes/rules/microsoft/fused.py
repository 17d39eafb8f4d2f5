"""The fused activations, normalizations and products that ONNX Runtime's optimizer writes.

ONNX has no schemas for them, so each signature holds the defaults.
"""

from typing import Any

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rewrite.sweep import node
from relax_onnx_passes.rules.sets import lower, upgrade
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Value

_EVERY_OPSET = (1, 1 << 16)  # without a schema, a node's version is its model's opset


@lower("com.microsoft.Gelu", 1, 1)
def gelu(x: Tensor) -> Tensor:
    return node("Gelu", 20, x)


@lower("com.microsoft.BiasGelu", 1, 1)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(plus_bias(x, bias))


@lower("com.microsoft.FastGelu", 1, 1)
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return node("Gelu", 20, plus_bias(x, bias), approximate="tanh")


@lower("com.microsoft.QuickGelu", 1, 1)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * node("Sigmoid", 13, x * alpha)


@lower("com.microsoft.FusedMatMul", 1, 1)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rows_come_first: int, transposed: int) -> Tensor:
        x = op.moveaxis(x, 0, -2) if rows_come_first else x
        return op.moveaxis(x, -1, -2) if transposed and x.ndim > 1 else x

    op.require(a.is_float, f"it cannot multiply {a.dtype}")
    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


@upgrade("LayerNormalization", 1, 16)
def early_layer_normalization(
    x: Value, scale: Value, bias: Value | None, *, outputs: int, **attributes: Any
) -> Any:
    return node("LayerNormalization", 17, x, scale, bias, outputs=outputs, **attributes)


@lower("SimplifiedLayerNormalization", *_EVERY_OPSET, widen=False)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    axes = range(dims.axis(axis, x.ndim), x.ndim)
    inverse = 1 / op.sqrt(op.reduce_mean(wide * wide, axes, keepdims=True) + epsilon)
    y = wide * inverse * op.broadcastable(scale.astype(wide.dtype), x.shape)
    return y.astype(scale.dtype), inverse.astype(dtypes.from_code(stash_type))


@lower("com.microsoft.SkipLayerNormalization", 1, 1, widen=False)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    shift = None if beta is None else _widened(beta)
    y, mean, inverse = node(
        "LayerNormalization", 17, total, _widened(gamma), shift, epsilon=epsilon, outputs=3
    )
    return y.astype(x.dtype), mean, inverse, total.astype(x.dtype)


@lower("com.microsoft.SkipSimplifiedLayerNormalization", 1, 1, widen=False)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, op.full(inverse.shape, 0, inverse.dtype), inverse, total.astype(x.dtype)


@lower("com.microsoft.EmbedLayerNormalization", 1, 1)
def embed_layer_normalization(
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    op.require(word_ids.ndim == 2, f"input_ids is {word_ids}, but must have rank 2")
    op.require((segment_ids is None) == (segments is None), "segments need both ids and a table")
    batch, length = word_ids.shape
    total = _rows(words, word_ids)
    if position_ids is None:
        op.require(length <= positions.shape[0], "the sequence is longer than position_embedding")
        total += op.narrow(positions, 0, 0, length)
    else:
        total += _rows(positions, op.broadcast_to(position_ids, word_ids.shape))
    if segment_ids is not None and segments is not None:
        total += _rows(segments, op.conform(segment_ids, word_ids.shape, "segment_ids"))
    if mask is None:
        lengths = op.full([batch], 0, np.int32)
    else:
        present = op.equal(op.conform(mask, word_ids.shape, "the mask"), 1)
        lengths = op.reduce_sum(present.astype(np.int32), 1)
    return node("LayerNormalization", 17, total, gamma, beta, epsilon=epsilon), lengths, total


def plus_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + op.conform(bias, x.shape[-1:], "the bias")


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    op.require((ids >= 0) & (ids < table.shape[0]), "an id is out of range")
    return op.take(table, ids.astype(np.int64), 0)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = _widened(x) + op.broadcastable(_widened(skip), x.shape)
    return plus_bias(total, None if bias is None else _widened(bias))


def _widened(x: Tensor) -> Tensor:
    """Statistics stay float32, so these rules round their own results."""
    return x.astype(np.float32) if x.dtype in dtypes.HALVES else x
