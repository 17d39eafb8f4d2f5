import pytest

from listed.experimental import NODES, X, early
from relax_onnx import OnnxError
from support import check, parse, random, tuned


@pytest.mark.parametrize("node", NODES, ids=repr)
def test_agrees_with_onnx_runtime(node):
    node.check()


@pytest.mark.parametrize(
    "node, message",
    [
        (early("Crop", X, border=[4, 0, 3, 0]), "does not fit"),
        (early("Crop", X, border=[1, 0, 0, 0], scale=[5, 6]), "does not fit"),
        (early("ImageScaler", X, bias=[1.0, 2.0]), "bias"),
    ],
)
def test_attributes_that_do_not_fit_the_input(node, message):
    model, feeds = node.model()
    with pytest.raises(OnnxError, match=f"under_test.*{message}"):
        tuned(model)(feeds)


def test_the_microsoft_domain_needs_no_import():
    check(parse("(float[3] x) => (float[3] y) { y = com.microsoft.Gelu(x) }"), {"x": random(3)})
