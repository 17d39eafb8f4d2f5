import numpy as np
import pytest

from support import FORMS, check_node, reference

X = np.array([[np.nan, -np.inf, -7, -0.0], [0, 3, 9, np.inf]], np.float32)
NUMBERS = [
    "float16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("low, high", [(0, 6), (None, 6), (0, None), (None, None), (5, 1)])
def test_clip_with_input_bounds(form, low, high):
    bounds = [None if bound is None else np.float32(bound) for bound in (low, high)]
    expected = X if low is high is None else np.clip(X, *bounds)
    check_node("Clip", [X, *bounds], opset=11, form=form, expect=[expected])


@pytest.mark.parametrize("opset", [1, 6])
def test_clip_with_attribute_bounds(opset):
    check_node("Clip", [X], opset=opset, min=0.0, max=6.0, expect=[np.clip(X, 0, 6)])


def test_clip_ignores_a_nan_bound():
    check_node("Clip", [X, np.float32("nan"), np.float32(6)], expect=[np.minimum(X, 6)])


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_number_type(dtype):
    x = np.array([-3, 0, 2, 100]).astype(dtype)
    check_node("Clip", [x, x[1], x[2]], form="constant", witness=reference)
    check_node("Sign", [x], witness=reference)


@pytest.mark.parametrize("op", ["Sign", "Relu"])
def test_unary_keeps_nan(op):
    check_node(op, [X], form="symbolic", witness=reference)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("op", ["Max", "Min"])
def test_nan_in_any_operand_wins(op, form):
    check_node(op, [X, X[0, ::-1], np.float32(1)], form=form, witness=reference)
