import numpy as np
import pytest

from support import check, check_node, parse, random, reference

MAGNITUDES = [0, 1e-30, 1e-8, 1e-3, 0.12, 0.13, 0.24, 0.26, 0.9, 1, 1.5, 15, 30, 80, 1e20, np.inf]
FUNCTIONS = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "HardSigmoid": lambda x: np.clip(np.float32(0.2) * x + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, np.float32(0.01) * x, x),
}


@pytest.mark.parametrize("type_name, dtype", [("float", np.float32), ("double", np.float64)])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_accurate_over_the_whole_range(op, type_name, dtype):
    x = np.array([np.nan, *MAGNITUDES, *np.negative(MAGNITUDES)], dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](x.astype(np.longdouble)).astype(dtype)
    model = parse(f"({type_name}[n] x) => ({type_name}[n] y) {{ y = {op}(x) }}", opset=29)
    check(model, {"x": x}, witness=lambda *_: [expected], rtol=16 * np.finfo(dtype).eps, atol=0)


def test_old_prelu_has_a_slope_for_each_channel():
    x, slope = random(2, 3, 3), random(3)
    expect = [np.where(x < 0, x * slope[:, None], x)]
    check_node("PRelu", [x, slope], opset=6, form="symbolic", expect=expect)
    check_node("PRelu", [x, slope], opset=16, form="symbolic")


@pytest.mark.parametrize("bias", [1.0, 1.5])
def test_shrink_of_integers(bias):
    check_node("Shrink", [np.arange(-4, 5, dtype=np.int32)], bias=bias, lambd=1.5)


def test_activations_of_a_scalar():
    check_node("Softplus", [np.float32(-3)], witness=reference)
    check_node("Tanh", [np.float16(0.01)], witness=reference, rtol=1e-3)


@pytest.mark.parametrize(
    "body, factor",
    [
        ("y = Sigmoid(x)", lambda x: 1),
        ("s = Sigmoid(x)  y = Mul(x, s)", lambda x: x),
        ("p = MatMul(x, one)  y = Sigmoid(p)", lambda x: 1),
    ],
)
def test_small_sigmoids_keep_their_digits(body, factor):
    """Down to the smallest normal number: an absolute tolerance would pass a result of 0."""
    x = np.linspace(-87, -5, 165, dtype=np.float32).reshape(-1, 1)
    expected = np.float32(factor(x) * FUNCTIONS["Sigmoid"](np.float64(x)))
    model = parse(f"(float[n, 1] x) => (y) <float[1, 1] one = {{1}}> {{ {body} }}")
    check(model, {"x": x}, witness=lambda *_: [expected], rtol=2e-6, atol=0)
