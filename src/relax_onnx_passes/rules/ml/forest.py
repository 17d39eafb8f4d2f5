"""Decision trees as arrays, and their reduction to one kind of test: `value <= threshold`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relax_onnx_passes.tensor import op

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)  # as TreeEnsemble numbers them


@dataclass(frozen=True)
class Forest:
    """The branches of some trees. A target `t >= 0` is a branch, and any other the leaf `~t`."""

    roots: np.ndarray
    modes: np.ndarray
    features: np.ndarray
    splits: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    nan_is_true: np.ndarray
    sets: list[np.ndarray]  # of each MEMBER branch, in order


@dataclass(frozen=True)
class Votes:
    """Each leaf in `leaves` gives a weight to a target. A leaf may be listed many times."""

    leaf_count: int
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Comparisons(NamedTuple):
    """Go to `low` if the feature, perhaps negated, is at most the threshold, and else to `high`."""

    features: np.ndarray
    is_negated: np.ndarray
    thresholds: np.ndarray
    low: np.ndarray
    high: np.ndarray


def validate(forest: Forest, votes: Votes, target_count: int) -> None:
    """Refuse whatever would read out of bounds, or walk for ever."""
    branches = len(forest.modes)
    per_branch = (forest.features, forest.splits, forest.if_true, forest.if_false)
    lengths = {*map(len, per_branch), len(forest.nan_is_true)}
    op.require(lengths == {branches}, "the attributes nodes_* differ in length")
    op.require(len(votes.leaves) == len(votes.targets) == len(votes.weights), _UNEVEN_LEAVES)
    op.require(_within(forest.modes, 0, MEMBER + 1), "a node's mode is unknown")
    op.require(len(forest.sets) == (forest.modes == MEMBER).sum(), "a node lacks its members")
    op.require(_within(forest.features, 0, 1 << 31), "a feature's index is out of range")
    op.require(_within(votes.targets, 0, target_count), "a leaf's target is out of range")
    links = np.concatenate([forest.roots, forest.if_true, forest.if_false])
    op.require(_within(links, -votes.leaf_count, branches), "a node refers to a missing one")
    op.require(_is_acyclic(np.stack([forest.if_true, forest.if_false], 1)), "a tree has a cycle")


_UNEVEN_LEAVES = "the attributes of the leaves differ in length"


def _within(values: np.ndarray, start: int, end: int) -> bool:
    return bool(((values >= start) & (values < end)).all())


def _is_acyclic(children: np.ndarray) -> bool:
    """Kahn's algorithm, a level at a time."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while len(level):
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    return not parents.any()


def comparisons(forest: Forest, dtype: np.dtype) -> Comparisons:
    """The same decisions on features of `dtype`. Each branch keeps its position.

    NaN fails every comparison, so a branch that sends NaN the low way compares the negated feature.
    """
    splits, modes = forest.splits.astype(dtype), forest.modes
    low_is_true = np.isin(modes, (LEQ, LT))
    thresholds = np.where(np.isin(modes, (LT, GTE)), _below(splits), splits)
    thresholds[np.isnan(splits) & ~low_is_true] = np.inf
    is_negated = low_is_true == forest.nan_is_true
    mirrored = np.where(np.isnan(thresholds), np.inf, _below(-thresholds))
    low_is_true ^= is_negated
    ordered = Comparisons(
        forest.features,
        is_negated & (modes < EQ),
        np.where(is_negated, mirrored, thresholds),
        np.where(low_is_true, forest.if_true, forest.if_false),
        np.where(low_is_true, forest.if_false, forest.if_true),
    )
    return _with_searches(ordered, forest, splits)


def _below(values: np.ndarray) -> np.ndarray:
    """The t for which `x <= t` is `x < value`."""
    with np.errstate(over="ignore"):
        return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))


def _with_searches(ordered: Comparisons, forest: Forest, splits: np.ndarray) -> Comparisons:
    """`ordered` with a binary search in place of each test for equality or membership."""
    added: list[tuple[int, bool, float, int, int]] = []

    def add(feature: int, threshold: float, low: int, high: int) -> int:
        added.append((feature, False, threshold, low, high))
        return len(splits) + len(added) - 1

    def search(feature: int, values: np.ndarray, yes: int, no: int) -> tuple[float, int, int]:
        if len(values) == 0:
            return np.inf, no, no
        if len(values) == 1:
            return values[0], add(feature, _below(values)[0], no, yes), no
        halves = np.array_split(values, 2)
        low, high = (add(feature, *search(feature, half, yes, no)) for half in halves)
        return halves[0][-1], low, high

    sets = iter(forest.sets)
    for at in np.flatnonzero(forest.modes >= EQ):
        mode, feature = forest.modes[at], forest.features[at]
        values = np.unique(next(sets).astype(splits.dtype)) if mode == MEMBER else splits[[at]]
        yes, no = (forest.if_true[at], forest.if_false[at])[:: -1 if mode == NEQ else 1]
        test = search(feature, values[~np.isnan(values)], yes, no)
        if mode != NEQ and forest.nan_is_true[at]:
            test = np.inf, add(feature, *test), yes
        ordered.thresholds[at], ordered.low[at], ordered.high[at] = test
    if not added:
        return ordered
    return Comparisons(*(np.append(a, np.array(b, a.dtype)) for a, b in zip(ordered, zip(*added))))
