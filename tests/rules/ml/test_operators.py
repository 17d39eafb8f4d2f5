import numpy as np
import pytest

from listed.ml import COUNTS, LINEAR, PREPROCESSING, TREES, X, ml
from relax_onnx import OnnxError
from support import check_node, plain, tuned


@pytest.mark.parametrize("node", [*PREPROCESSING, *LINEAR, *TREES], ids=repr)
def test_agrees_with_a_witness(node):
    node.check()


@pytest.mark.parametrize("node", [PREPROCESSING[-1], LINEAR[-2], TREES[3]], ids=repr)
def test_procedures_build_with_plain_tvm(node):
    node.check([plain])


@pytest.mark.parametrize(
    "node, message",
    [
        (ml("OneHotEncoder", COUNTS, cats_int64s=[3], zeros=0), "unknown category"),
        (ml("ArrayFeatureExtractor", X, np.int64([4])), "out of range"),
        (ml("Scaler", X, offset=[1.0, 2.0], scale=[1.0, 2.0]), "offset"),
        (ml("LinearRegressor", X, coefficients=[1.0, 2.0]), "the input is"),
        (ml("ZipMap", X, classlabels_int64s=[1, 2]), "the input is"),
    ],
    ids=repr,
)
def test_inputs_that_do_not_fit(node, message):
    model, feeds = node.model()
    with pytest.raises(OnnxError, match=f"under_test.*{message}"):
        tuned(model)(feeds)


@pytest.mark.parametrize(
    "norm, row", [("MAX", [0.75, 1]), ("L1", [3 / 7, 4 / 7]), ("L2", [0.6, 0.8])]
)
@pytest.mark.parametrize("scales", [np.float32([8e37, 1e-30]), np.float64([1e300, 1e-300])])
def test_normalizer_of_rows_whose_norm_is_out_of_range(norm, row, scales):
    x = scales[:, None] * np.float32([3, 4])
    check_node("Normalizer", [x], domain="ai.onnx.ml", norm=norm, expect=[np.float32([row, row])])
