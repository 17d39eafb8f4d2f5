"""The attributes of random tree ensembles on four features, with every kind of branch."""

from collections import defaultdict

import numpy as np
from onnx import numpy_helper

SPLITS = [-np.inf, -1.0, 0.0, 0.3, 0.5, 1.0, np.inf]
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def classic(prefix, trees, targets, dtype=np.float32, probabilities=False):
    """For TreeEnsembleRegressor or TreeEnsembleClassifier. The trees take turns at `targets`."""
    rng, lists = np.random.default_rng(trees), defaultdict(list)

    def append(prefix, **values):
        for name, value in values.items():
            lists[f"{prefix}_{name}"].append(value)

    for tree in range(trees):
        pending, count = [(0, 0)], 1
        for node, depth in pending:
            is_leaf = rng.random() < (depth + 0.3) / 6
            children = (0, 0) if is_leaf else (count, count + 1)
            append("nodes", treeids=tree, nodeids=node, featureids=int(rng.integers(4)))
            append("nodes", modes="LEAF" if is_leaf else f"BRANCH_{rng.choice(MODES)}")
            append("nodes", truenodeids=children[0], falsenodeids=children[1])
            append(
                "nodes", values=rng.choice(SPLITS), missing_value_tracks_true=int(rng.integers(2))
            )
            if not is_leaf:
                pending += [(child, depth + 1) for child in children]
                count += 2
            for target in targets[tree % len(targets)] if is_leaf else ():
                weight = rng.random() / trees if probabilities else rng.normal()
                append(prefix, treeids=tree, nodeids=node, ids=target, weights=weight)
    for name in ("nodes_values", f"{prefix}_weights") if dtype == np.float64 else ():
        lists[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(lists.pop(name)))
    return dict(lists)


def newest(trees, targets, dtype=np.float32, members=True):
    """For TreeEnsemble: full trees of depth 3."""
    rng = np.random.default_rng(trees)
    tree, node = np.divmod(np.arange(trees * 7), 7)
    is_last = node >= 3
    first_child = np.where(is_last, tree * 8 + 2 * (node - 3), tree * 7 + 2 * node + 1)
    # ONNX's reference reads the sets depth first, and takes a 0 for the end of one.
    modes = np.minimum(rng.integers(0, np.where(is_last & members, 12, 6)), 6).astype(np.uint8)
    sets = [
        [*rng.choice([x for x in SPLITS if x], rng.integers(1, 6)), np.nan]
        for mode in modes
        if mode == 6
    ]
    tensors = {
        "nodes_splits": rng.choice(SPLITS, len(node)),
        "leaf_weights": rng.normal(size=trees * 8),
    }
    tensors |= {"membership_values": np.concatenate(sets)} if sets else {}
    integers = {
        "tree_roots": np.arange(trees) * 7,
        "nodes_featureids": rng.integers(0, 4, len(node)),
        "nodes_truenodeids": first_child,
        "nodes_falsenodeids": first_child + 1,
        "nodes_trueleafs": is_last.astype(int),
        "nodes_falseleafs": is_last.astype(int),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(node)),
        "leaf_targetids": rng.integers(0, targets, trees * 8),
    }
    return {
        "n_targets": targets,
        "nodes_modes": numpy_helper.from_array(modes),
        **{name: numpy_helper.from_array(x.astype(dtype)) for name, x in tensors.items()},
        **{name: x.tolist() for name, x in integers.items()},
    }
