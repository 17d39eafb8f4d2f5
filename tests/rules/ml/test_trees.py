import numpy as np
import pytest
import tvm

from forests import classic, newest
from listed.ml import GRID, ml, regressor
from relax_onnx import OnnxError, Session, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import assert_same, build, ort, random, tuned

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
    "n_targets": 1,
}


@pytest.mark.parametrize("threads", [1, 3])
def test_sums_are_exact_for_any_rows_and_threads(threads):
    model, _ = regressor(classic("target", 37, [[0], [1]]), n_targets=2).model()
    session = Session(model, num_threads=threads)
    for rows in (1, 15, 4999):
        feeds = {"x0": random(rows, 4)}
        assert_same(session.run(None, feeds), ort(model, feeds), rtol=0, atol=0)
    assert session.run(None, {"x0": random(0, 4)})[0].shape == (0, 2)


def test_long_attributes_survive_json():
    trees = classic("target", 150, [[0]])
    assert len(trees["nodes_modes"]) > 1024
    model, feeds = regressor(trees, n_targets=1).model()
    raw = tvm.ir.load_json(tvm.ir.save_json(from_onnx(model)))
    assert_same(build(OnnxSemanticsPipeline()(raw))(GRID), ort(model, feeds))


def test_trees_that_are_one_leaf():
    model, feeds = regressor(
        STUMP | {"nodes_modes": ["LEAF"] * 3, "target_nodeids": [0, 2]}
    ).model()
    assert_same(tuned(model)(feeds), [np.ones((len(GRID), 1), np.float32)])


def test_transforms_are_numbered_as_specified():
    def scores(transform):
        return ml(
            "TreeEnsemble", GRID, imports=5, post_transform=transform, **newest(3, 2, members=False)
        ).model()

    powers = np.exp(ort(*scores(0))[0])
    for transform, expected in (
        (1, powers / powers.sum(1, keepdims=True)),
        (2, powers / (1 + powers)),
    ):
        model, feeds = scores(transform)
        assert_same(tuned(model)(feeds), [expected])


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "missing"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature's index"),
        ({"nodes_featureids": [4, 0, 0]}, "read 5 features"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"target_ids": [0, 1]}, "target is out of range"),
        ({"target_nodeids": [1, 3]}, "missing"),
    ],
)
def test_damaged_trees_are_refused(damage, message):
    model, feeds = regressor(STUMP | damage).model()
    with pytest.raises(OnnxError, match=f"under_test.*{message}"):
        tuned(model)(feeds)
