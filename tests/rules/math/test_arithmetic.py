import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import check, check_node, node_model, ops, parse, plain, random, reference, tuned

SPECIAL = np.array([np.nan, -np.inf, -7.5, -1, -0.0, 0, 0.3, 2, np.inf], np.float32)


def lowered_ops(model):
    return ops(OnnxSemanticsPipeline()(from_onnx(model)))


def assert_same_signs(op, inputs, expected, **node):
    model, feeds = node_model(op, inputs, **node)
    check(model, feeds, witness=lambda *_: [expected], rtol=1e-6, atol=0)
    numbers = ~np.isnan(expected)
    for path in (plain, tuned):
        assert (np.signbit(path(model)(feeds)[0]) == np.signbit(expected))[numbers].all()


@pytest.mark.parametrize("form", ["constant", "runtime"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_division_at_the_limits(dtype, form):
    limits = np.iinfo(dtype)
    a = np.array([[limits.min], [limits.max], [limits.min + 7], [7]], dtype)
    b = np.append(np.array([-1, 1, -3, 3]).astype(dtype), a[1])
    check_node("Div", [a, b], form=form, witness=reference)
    check_node("Mod", [a, b], form=form, witness=reference)
    check_node("Mod", [a, b], form=form, fmod=1, witness=reference)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_remainder_by_a_constant_scalar(dtype):
    a = np.array([np.iinfo(dtype).min, -7, 7, np.iinfo(dtype).max], dtype)
    check_node("Mod", [a, np.array(3, dtype)], form="constant", witness=reference)


@pytest.mark.parametrize("path", [plain, tuned])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error(op, path):
    model, feeds = node_model(op, [np.array([4, 5]), np.array([2, 0])])
    with pytest.raises(OnnxError, match=r"under_test.*division by zero"):
        path(model)(feeds)


def test_a_safe_constant_divisor_needs_no_check():
    model, _ = node_model("Div", [np.arange(4), np.int64(2)], form="symbolic")
    assert lowered_ops(model) == ["relax.divide"]


def test_arithmetic_on_dims_leaves_no_kernel():
    model = parse("""(float[n, 8] x) => (float[?, ?] y) <int64[2] k = {1, 3}, int64[1] two = {2}> {
        s = Shape(x) q = Div(s, k) r = Mod(s, k) t = Add(q, r) u = Pow(t, two)
        y = ConstantOfShape(u) }""")
    assert lowered_ops(model) == ["relax.broadcast_to"]
    check(model, {"x": random(3, 8)}, witness=reference)


@pytest.mark.parametrize("fmod", [0, 1])
def test_float_remainder_of_special_values(fmod):
    with np.errstate(all="ignore"):
        expected = (np.fmod if fmod else np.mod)(SPECIAL[:, None], SPECIAL)
    assert_same_signs("Mod", [SPECIAL[:, None], SPECIAL], expected, opset=28, fmod=fmod)


@pytest.mark.parametrize("exponent", [-1, -0.5, 0, 0.5, 0.75, 2, 3, 2.5])
def test_constant_exponent_keeps_special_values(exponent):
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL, np.full_like(SPECIAL, exponent))
    assert_same_signs("Pow", [SPECIAL, np.float32(exponent)], expected, form="symbolic")


@pytest.mark.parametrize("form", ["constant", "runtime"])
def test_integer_powers_are_exact(form):
    x = np.array([3, -3, 1, -1, 0])
    check_node("Pow", [x, np.int32(39)], form=form, expect=[x**39])
    check_node("Pow", [x[:4], np.int64(-3)], form=form, expect=[np.array([0, 0, 1, -1])])


def test_zero_to_a_negative_power_is_an_error():
    model, feeds = node_model("Pow", [np.array([0]), np.array([-1])])
    with pytest.raises(OnnxError, match="negative power"):
        plain(model)(feeds)


def test_rounding_ties_go_to_even():
    x = np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5, 8388609], np.float32)
    assert_same_signs("Round", [x], np.rint(x))


@pytest.mark.parametrize(
    "op, opset, function", [("Sub", 1, np.subtract), ("Less", 6, np.less), ("Div", 6, np.divide)]
)
def test_broadcast_from_an_axis(op, opset, function):
    a, b = random(2, 3, 4, 3), random(3, 4)
    expect = [function(a, b[..., None])]
    check_node(op, [a, b], opset=opset, form="symbolic", broadcast=1, axis=1, expect=expect)


def test_old_operators_broadcast_only_when_asked():
    with pytest.raises(OnnxError, match="broadcast"):
        plain(node_model("Add", [random(2, 3), random(3)], opset=6)[0])


def test_first_opset_keeps_its_own_defaults():
    expect = [np.float32([-1.6732 * 1.0507])]
    x = np.float32([-50])
    check_node("Selu", [x], opset=1, consumed_inputs=[0], expect=expect, rtol=1e-6, atol=0)


def test_nan_survives_comparison_with_itself():
    model = parse("""(float[n] x) => (bool[n] a, bool[n] b, bool[n] c, float[n] d, float[n] e)
        <float one = {1}> { a = Equal(x, x) b = LessOrEqual(x, x) l = Less(x, one) c = Not(l)
        d = Sub(x, x) e = Div(x, x) }""")
    check(model, {"x": SPECIAL})


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_out_of_range(direction):
    x, y = np.int32([[-5], [5]]), np.int32([-1, 0, 31, 32, 100])
    check_node("BitShift", [x, y], opset=28, direction=direction, witness=reference)
