"""Non-maximum suppression."""

import operator
from typing import Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.rules.tensor.masking import true_positions
from relax_onnx_passes.rules.tensor.ordering import Heap
from relax_onnx_passes.rules.tensor.sorting import sort_keys
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

_BOX_NUMBERS = 1 << 32  # a candidate is one integer: its score above, and its box below


@lower("NonMaxSuppression", 10, 11)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None,
    iou_threshold: Tensor | None,
    score_threshold: Tensor | None,
    *,
    center_point_box: Literal[0, 1],
) -> Tensor:
    """A score must be above its threshold. Of equal scores, the earlier box is taken first."""
    op.require(scores.ndim == 3, f"scores is {scores}, but must have rank 3")
    batch, classes, size = scores.shape
    boxes = op.conform(boxes, (batch, size, 4), "boxes")
    most, overlap, lowest = map(
        _scalar, (max_output_boxes_per_class, iou_threshold, score_threshold)
    )
    overlap = op.constant(np.float32(0)) if overlap is None else overlap
    op.require((overlap >= 0) & (overlap <= 1), "iou_threshold is not between 0 and 1")
    limit = 0 if most is None else dims.settle(sc.clamp(most.item(), 0, size))
    if dims.same(dims.product([batch, classes, limit]), 0):
        return op.constant(np.empty((0, 3), np.int64))

    op.require(size < _BOX_NUMBERS, "there are too many boxes")
    chosen = _choose(_corners(boxes, center_point_box), scores, lowest, overlap, limit)
    slots = true_positions((chosen >= 0).reshape([chosen.size]))

    def element(i: Dim, column: Dim) -> Scalar:
        image, category, rank = sc.unflatten_index(slots[i], chosen.shape)
        return sc.pick([image, category, chosen[image, category, rank]], column)

    return op.compute((slots.shape[0], 3), element)


def _scalar(x: Tensor | None) -> Tensor | None:
    return None if x is None or dims.same(x.size, 0) else x.reshape(())


def _corners(boxes: Tensor, centred: int) -> tuple[Tensor, Tensor]:
    """The lower and the upper corner of each box."""
    first, second = op.split(boxes, [2, 2], 2)
    if centred:
        return first - second / 2, first + second / 2
    return op.minimum(first, second), op.maximum(first, second)


def _choose(
    corners: tuple[Tensor, Tensor],
    scores: Tensor,
    lowest: Tensor | None,
    overlap: Tensor,
    limit: Dim,
) -> Tensor:
    """For each image and class, the boxes that no better one suppresses, filled up with -1."""
    low, high = corners
    keys, size = sort_keys(scores), scores.shape[2]
    area = op.reduce_prod(high - low, 2)

    def suppresses(image: Dim, a: Dim, b: Dim) -> Scalar:
        height, width = (
            loops.let(
                sc.minimum(high[image, a, k], high[image, b, k])
                - sc.maximum(low[image, a, k], low[image, b, k])
            )
            for k in range(2)
        )
        shared = loops.let(height * width)
        union = area[image, a] + area[image, b] - shared
        return sc.all_of(height > 0, width > 0, shared / union > overlap[()])

    def candidates(image: Dim, category: Dim) -> tuple[Heap, loops.Buffer]:
        """The boxes that pass, as a heap, since most are never looked at; and their number."""
        heap, count = Heap(loops.scratch([size], "int64"), (), operator.lt), loops.variable(0)
        with loops.loop(size) as box:
            key = sc.cast(keys[image, category, box], "int64")
            heap[count.value] = key * _BOX_NUMBERS + (_BOX_NUMBERS - 1 - box)
            passes = True if lowest is None else scores[image, category, box] > lowest[()]
            count.value += sc.cast(passes, "int64")
        heap.arrange(count.value)
        return heap, count

    def body(chosen: loops.Buffer) -> None:
        with loops.parallel(scores.shape[:2]) as (image, category):
            with loops.loop(limit) as rank:
                chosen[image, category, rank] = -1
            (heap, left), taken = candidates(image, category), loops.variable(0)
            with loops.repeat_while(sc.all_of(left.value > 0, taken.value < limit)):
                box = loops.let(~heap.pop(left.value) & sc.as_expr(_BOX_NUMBERS - 1))
                left.value -= 1
                rival, free = loops.variable(0), loops.variable(1)
                with loops.repeat_while(sc.all_of(rival.value < taken.value, free.value > 0)):
                    better = loops.let(chosen[image, category, rival.value])
                    free.value = sc.select(suppresses(image, better, box), 0, 1)
                    rival.value += 1
                with loops.when(free.value > 0):
                    chosen[image, category, taken.value] = box
                    taken.value += 1

    return op.procedure([((*scores.shape[:2], limit), np.int64)], body)[0]
