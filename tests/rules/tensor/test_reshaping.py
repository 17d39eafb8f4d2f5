import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import FORMS, check, check_node, node_model, ops, parse, plain, random

X = random(2, 1, 6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "op, operand",
    [("Reshape", [0, -1, 2]), ("Squeeze", [-2]), ("Unsqueeze", [-1, 1]), ("Tile", [2, 3, 1])],
)
def test_operand_forms(op, operand, form):
    check_node(op, [X, operand], form=form)


@pytest.mark.parametrize(
    "op, opset, operands, attributes, expected",
    [
        ("Reshape", 1, [], {"shape": [0, -1]}, X.reshape(2, 6)),
        ("Squeeze", 11, [], {"axes": [1]}, X[:, 0]),
        ("Unsqueeze", 7, [], {"axes": [0]}, X[None]),
        ("Tile", 1, [np.float32(2), np.float32(2)], {}, np.tile(X, [1, 1, 2])),
    ],
)
def test_old_opsets(op, opset, operands, attributes, expected):
    check_node(op, [X, *operands], opset=opset, form="symbolic", expect=[expected], **attributes)


def test_shape_arithmetic_leaves_no_kernel():
    model = parse("""(float[b, n, 8] x) => (float y) {
        shape = Shape(x)
        zero = Constant<value_ints=[0]>()
        two = Constant<value_ints=[2]>()
        heads = Constant<value_ints=[2, -1]>()
        leading = Slice(shape, zero, two)
        target = Concat<axis=0>(leading, heads)
        y = Reshape(x, target)
    }""")
    assert ops(OnnxSemanticsPipeline()(from_onnx(model))) == ["relax.reshape"]
    check(model, {"x": random(1, 3, 8)}, {"x": random(2, 5, 8)})


def test_blocks_move_between_depth_and_space_at_any_size():
    model = parse("""(float[b, 2, h, w] x) => (float y) {
        deep = SpaceToDepth<blocksize=2>(x)
        wide = DepthToSpace<blocksize=2, mode="CRD">(deep)
        y = Flatten<axis=-1>(wide)
    }""")
    check(model, {"x": random(1, 2, 2, 4)}, {"x": random(2, 2, 6, 2)})


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_range_at_run_time(dtype):
    def feeds(*values):
        return {f"x{i}": np.array(value, dtype) for i, value in enumerate(values)}

    model, _ = node_model("Range", list(feeds(0, 0, 1).values()))
    check(model, feeds(1, 8, 3), feeds(5, -2, -2), feeds(5, 1, 1))


def test_range_is_exact_for_large_integers():
    start = np.int64(2**62 + 1)
    check_node("Range", [start, start + 3, np.int64(1)], expect=[start + np.arange(3)])


def test_a_float_range_up_to_a_dim_has_that_dim():
    model = parse("""(float[n] x) => (float y) {
        size = Size(x)
        limit = Cast<to=1>(size)
        zero = Constant<value_float=0.0>()
        one = Constant<value_float=1.0>()
        y = Range(zero, limit, one)
    }""")
    main = OnnxSemanticsPipeline()(from_onnx(model))["main"]
    assert main.body.body.ty.shape.values[0].same_as(main.params[0].ty.shape.values[0])
    check(model, {"x": random(3)}, {"x": random(0)})


@pytest.mark.parametrize(
    "op, inputs, form, message",
    [
        ("Reshape", [X, [5, -1]], "runtime", "cannot reshape"),
        ("Squeeze", [X, [0]], "runtime", "not of size 1"),
        ("Unsqueeze", [X, [1, -4]], "runtime", "repeat"),
        ("Tile", [X, [1, -1, 1]], "runtime", "negative"),
        ("Range", [0, 5, 0], "runtime", "delta is 0"),
    ],
)
def test_run_time_checks(op, inputs, form, message):
    model, feeds = node_model(op, inputs, form=form)
    run = plain(model)
    with pytest.raises(OnnxError, match=f"under_test.*{message}"):
        run(feeds)


def test_a_dim_that_a_check_keeps_from_zero_is_still_safe_to_divide_by():
    model = parse("""(float[m] x, float[n] z) => (float first, float y) {
        zero = Constant<value_int=0>()
        first = Gather(z, zero)
        rows = Shape(z)
        rest = Constant<value_ints=[-1]>()
        target = Concat<axis=0>(rows, rest)
        y = Reshape(x, target)
    }""")
    run = plain(model)
    assert run({"x": random(6), "z": random(2)})[1].shape == (2, 3)
    with pytest.raises(OnnxError, match="out of range"):
        run({"x": random(6), "z": random(0)})
