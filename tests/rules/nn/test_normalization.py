import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import check, check_node, node_model, ops, plain, random, reference

X = random(2, 4, 3, 5)
SCALE, BIAS, MEAN, VARIANCE = (abs(random(4, seed=seed)) for seed in range(4))
BATCH_NORM = [X, SCALE, BIAS, MEAN, VARIANCE]


def test_batch_norm_folds_to_a_scale_and_a_shift():
    model, feeds = node_model("BatchNormalization", BATCH_NORM, opset=9, form="constant")
    assert ops(OnnxSemanticsPipeline()(from_onnx(model))) == ["relax.multiply", "relax.add"]
    check(model, feeds)


def test_batch_norm_of_older_opsets():
    check_node("BatchNormalization", BATCH_NORM, opset=6, is_test=1, witness=reference)
    by_element = [abs(random(4, 3, 5, seed=seed)) for seed in range(4)]
    check_node("BatchNormalization", [X, *by_element], opset=7, spatial=0, atol=1e-5)


def test_batch_norm_with_mixed_types():
    inputs = [X.astype(np.float16), *BATCH_NORM[1:]]
    check_node("BatchNormalization", inputs, witness=reference, rtol=2e-3)


def test_channels_must_match():
    model, _ = node_model("InstanceNormalization", [X, SCALE, BIAS], form="symbolic")
    with pytest.raises(OnnxError, match=r"under_test.*scale"):
        plain(model)({"x0": random(2, 3, 3, 5)})


@pytest.mark.parametrize(
    "op, operands, attributes",
    [
        ("InstanceNormalization", [SCALE, BIAS], {}),
        ("GroupNormalization", [SCALE, BIAS], {"num_groups": 2}),
        ("LayerNormalization", [random(1, 5)], {"axis": 2}),
        ("RMSNormalization", [random(5)], {}),
        ("LpNormalization", [], {"axis": 1, "p": 1}),
        ("LRN", [], {"size": 4, "alpha": 0.5}),
    ],
)
def test_symbolic_dims(op, operands, attributes):
    model, feeds = node_model(op, [X, *operands], opset=23, form="symbolic", **attributes)
    check(model, feeds, {"x0": random(1, 4, 7, 5)}, witness=reference, atol=1e-5)


def test_old_group_norm_scales_each_group():
    groups = X.reshape(2, 2, -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expect = [(y * SCALE[:2, None] + BIAS[:2, None]).reshape(X.shape)]
    check_node(
        "GroupNormalization", [X, SCALE[:2], BIAS[:2]], opset=18, num_groups=2, expect=expect
    )


def test_variance_survives_a_large_mean():
    x, y = np.float32([[9999, 10001]]), np.float32([[-1, 1]])
    check_node("LayerNormalization", [x, np.ones(2, np.float32)], expect=[y])
    check_node("MeanVarianceNormalization", [x], axes=[1], expect=[y])


def test_lp_norm_of_zeros_and_of_extremes():
    x = np.float32([[0, 0], [3e30, 4e30], [3e-30, 4e-30]])
    check_node("LpNormalization", [x], expect=[np.float32([[0, 0], [0.6, 0.8], [0.6, 0.8]])])
