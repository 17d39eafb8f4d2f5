"""Tree ensembles: reading the attributes of the three operators."""

import typing
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from relax_onnx_passes.rules.ml import scores
from relax_onnx_passes.rules.ml.forest import Forest, Votes
from relax_onnx_passes.rules.ml.scores import Transform
from relax_onnx_passes.rules.ml.tree_kernel import Aggregate, ensemble
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

_LEAF = -1
_BRANCHES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{name}": mode for mode, name in enumerate(_BRANCHES)}


@lower("ai.onnx.ml.TreeEnsemble", 5, 5)
def tree_ensemble(
    x: Tensor,
    *,
    aggregate_function: Literal[0, 1, 2, 3],
    post_transform: Literal[0, 1, 2, 3, 4],
    tree_roots: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_featureids: Sequence[int],
    nodes_splits: np.ndarray,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    n_targets: int = 0,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,  # a hint for speed
) -> Tensor:
    def links(ids: Sequence[int], is_leaf: Sequence[int]) -> np.ndarray:
        op.require(len(ids) == len(is_leaf), "the attributes nodes_* differ in length")
        op.require(min(ids, default=0) >= 0, "a node refers to a missing one")
        return np.where(is_leaf, ~_ints(ids), _ints(ids))

    members = np.empty(0) if membership_values is None else membership_values.ravel()
    *sets, rest = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    forest = Forest(
        links(tree_roots, [0] * len(tree_roots)),
        nodes_modes.ravel(),
        _ints(nodes_featureids),
        nodes_splits.ravel(),
        links(nodes_truenodeids, nodes_trueleafs),
        links(nodes_falsenodeids, nodes_falseleafs),
        _flags(nodes_missing_value_tracks_true, nodes_modes.size),
        [*sets, rest] if len(rest) else sets,
    )
    leaves = np.arange(leaf_weights.size)
    votes = Votes(len(leaves), leaves, _ints(leaf_targetids), leaf_weights.ravel())
    targets = n_targets or max(leaf_targetids, default=0) + 1
    aggregate = typing.get_args(Aggregate)[aggregate_function]
    y = ensemble(_in_precision_of(x, forest), forest, votes, targets, aggregate)
    return scores.transformed(y, typing.get_args(Transform)[post_transform]).astype(x.dtype)


@lower("ai.onnx.ml.TreeEnsembleRegressor", 1, 5)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    aggregate_function: Aggregate,
    post_transform: Transform,
    n_targets: int = 0,
    **attributes: Any,
) -> Tensor:
    forest, votes = _read_nodes(attributes, "target")
    targets = n_targets or int(votes.targets.max(initial=0)) + 1
    if targets == 1:  # skl2onnx repeats a leaf's weight, and ONNX Runtime reads just the first
        leaves, first = np.unique(votes.leaves, return_index=True)
        votes = Votes(votes.leaf_count, leaves, votes.targets[first], votes.weights[first])
    y = ensemble(_in_precision_of(x, forest), forest, votes, targets, aggregate_function)
    return scores.transformed(_plus_base(y, attributes), post_transform).astype(np.float32)


@lower("ai.onnx.ml.TreeEnsembleClassifier", 1, 5)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    post_transform: Transform,
    classlabels_int64s: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """With two labels and weights for one class only, those weights speak for the second label."""
    op.require("classlabels_strings" not in attributes, "string labels are not supported here")
    forest, votes = _read_nodes(attributes, "class")
    x, labels = _in_precision_of(x, forest), classlabels_int64s
    voted = np.unique(votes.targets).tolist()
    is_probability = post_transform in ("NONE", "PROBIT") and bool((votes.weights >= 0).all())
    if len(labels) == 2 and voted == [0]:
        score = _plus_base(ensemble(x, forest, votes, 1, "SUM"), attributes, only_first=True)
        y = scores.both_classes(score, is_probability)
    else:
        y = _plus_base(ensemble(x, forest, votes, len(labels), "SUM"), attributes)
    if len(labels) == 2 and len(voted) == 1:
        label = scores.label_if(op.narrow(y, 1, 1, 1) > (0.5 if is_probability else 0), labels)
    else:
        label = scores.best_label(y, labels)
    return label, scores.transformed(y, post_transform).astype(np.float32)


def _read_nodes(attributes: dict[str, Any], prefix: str) -> tuple[Forest, Votes]:
    """The older form, in which a tree's id and a node's own name a branch or a leaf."""

    def ints(name: str) -> np.ndarray:
        return _ints(attributes.get(name, ()))

    modes = _ints([_MODES.get(mode, len(_MODES)) for mode in attributes.get("nodes_modes", ())])
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, ids, features, if_true, if_false = columns = [ints(f"nodes_{name}") for name in names]
    splits = _reals(attributes, "nodes_values")
    nan_is_true = _flags(attributes.get("nodes_missing_value_tracks_true", ()), len(modes))
    lengths = {*map(len, [*columns, modes, splits, nan_is_true])}
    op.require(len(lengths) == 1 and len(modes) > 0, "the attributes nodes_* differ in length")
    is_leaf, is_branch = modes == _LEAF, modes != _LEAF
    links = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(is_branch) - 1)
    keys, positions = np.unique(_keys(trees, ids), return_index=True)
    op.require(len(keys) == len(ids), "two nodes of a tree have the same id")

    def find(tree: np.ndarray, id_: np.ndarray) -> np.ndarray:
        wanted = _keys(tree, id_)
        at = np.searchsorted(keys, wanted) % len(keys)
        op.require(np.array_equal(keys[at], wanted), "a node refers to a missing one")
        return links[positions[at]]

    forest = Forest(
        links[np.sort(np.unique(trees, return_index=True)[1])],
        modes[is_branch],
        features[is_branch],
        splits[is_branch],
        find(trees[is_branch], if_true[is_branch]),
        find(trees[is_branch], if_false[is_branch]),
        nan_is_true[is_branch],
        [],
    )
    of_tree, of_node, targets = (ints(f"{prefix}_{name}") for name in ("treeids", "nodeids", "ids"))
    weights = _reals(attributes, f"{prefix}_weights")
    lengths = {*map(len, (of_tree, of_node, targets, weights))}
    op.require(len(lengths) == 1, f"the attributes {prefix}_* differ in length")
    voters = find(of_tree, of_node)
    counts = voters < 0  # old exporters also list weights for branches
    return forest, Votes(int(is_leaf.sum()), ~voters[counts], targets[counts], weights[counts])


def _keys(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
    op.require(bool((abs(np.append(trees, ids)) < 1 << 31).all()), "an id is too large")
    return (trees << 32) + ids


def _ints(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def _flags(values: Sequence[int], count: int) -> np.ndarray:
    return np.array(values, bool) if values else np.zeros(count, bool)


def _reals(attributes: dict[str, Any], name: str) -> np.ndarray:
    """An attribute that may be given as a tensor instead, in order to hold doubles."""
    tensor = attributes.get(f"{name}_as_tensor")
    return np.array(attributes.get(name, ()), np.float32) if tensor is None else tensor.ravel()


def _in_precision_of(x: Tensor, forest: Forest) -> Tensor:
    is_double = np.float64 in (x.dtype, forest.splits.dtype)
    return scores.as_rows(x).astype(np.float64 if is_double else np.float32)


def _plus_base(y: Tensor, attributes: dict[str, Any], only_first: bool = False) -> Tensor:
    base = _reals(attributes, "base_values")[: 1 if only_first else None]
    if not len(base):
        return y
    return y + op.conform(op.constant(base, y.dtype), y.shape[1:], "base_values")
