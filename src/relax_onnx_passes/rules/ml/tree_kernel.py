"""Walking decision trees.

A step has no jump to mispredict: the comparison's result indexes the next node, and a leaf leads to
itself. Several trees advance in turn, so that their loads overlap, and a block of rows uses them
while they are in the cache. Weights are combined in the order of the trees, whatever the threads.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tvm import tirx

from relax_onnx_passes.rules.ml.forest import Forest, Votes, comparisons, validate
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]

_HIGH, _LOW, _FEATURE, _THRESHOLD = range(_WORDS := 4)  # the words of a node
_TREES_AT_ONCE = 8
_MAX_BLOCK_ROWS = 128
_MIN_BLOCKS = 32  # for the threads to share, if there are that many rows
_MIN_BLOCK_WALKS = 512


@dataclass(frozen=True)
class _Combination:
    on_arrays: np.ufunc
    on_scalars: Callable[[Scalar, Scalar], Scalar]
    identity: float


_SUM = _Combination(np.add, lambda a, b: a + b, 0.0)
_COMBINATIONS = {
    "AVERAGE": _SUM,
    "SUM": _SUM,
    "MIN": _Combination(np.minimum, sc.minimum, np.inf),
    "MAX": _Combination(np.maximum, sc.maximum, -np.inf),
}


def ensemble(x: Tensor, forest: Forest, votes: Votes, targets: int, aggregate: Aggregate) -> Tensor:
    """[samples, targets] for float rows `x`. A target that gets no weight is 0."""
    op.require(targets > 0 and len(forest.roots) > 0, "it needs a target and a tree")
    validate(forest, votes, targets)
    width = int(forest.features.max(initial=-1)) + 1
    op.require(x.shape[1] >= width, f"the trees read {width} features, but the input is {x}")
    combination = _COMBINATIONS[aggregate]
    is_sum = combination is _SUM
    op.require(is_sum or bool(np.isfinite(votes.weights).all()), "a weight is not finite")
    y = _Walk(x, forest, votes, targets, combination).run()
    if not is_sum:
        return op.where(op.equal(y, combination.identity), 0, y)
    return y / len(forest.roots) if aggregate == "AVERAGE" else y


class _Walk:
    """The kernel's tables. Nodes refer to each other by offset, and the leaves come last."""

    def __init__(
        self, x: Tensor, forest: Forest, votes: Votes, targets: int, combination: _Combination
    ) -> None:
        self._targets, self._combination = targets, combination
        tests = comparisons(forest, x.dtype)
        branches, leaves = len(tests.low), votes.leaf_count + 1  # the last leaf has no weights
        self._first_leaf = branches * _WORDS
        op.require((branches + leaves) * _WORDS < 1 << 31, "the trees have too many nodes")

        def offsets(links: np.ndarray) -> np.ndarray:
            return np.where(links < 0, branches + ~links, links) * _WORDS

        self._x, features = _signed_columns(x, tests.features, tests.is_negated)
        nodes = np.zeros((branches + leaves, _WORDS), f"i{x.dtype.itemsize}")
        thresholds = tests.thresholds.view(nodes.dtype)
        nodes[:branches] = np.stack(
            [offsets(tests.high), offsets(tests.low), features, thresholds], 1
        )
        nodes[branches:, [_HIGH, _LOW]] = offsets(~np.arange(leaves))[:, None]
        self._nodes = op.constant(nodes.ravel())

        groups = sc.ceildiv(len(forest.roots), _TREES_AT_ONCE)
        spare = -len(forest.roots) % groups
        roots = np.append(forest.roots, np.full(spare, ~votes.leaf_count))
        self._roots = op.constant(offsets(roots).reshape(groups, -1))
        self._weights, self._columns = _leaf_tables(votes, leaves, targets, combination, x.dtype)

    def run(self) -> Tensor:
        rows = self._x.shape[0]
        least = sc.ceildiv(_MIN_BLOCK_WALKS, self._roots.size)
        size = sc.maximum(sc.minimum(rows // _MIN_BLOCKS, _MAX_BLOCK_ROWS), least)

        def body(y: loops.Buffer) -> None:
            with loops.parallel([sc.ceildiv(rows, size)]) as (block,):
                start = loops.let(block * size)
                self._block(y, start, loops.let(sc.minimum(size, rows - start)))

        return op.procedure([([rows, self._targets], self._x.dtype)], body)[0]

    def _block(self, y: loops.Buffer, start: Dim, count: Dim) -> None:
        with loops.grid([count, self._targets]) as (row, target):
            y[start + row, target] = self._combination.identity
        with loops.grid([self._roots.shape[0], count]) as (group, row):
            for leaf in self._leaves(group, start + row):
                self._vote(y, start + row, leaf)

    def _leaves(self, group: Dim, row: Dim) -> list[Dim]:
        nodes = self._nodes
        walkers = [loops.variable(self._roots[group, k]) for k in range(self._roots.shape[1])]
        earliest = functools.reduce(sc.minimum, [walker.value for walker in walkers])
        with loops.repeat_while(earliest < self._first_leaf):
            for walker in walkers:
                at = walker.value
                threshold = tirx.reinterpret(self._x.dtype.name, nodes[at + _THRESHOLD])
                is_low = self._x[row, nodes[at + _FEATURE]] <= threshold
                walker.value = nodes[at + sc.cast(is_low, "int64")]
        return [loops.let((walker.value - self._first_leaf) // _WORDS) for walker in walkers]

    def _vote(self, y: loops.Buffer, row: Dim, leaf: Dim) -> None:
        with loops.loop(self._weights.shape[1]) as k:
            at = row, k if self._columns is None else self._columns[leaf, k]
            y[at] = self._combination.on_scalars(y[at], self._weights[leaf, k])


def _signed_columns(
    x: Tensor, features: np.ndarray, is_negated: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """A matrix with a column for each feature and sign in use, and each comparison's column."""
    if not is_negated.any():
        return x, features
    used, columns = np.unique(2 * features + is_negated, return_inverse=True)
    return op.take(x, op.constant(used // 2), 1) * op.constant(1 - used % 2 * 2, x.dtype), columns


def _leaf_tables(
    votes: Votes, leaves: int, targets: int, combination: _Combination, dtype: np.dtype
) -> tuple[Tensor, Tensor | None]:
    """A row of weights for each leaf, and their targets, unless there is one for every target."""
    counts = np.bincount(votes.leaves, minlength=leaves)
    width = max(int(counts.max()), 1)
    if 2 * width >= targets:
        weights = np.full((leaves, targets), combination.identity, dtype)
        combination.on_arrays.at(weights, (votes.leaves, votes.targets), votes.weights)
        return op.constant(weights), None
    order = np.argsort(votes.leaves, kind="stable")
    is_used = np.arange(width) < counts[:, None]
    weights = np.full((leaves, width), combination.identity, dtype)
    columns = np.zeros((leaves, width), np.int32)
    weights[is_used], columns[is_used] = votes.weights[order], votes.targets[order]
    return op.constant(weights), op.constant(columns)
