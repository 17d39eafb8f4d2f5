import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import FORMS, check, check_node, node_model, parse, plain, random, reference

X = random(3, 4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "op, inputs, options",
    [
        ("Compress", [X, [True, False, True]], {"axis": -1}),
        ("OneHot", [[[0, -1], [5, -6]], np.float32(5), np.float32([np.inf, 1])], {"axis": 1}),
        ("Trilu", [np.where(X > 0, X, np.nan), -1], {"upper": 0}),
    ],
)
def test_operand_forms(op, inputs, options, form):
    check_node(op, inputs, form=form, witness=reference, **options)


def test_the_number_of_non_zeros_changes_between_calls():
    model = parse("(float[m, n] x) => (int64 y) { y = NonZero(x) }")
    inputs = np.float32([[np.nan, -0.0], [0, 2]]), np.zeros_like(X), X, random(2, 0)
    check(model, *({"x": x} for x in inputs), witness=reference)


def test_non_zero_of_a_scalar_has_no_coordinates():
    check_node("NonZero", [np.float32(1)], expect=[np.empty([0, 1], np.int64)])


def test_a_negative_index_is_off_before_opset_11():
    check_node("OneHot", [[-1, 1], 2, [0, 1]], opset=9, expect=[[[0, 0], [0, 1]]])


@pytest.mark.parametrize(
    "op, inputs, message",
    [
        ("Compress", [random(1), [False, True]], "past the end"),
        ("OneHot", [[0], -1, [0, 1]], "negative"),
        ("ReverseSequence", [X, [0, 1, 2, 4]], "out of range"),
    ],
)
def test_run_time_checks(op, inputs, message):
    model, feeds = node_model(op, inputs)
    run = plain(model)
    with pytest.raises(OnnxError, match=f"under_test.*{message}"):
        run(feeds)


def test_equal_nodes_share_their_data_dependent_dim():
    model = parse("(float[n] x) => (int64 a, int64 b) { a = NonZero(x) b = NonZero(x) }")
    a, b = OnnxSemanticsPipeline()(from_onnx(model))["main"].body.body.ty.fields
    assert a.shape.values[1].same_as(b.shape.values[1])


def test_an_empty_result_whose_first_dim_is_not_zero():
    check_node("Trilu", [random(3, 0, 5)])
