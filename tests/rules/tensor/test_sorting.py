import numpy as np
import pytest

from relax_onnx import OnnxError
from support import FORMS, check, check_node, node_model, parse, plain, random, reference

ODD = np.float32([1, -np.nan, -0.0, np.inf, 0, -np.inf, np.nan, 1, -2])


@pytest.mark.parametrize("form", FORMS)
def test_top_k_keeps_the_order_of_ties(form):
    check_node("TopK", [random(50, 3).round(), [20]], outputs=2, axis=0, form=form)


@pytest.mark.parametrize(
    "largest, order", [(1, [1, 6, 3, 0, 7, 2, 4, 8, 5]), (0, [5, 8, 2, 4, 0, 7, 3, 1, 6])]
)
def test_nan_is_the_largest(largest, order):
    check_node("TopK", [ODD, [9]], outputs=2, largest=largest, expect=[ODD[order], order])


def test_k_changes_between_calls():
    model = parse("(int64[n] x, int64[1] k) => (int64 y, int64 i) { y, i = TopK(x, k) }")
    x = np.array([0, -(2**63), 2**63 - 1, 5, 5])
    check(model, *({"x": x, "k": np.array([k])} for k in (0, 1, 5)))


def test_k_as_an_attribute():
    check_node("TopK", [random(2, 5)], opset=1, outputs=2, k=2)


def test_k_beyond_the_axis_is_an_error():
    model, feeds = node_model("TopK", [ODD, [10]], outputs=2)
    run = plain(model)
    with pytest.raises(OnnxError, match=r"under_test.*larger than the axis"):
        run(feeds)


def test_unique_at_any_size():
    model = parse("""(float[n] x) => (float y, int64 first, int64 inverse, int64 counts) {
        y, first, inverse, counts = Unique(x)
    }""")
    check(model, {"x": ODD}, {"x": random(0)}, {"x": random(99).round()}, witness=reference)


def test_unique_columns_in_order_of_appearance():
    check_node("Unique", [random(2, 40).round() + 5], outputs=4, axis=1, sorted=0, form="symbolic")


@pytest.mark.parametrize("dtype, largest", [("f4", 1), ("f8", 0), ("i8", 1), ("i4", 0)])
def test_few_and_many_of_long_rows(dtype, largest):
    x = (random(3, 700) * 40).round().astype(dtype)
    name = {"f4": "float", "f8": "double", "i8": "int64", "i4": "int32"}[dtype]
    model = parse(f"""({name}[n, m] x, int64[1] k) => (y, i) {{
        y, i = TopK<largest = {largest}>(x, k) }}""")
    check(model, *({"x": x, "k": np.array([k])} for k in (5, 64, 700)))
