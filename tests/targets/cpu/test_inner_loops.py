"""Loops that run as one kernel, and those that must not."""

import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline, OptimizeForCPU
from support import assert_same, build, check, ort, parse, random, tuned


def loop(body):
    return parse(f"""(int64 m, float[n,3] x, float[3] a, float[3] b) => (p, q, ys)
        <bool yes = {{1}}> {{
        p, q, ys = Loop(m, yes, a, b) <body = g (int64 i, bool go, u, v) => (bool on, s, t, y) {{
            on = Identity(go)  [pick] row = Gather(x, i)  {body} }}>
    }}""")


def feeds(trips, rows=5):
    return {"m": np.array(trips), "x": random(rows, 3), "a": random(3), "b": random(3, seed=1)}


def optimized(model):
    return OptimizeForCPU()(OnnxSemanticsPipeline()(from_onnx(model)))


def is_one_kernel(model):
    return not any(name.name_hint.startswith("trip") for name in optimized(model).functions)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("s = Add(v, row)  t = Mul(u, s)  y = Identity(u)", True),
        ("s = Identity(row)  t = Identity(v)  y = Softmax(u)", True),
        ("s = Identity(b)  e = Softmax(u)  t = Softmax(e)  y = Mul(x, t)", True),
        ("s = Identity(v)  t = Identity(u)  y = Add(u, row)", False),
        ("s = Concat<axis=0>(u, row)  t = Identity(v)  y = Neg(row)", False),
    ],
)
def test_state_and_outputs(body, expected):
    model = loop(body)
    assert is_one_kernel(model) == expected
    check(model, feeds(1), feeds(4), paths=[tuned])


def test_a_check_fails_on_its_trip_and_plain_compilation_works():
    model = loop("s = Add(u, row)  t = Neg(v)  y = Abs(s)")
    with pytest.raises(OnnxError, match="Gather node 'pick'"):
        tuned(model)(feeds(6))
    assert_same(build(optimized(model))(*feeds(5).values()), ort(model, feeds(5)))


def test_a_loop_that_stops_itself():
    model = parse("""(float x) => (float y) <bool yes = {1}, float top = {1000}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float v) => (bool on, float w) {
            w = Add(v, v)  on = Less(w, top) }>
    }""")
    assert is_one_kernel(model)
    check(model, *({"x": np.array(x, "f4")} for x in (1e-9, 2000)), paths=[tuned])
