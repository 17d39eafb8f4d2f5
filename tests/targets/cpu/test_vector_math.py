import math

import numpy as np
import pytest

from relax_onnx import Session
from support import parse

# Every 4,099th bit pattern: all exponents, subnormals and NaNs among them.
PATTERNS = np.arange(0, 1 << 32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)
EDGES = np.array([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.0], np.float32)
WITNESSES = {"Exp": np.exp, "Log": np.log, "Erf": np.vectorize(math.erf), "Tanh": np.tanh}
WITNESSES |= {"Sin": np.sin, "Cos": np.cos}


@pytest.mark.parametrize(
    "op, ulps", [("Exp", 2), ("Log", 2), ("Erf", 2), ("Tanh", 6), ("Sin", 1), ("Cos", 1)]
)
def test_error_in_units_of_the_last_place(op, ulps):
    x = np.concatenate([EDGES, PATTERNS, np.linspace(-10, 10, 100_001, dtype=np.float32)])
    (actual,) = Session(parse(f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}")).run(
        None, {"x": x}
    )
    with np.errstate(all="ignore"):
        exact = WITNESSES[op](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    error = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= ulps


@pytest.mark.parametrize("op", ["Exp", "Tanh"])
def test_error_in_float64(op):
    with np.errstate(all="ignore"):
        x = np.concatenate([EDGES, PATTERNS[::16], np.linspace(-750, 750, 30_001), [5e-324]])
        expected = WITNESSES[op](x)
    model = parse(f"(double[N] x) => (double[N] y) {{ y = {op}(x) }}")
    (actual,) = Session(model).run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, rtol=1e-15, atol=5e-324)
    np.testing.assert_array_equal(np.signbit(actual[:2]), np.signbit(expected[:2]))


def test_gelu_keeps_its_tails():
    x = np.concatenate([EDGES, PATTERNS, np.linspace(-10, 10, 100_001, dtype=np.float32)])
    (actual,) = Session(parse("(float[N] x) => (float[N] y) { y = Gelu(x) }")).run(None, {"x": x})
    with np.errstate(all="ignore"):
        exact = x * np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2)) / 2
    # The formula as written, with 1 + erf(x) in float32, is off by up to 1e-7 too.
    np.testing.assert_allclose(actual[x >= -1], exact[x >= -1], rtol=5e-7, atol=2e-45)
    np.testing.assert_allclose(actual[~(x >= -1)], exact[~(x >= -1)], rtol=0, atol=1e-7)


def test_the_tanh_form_of_gelu_keeps_its_tails():
    x = np.concatenate([EDGES, PATTERNS, np.linspace(-12, 12, 100_001, dtype=np.float32)])
    model = parse('(float[N] x) => (float[N] y) { y = Gelu<approximate="tanh">(x) }')
    (actual,) = Session(model).run(None, {"x": x})
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        exact = wide * (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))) / 2
    np.testing.assert_allclose(actual[x >= -1], exact[x >= -1], rtol=5e-7, atol=2e-45)
    np.testing.assert_allclose(actual[~(x >= -1)], exact[~(x >= -1)], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "nodes, power", [("y = Sigmoid(x)", 0), ("s = Sigmoid(x) y = Mul(x, s)", 1)]
)
def test_logistic_keeps_its_digits(nodes, power):
    x = np.concatenate([EDGES, PATTERNS, np.linspace(-100, 100, 100_001, dtype=np.float32)])
    (actual,) = Session(parse(f"(float[N] x) => (float[N] y) {{ {nodes} }}")).run(None, {"x": x})
    with np.errstate(all="ignore"):
        exact = x.astype(np.float64) ** power / (1 + np.exp(-x.astype(np.float64)))
    # As written, the formula gives 0 once exp(-x) overflows.
    np.testing.assert_allclose(actual[~(x < -88)], exact[~(x < -88)], rtol=3e-7, atol=2e-45)
    np.testing.assert_allclose(actual[x < -88], exact[x < -88], rtol=0, atol=1e-36)
