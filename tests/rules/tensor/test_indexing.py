import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import FORMS, assert_same, check_node, node_model, ops, parse, plain, random, reference

X = random(3, 4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "op, operands, options",
    [
        ("Gather", [np.int32([[-1, 0], [2, -4]])], {"axis": 1}),
        ("Gather", [-1], {}),
        ("GatherElements", [[[-1, 0], [1, -3]]], {}),
        ("GatherND", [[[-1], [0], [2]]], {"batch_dims": 1}),
        ("ScatterND", [[[-1, -2], [0, 1], [2, 2]], random(3)], {"reduction": "add"}),
    ],
)
def test_operand_forms(op, operands, options, form):
    check_node(op, [X, *operands], form=form, **options)


def test_no_indices():
    check_node("Gather", [X, np.zeros([0], np.int64)])
    check_node("ScatterND", [X, np.zeros([0, 1], np.int64), random(0, 4)], expect=[X])


@pytest.mark.parametrize(
    "reduction, x, updates, expected",
    [
        ("max", np.float32([np.nan, 1]), [5, np.nan, 3], [np.nan, np.nan]),
        ("add", np.bool_([True, False]), [True, False, True], [True, True]),
        ("mean", np.int64([-4, 2**62]), [1, 2**62, 2**62 + 4], [-2, 2**62 + 1]),
        ("mean", np.float64([1, 1e308]), [2, 1e308, 1e308], [1.5, 1e308]),
    ],
)
def test_scatter_reductions(reduction, x, updates, expected):
    inputs, expected = [x, [0, 1, 1], np.array(updates, x.dtype)], np.array(expected, x.dtype)
    check_node("ScatterElements", inputs, opset=29, reduction=reduction, expect=[expected])


def test_a_circular_cache_wraps():
    inputs = [random(2, 4, 1), random(2, 3, 1), [6, 0]]
    check_node(
        "TensorScatter", inputs, opset=24, mode="circular", form="symbolic", witness=reference
    )


@pytest.mark.parametrize(
    "op, inputs, form",
    [
        ("Gather", [X, [3]], "runtime"),
        ("Gather", [X, -4], "symbolic"),
        ("Gather", [random(0, 4), [0]], "symbolic"),
        ("GatherElements", [X, [[-4]]], "runtime"),
        ("GatherND", [X, [[0, 4]]], "runtime"),
        ("ScatterElements", [X, [[3]], random(1, 1)], "runtime"),
        ("ScatterND", [X, [[3, 0]], random(1)], "symbolic"),
        ("TensorScatter", [random(1, 4, 1), random(1, 2, 1), [3]], "runtime"),
    ],
)
def test_an_index_out_of_range_is_an_error(op, inputs, form):
    model, feeds = node_model(op, inputs, opset=24, form=form)
    run = plain(model)
    with pytest.raises(OnnxError, match=r"under_test.*out of range"):
        run(feeds)


def test_positions_from_a_range_are_checked_without_reading_them():
    model = parse("""(float[n] x, float[4, 2] table) => (float y) {
        size = Size(x)
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        positions = Range(zero, size, one)
        y = Gather(table, positions)
    }""")
    assert "relax.call_pure_packed" not in ops(OnnxSemanticsPipeline()(from_onnx(model)))
    run, table = plain(model), random(4, 2)
    assert_same(run({"x": random(4), "table": table}), [table])
    with pytest.raises(OnnxError, match="out of range"):
        run({"x": random(5), "table": table})
