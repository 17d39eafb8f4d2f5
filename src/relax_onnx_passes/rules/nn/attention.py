"""FlexAttention. Attention, LinearAttention and RotaryEmbedding are their function bodies."""

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rewrite.sweep import node
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Subgraph
from relax_onnx_passes.tir.scalar import Dim


@lower("ai.onnx.preview.FlexAttention", 1, 1)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Tensor:
    op.require(q.ndim == k.ndim == v.ndim == 4, "Q, K and V must have rank 4")
    batch, heads, _, head_size = q.shape
    k = op.conform(k, [batch, *k.shape[1:3], head_size], "K")
    v = op.conform(v, [*k.shape[:3], v.shape[3]], "V")
    precision = q.dtype if softmax_precision is None else dtypes.from_code(softmax_precision)
    op.require(dtypes.is_float(precision), f"softmax_precision cannot be {precision}")

    factor = 1 / op.sqrt(op.constant(head_size).astype(q.dtype)) if scale is None else scale
    scores = (q @ _shared(k, heads).transpose(0, 1, 3, 2)) * factor
    scores = _modified(scores.astype(precision), score_mod, "score_mod")
    probabilities = _modified(node("Softmax", 13, scores, axis=-1), prob_mod, "prob_mod")
    return probabilities.astype(q.dtype) @ _shared(v, heads)


def _shared(x: Tensor, heads: Dim) -> Tensor:
    """Each head of `x`, repeated for every query head in its group."""
    batch, groups, length, size = x.shape
    copies = dims.quotient([heads], [groups])
    dims.require_equal(heads, groups * copies, "Q's heads are not a multiple of K's")
    repeated = op.broadcast_to(op.expand_dims(x, 2), [batch, groups, copies, length, size])
    return repeated.reshape([batch, heads, length, size])


def _modified(x: Tensor, modifier: Subgraph | None, name: str) -> Tensor:
    if modifier is None:
        return x
    y, *others = modifier(x)
    is_valid = not others and isinstance(y, Tensor) and y.dtype == x.dtype
    op.require(is_valid, f"{name} must give one tensor of {x.dtype}")
    return op.conform(y, x.shape, f"the output of {name}")
