"""A regressor of full random trees, beside ONNX Runtime: time to compile, and latency."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.engines import Engine, Setup, print_header, print_row, race

FEATURES = 50


def forest(trees: int, depth: int) -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    tree, node = np.divmod(np.arange(trees * (size := 2 ** (depth + 1) - 1)), size)
    is_leaf = node >= size // 2
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": rng.integers(0, FEATURES, len(node)),
        "nodes_values": rng.normal(size=len(node)) / 2,
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": 0 * node[is_leaf],
        "target_weights": rng.normal(size=is_leaf.sum()),
    }
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
        forest (float[N, {FEATURES}] x) => (float[N, 1] y) {{
            y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1> (x)
        }}
    """)
    for name, values in attributes.items():
        model.graph.node[0].attribute.append(helper.make_attribute(name, values.tolist()))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 100, 10_000])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(forest(args.trees, args.depth), path := Path(folder, "forest.onnx"))
        engines = {name: Engine(name, Setup(path, args.threads)) for name in ("ort", "ours")}
    print_header("", "ONNX Runtime", "Ours")
    print_row("Compile", *(f"{engine.compile_seconds:.1f} s" for engine in engines.values()))
    for rows in args.rows:
        x = np.random.default_rng(rows).standard_normal((rows, FEATURES), np.float32)
        seconds = race(engines, {"x": x}, args.rounds)
        print_row(f"Rows: {rows:,}", *(f"{1000 * s:.4g} ms" for s in seconds.values()))
    for engine in engines.values():
        engine.close()


if __name__ == "__main__":
    main()
