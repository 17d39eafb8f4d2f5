"""What is decided only at run time: broadcasting of dynamic dims, and the checks."""

import numpy as np
import pytest

from relax_onnx import OnnxError
from support import assert_same, check, ort, parse, plain, random, tuned


@pytest.mark.parametrize(
    "declared, sizes",
    [
        (("n", "m"), [(3, 3), (1, 4), (4, 1), (1, 1), (0, 1), (1, 0)]),
        (("n", 4), [(4, 4), (1, 4)]),
    ],
)
def test_either_dynamic_dim_may_be_one(declared, sizes):
    model = parse(
        f"""(float[{declared[0]},2] a, float[{declared[1]},2] b) => (float[?,2] y, int64[2] s) {{
            difference = Sub (a, b)
            smaller = Less (a, b)
            y = Where (smaller, difference, b)
            s = Shape (y)
        }}"""
    )
    check(model, *({"a": random(n, 2), "b": random(m, 2, seed=1)} for n, m in sizes))


# One for each way in which a check is built: on dims, on elements, and on operands read as dims.
CHECKS = {
    "broadcast": ("float[m] b", "Add (a, b)", random(6), random(4)),
    "inner dims": ("float[m] b", "MatMul (a, b)", random(6), random(5)),
    "index above": ("int64[m] b", "Gather (a, b)", np.int64([5, -6]), np.int64([0, 6])),
    "index below": ("int64[m] b", "GatherElements (a, b)", np.int64([5]), np.int64([-7])),
    "element count": ("int64[2] b", "Reshape (a, b)", np.int64([2, -1]), np.int64([4, -1])),
    "negative size": ("int64[1] b", "Tile (a, b)", np.int64([2]), np.int64([-1])),
    "expansion": ("int64[1] b", "Expand (a, b)", np.int64([1]), np.int64([5])),
    "axis": ("int64 b", "CumSum (a, b)", np.array(-1), np.array(1)),
    "step": ("int64[1] b", "Slice (a, b, b, zero, b)", np.int64([1]), np.int64([0])),
    "divisor": ("int64[m] b", "Div (zero, b)", np.int64([3, 1]), np.int64([3, 0])),
}


@pytest.mark.parametrize("path", [plain, tuned])
@pytest.mark.parametrize("operand, call, good, bad", CHECKS.values(), ids=CHECKS)
def test_a_model_survives_a_failed_check(path, operand, call, good, bad):
    model = parse(
        f"(float[n] a, {operand}) => (y) <int64[1] zero = {{0}}> {{ [checked] y = {call} }}"
    )
    run, a = path(model), random(6)
    for _ in range(2):
        with pytest.raises(OnnxError, match="node 'checked'"):
            run({"a": a, "b": bad})
        assert_same(run({"a": a, "b": good}), ort(model, {"a": a, "b": good}))


MESSAGES = {
    "Add (doubled, b)": "the dimensions 12 and 5 do not broadcast",
    "MatMul (doubled, b)": "the inner dimensions differ: 12 and 5",
    "Reshape (doubled, length)": "cannot reshape float32[12] to [5]",
    "Squeeze (b, zero)": "axis 0 of float32[5] is not of size 1",
}


@pytest.mark.parametrize("path", [plain, tuned])
@pytest.mark.parametrize("call", MESSAGES)
def test_a_failed_check_gives_the_sizes(path, call):
    model = parse(f"""(float[n] a, float[m] b) => (y) <int64[1] zero = {{0}}> {{
        doubled = Concat <axis = 0> (a, a)  length = Shape (b)  y = {call} }}""")
    model.graph.node[-1].name = "größe ?1 [m] %s"
    with pytest.raises(OnnxError) as raised:
        path(model)({"a": random(6), "b": random(5)})
    assert f"node 'größe ?1 [m] %s': {MESSAGES[call]}" in str(raised.value)
