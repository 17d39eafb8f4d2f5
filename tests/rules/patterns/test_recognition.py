"""Spelled-out operators are recognized and keep their results. Near misses are left alone."""

import re

import numpy as np
import pytest
from onnx import numpy_helper
from tvm.relax import dpl

from relax_onnx import Session, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline, Rule, is_onnx, rule
from relax_onnx_passes.rewrite.history import recording
from support import assert_same, check, ort, parse, plain, random, tuned

NUMBERS = {
    **{"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "eps": 1e-3, "minus_half": -0.5},
    **{"root": 2**0.5, "inverse_root": 0.5**0.5, "outer": (2 / np.pi) ** 0.5, "inner": 0.044715},
    **{"nearly_root": 1.41, "deep_half": [[[[0.5]]]], "halves": [0.5] * 8},
    **{"g": random(8), "b": random(8, seed=1), "plane": random(3, 8), "column": random(3, 1)},
}
INTEGERS = {"last": [-1], "middle": [1], "both": [1, 2], "at_2": [2], "at_1": [1]}


def model_of(body, inputs="T[n, 3, 8] x", dtype="float32", opset=18, outputs="y", **integers):
    graph = f"({inputs}) => ({outputs}) {{ {body} }}"
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    model, words = parse(graph.replace("T[", f"{name}["), opset), re.findall(r"\w+", body)
    for values, kind in ((NUMBERS, dtype), ({**INTEGERS, **integers}, np.int64)):
        arrays = {name: np.array(values[name], kind) for name in values if name in words}
        model.graph.initializer.extend(map(numpy_helper.from_array, arrays.values(), arrays))
    return model


def recognized(model, rules=()):
    """What each node was last recognized as."""
    with recording() as history:
        OnnxSemanticsPipeline(rules=rules)(from_onnx(model))
    found = ((node, re.match(r"spelled_out_(\w+)", name)) for node, name in history)
    return {node.split("'")[1]: name[1] for node, name in found if name}


ERF = "a = Div(x, root)  e = Erf(a)  f = Add(e, one)  h = Mul(x, f)  y = Mul(h, half)"
TANH = """c = Pow(x, three)  k = Mul(c, inner)  s = Add(x, k)  a = Mul(s, outer)  e = Tanh(a)
    f = Add(e, one)  h = Mul(x, half)  y = Mul(h, f)"""
SILU = "e = Sigmoid(x)  y = Mul(x, e)"
MOMENTS = """m = ReduceMean(x, last)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean(s, last)
    p = Add(v, eps)  r = Sqrt(p)"""
LAYER_NORM = f"{MOMENTS}  z = Div(d, r)  w = Mul(z, g)  y = Add(w, b)"
RMS_NORM = """s = Pow(x, two)  v = ReduceMean(s, last)  p = Add(v, eps)  r = Sqrt(p)
    i = Div(one, r)  z = Mul(x, i)  y = Mul(g, z)"""

FORMS = [
    ("gelu", ERF, {}),
    ("gelu", ERF, {"dtype": "float16"}),
    (
        "gelu",
        "a = Mul(inverse_root, x)  e = Erf(a)  f = Add(one, e)  h = Mul(half, x)  y = Mul(f, h)",
        {},
    ),
    ("gelu_tanh", TANH, {}),
    ("gelu_tanh", TANH, {"dtype": "float16"}),
    (
        "gelu_tanh",
        """j = Mul(inner, x)  c = Mul(x, j)  k = Mul(x, c)  s = Add(x, k)  a = Mul(outer, s)
        e = Tanh(a)  f = Add(one, e)  h = Mul(half, f)  y = Mul(x, h)""",
        {},
    ),
    (
        "gelu_tanh",
        """j = Mul(inner, x)  c = Mul(j, x)  k = Add(one, c)  s = Mul(outer, x)  a = Mul(s, k)
        e = Tanh(a)  f = Add(one, e)  h = Mul(x, half)  y = Mul(h, f)""",
        {},
    ),
    ("swish", SILU, {}),
    ("swish", "a = Mul(x, root)  e = Sigmoid(a)  y = Mul(e, x)", {}),
    ("layer_norm", LAYER_NORM, {}),
    ("layer_norm", LAYER_NORM, {"dtype": "float16"}),
    ("layer_norm", LAYER_NORM, {"dtype": "float64"}),
    ("layer_norm", re.sub(r"\((\w), last\)", r"<axes = [2]>(\1)", LAYER_NORM), {"opset": 11}),
    (
        "layer_norm",
        LAYER_NORM.replace("last", "both").replace("g)", "plane)").replace("b)", "plane)"),
        {},
    ),
    ("layer_norm", f"{MOMENTS}  y = Div(d, r)", {}),
    (
        "layer_norm",
        """m = GlobalAveragePool(x)  n = Identity(m)  d = Sub(x, n)  s = Mul(d, d)
        v = GlobalAveragePool(s)  p = Add(v, eps)  r = Sqrt(p)  i = Reciprocal(r)  k = Mul(i, g)
        u = Mul(x, k)  w = Mul(m, k)  o = Sub(b, w)  y = Add(u, o)""",
        {},
    ),
    ("rms_norm", RMS_NORM, {}),
    (
        "rms_norm",
        """s = Mul(x, x)  v = ReduceMean(s, last)  p = Add(v, eps)  i = Pow(p, minus_half)
        y = Mul(x, i)""",
        {},
    ),
    (
        "rms_norm",
        """f = Cast<to = 1>(x)  s = Pow(f, two)  v = ReduceMean(s, last)  e = Cast<to = 1>(eps)
        p = Add(v, e)  r = Sqrt(p)  i = Reciprocal(r)  z = Mul(f, i)  h = Cast<to = 10>(z)
        y = Mul(g, h)""",
        {"dtype": "float16"},
    ),
]
TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}


@pytest.mark.parametrize("name, body, options", FORMS, ids=[name for name, *_ in FORMS])
def test_forms(name, body, options):
    model, dtype = model_of(body, **options), options.get("dtype", "float32")
    assert recognized(model)["y"] == name
    tolerance = TOLERANCES[dtype]
    feeds = {"x": random(2, 3, 8, dtype=dtype) * 2}
    check(model, feeds, paths=[plain], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "body, old, new",
    [
        (ERF, "root", "nearly_root"),
        (ERF, "Div", "Mul"),
        (ERF, "one", "two"),
        (ERF, "half", "deep_half"),
        (ERF, "half", "halves"),
        (ERF, "Mul(x, f)", "Mul(a, f)"),
        (TANH, "three", "two"),
        (TANH, "inner", "eps"),
        (TANH, "Add(x, k)", "Sub(x, k)"),
        (SILU, "y = Mul(x", "o = Neg(x)  y = Mul(o"),
        (LAYER_NORM, "two", "three"),
        (LAYER_NORM, "last", "middle"),
        (LAYER_NORM, "(x, last)", "(x, both)"),
        (LAYER_NORM, "(s, last)", "(s, both)"),
        (LAYER_NORM, "Sub(x, m)", "Sub(m, x)"),
        (LAYER_NORM, "Div(d, r)", "Div(x, r)"),
        (LAYER_NORM, "eps", "halves"),
        (LAYER_NORM, "eps", "deep_half"),
        (LAYER_NORM, "g)", "column)"),
        (RMS_NORM, "last", "middle"),
        (RMS_NORM, "one", "two"),
        (RMS_NORM, "s = Pow(x", "o = Neg(x)  s = Pow(o"),
    ],
)
def test_near_misses(body, old, new):
    changed = body.replace(old, new)
    assert changed != body
    assert "y" not in recognized(model_of(changed))


@pytest.mark.parametrize("body", [ERF, SILU, LAYER_NORM, RMS_NORM])
def test_bfloat16(body):
    model = model_of(body, dtype="bfloat16")
    assert "y" in recognized(model)
    x = random(2, 3, 8, dtype="bfloat16")
    (y,) = tuned(model)({"x": x})
    assert y.dtype == x.dtype
    assert_same([np.float32(y)], ort(model_of(body), {"x": np.float32(x)}), rtol=0.02, atol=0.02)


def test_a_mean_that_drops_its_axis_is_another_formula():
    body = RMS_NORM.replace("ReduceMean", "ReduceMean<keepdims = 0>")
    assert not recognized(model_of(body, "T[8, 8] x"))


def test_inner_values_that_are_outputs_stay_right():
    model = model_of(LAYER_NORM, outputs="y, m, d, z")
    assert recognized(model)["y"] == "layer_norm"
    check(model, {"x": random(2, 3, 8)}, atol=1e-5)


@pytest.mark.parametrize(
    "own",
    [rule("Sigmoid")(lambda x: -x), Rule(is_onnx("Sigmoid"), lambda match: -match.inputs()[0])],
)
def test_a_user_s_rule_is_not_swallowed(own):
    x = random(2, 3, 8)
    assert_same(Session(model_of(SILU), rules=[own]).run(None, {"x": x}), [-x * x])


class TestAttention:
    INPUTS = "T[n, 4, s, 8] q, T[n, 4, t, 8] k, T[n, 4, t, 8] v, T[n, 1, s, t] mask"
    GROUPED = "T[2, 4, s, 8] q, T[2, 2, 5, 8] k0, T[2, 2, 5, 8] v0, T[2, 1, s, 5] mask"
    PLAIN = """kt = Transpose<perm = [0, 1, 3, 2]>(k)  r = MatMul(q, kt)  c = Div(r, root)
        m = Add(c, mask)  p = Softmax(m)  y = MatMul(p, v)"""
    TORCH = """kt = Transpose<perm = [0, 1, 3, 2]>(k)  a = Mul(q, half)  c = Mul(kt, half)
        r = MatMul(a, c)  m = Add(r, mask)  p = Softmax(m)  bad = IsNaN(p)
        w = Where(bad, zero, p)  y = MatMul(w, v)"""

    @staticmethod
    def feeds(model, **sizes):
        sizes = {"n": 2, "s": 3, "t": 5, "o": 2, **sizes}
        feeds = {}
        for seed, value in enumerate(model.graph.input):
            ty = value.type.tensor_type
            shape = [sizes.get(d.dim_param, d.dim_value) for d in ty.shape.dim]
            feeds[value.name] = random(
                *shape, seed=seed, dtype="f2" if ty.elem_type == 10 else "f4"
            )
        return feeds

    def check(self, body, inputs, *sizes, atol=1e-5, **options):
        model = model_of(body, inputs, **options)
        assert recognized(model) == {"y": "attention"}
        check(model, *(self.feeds(model, **s) for s in sizes or [{}]), paths=[tuned], atol=atol)

    def test_a_scale_and_a_mask(self):
        self.check(self.PLAIN, self.INPUTS, {}, {"s": 1}, {"t": 1})

    def test_half_precision_with_a_wide_softmax(self):
        wide = "f = Cast<to = 1>(m)  e = Softmax(f)  p = Cast<to = 10>(e)"
        self.check(
            self.PLAIN.replace("p = Softmax(m)", wide), self.INPUTS, dtype="float16", atol=4e-3
        )

    def test_a_cap_and_two_biases(self):
        more = "d = Div(c, two)  e = Tanh(d)  f = Mul(e, two)  h = Add(f, column)  m = Add(mask, h)"
        self.check(self.PLAIN.replace("m = Add(c, mask)", more), self.INPUTS)

    def test_rows_that_see_nothing(self):
        for body in (self.TORCH, self.PLAIN):
            model = model_of(body, self.INPUTS)
            assert recognized(model) == {"y": "attention"}
            feeds = self.feeds(model)
            feeds["mask"][0, 0, 1] = feeds["mask"][1, 0, :, 2:] = -np.inf
            check(model, feeds, atol=1e-5)

    def test_scores_beyond_the_range_of_exp(self):
        model = model_of(self.TORCH, self.INPUTS)
        run = tuned(model)
        for sizes in ({"s": 1, "t": 70}, {"s": 40, "t": 70}):
            for shift in (200, -200):
                feeds = self.feeds(model, **sizes)
                feeds["mask"] += shift
                assert_same(run(feeds), ort(model, feeds), atol=1e-4)

    def test_keys_transposed_with_the_batch_folded(self):
        folded = "f = Reshape(k, flat)  e = Transpose<perm = [0, 2, 1]>(f)  kt = Reshape(e, back)"
        body = self.TORCH.replace("kt = Transpose<perm = [0, 1, 3, 2]>(k)", folded)
        inputs = self.INPUTS.replace("n,", "2,").replace(" t", " 5")
        for flat in ([8, 5, 8], [8, 8, 5], [4, 10, 8]):  # only the first is a transposition
            self.check(body, inputs, flat=flat, back=[2, 4, 8, 5])

    @pytest.mark.parametrize("axis, groups", [("at_2", 2), ("at_1", 4)], ids=["repeated", "tiled"])
    def test_grouped_heads(self, axis, groups):
        repeat = "{0}1 = Unsqueeze({0}0, {1}) {0}2 = Expand({0}1, copies) {0} = Reshape({0}2, all)"
        body = " ".join([repeat.format("k", axis), repeat.format("v", axis), self.TORCH])
        shapes = {"copies": [2, 2, 2, 5, 8], "all": [2, 4, 5, 8]}
        self.check(body, self.GROUPED, **shapes)
        seen = []
        look = Rule(dpl.is_op("exact.attention")(varg_default_wildcard=True), seen.append)
        recognized(model_of(body, self.GROUPED, **shapes), [look])
        assert int(seen[0].root.args[1].ty.shape[1]) == groups

    @pytest.mark.parametrize(
        "inputs, order",
        [
            ("T[n, s, 8] q, T[n, t, 8] k, T[n, t, 8] v, T[n, 1, t] mask", "[0, 2, 1]"),
            ("T[s, 8] q, T[t, 8] k, T[t, 6] v, T[t] mask", "[1, 0]"),
            ("T[n, 4, s, 8] q, T[1, t, 1, 8] k, T[n, 1, t, 8] v, T[s, t] mask", "[0, 2, 3, 1]"),
        ],
        ids=["rank 3", "rank 2", "broadcast keys"],
    )
    def test_other_shapes(self, inputs, order):
        self.check(self.PLAIN.replace("[0, 1, 3, 2]", order), inputs)

    def test_a_mask_that_stretches_the_scores(self):
        self.check(self.PLAIN, self.INPUTS.replace("T[n, 1", "T[o, 1"), {"n": 1}, {"o": 1}, {})

    @pytest.mark.parametrize(
        "body, options",
        [
            (PLAIN.replace("Softmax", "Softmax<axis = 2>"), {}),
            (PLAIN, {"opset": 11}),  # where the default axis is 1
            (PLAIN, {"outputs": "y, p"}),
            (PLAIN.replace("Div(r, root)", "Div(root, r)"), {}),
            (PLAIN.replace("Div(r, root)", "Div(r, zero)"), {}),
            (PLAIN.replace("Div(r, root)", "Div(r, column)"), {}),
            (
                PLAIN.replace(
                    "p = Softmax(m)", "f = Cast<to=10>(m) e = Softmax(f) p = Cast<to=1>(e)"
                ),
                {},
            ),
            (
                PLAIN.replace(
                    "m = Add(c", "d = Div(c, two) e = Tanh(d) f = Mul(e, three) m = Add(f"
                ),
                {},
            ),
            (TORCH.replace("zero", "one"), {}),
            (TORCH.replace("IsNaN(p)", "IsNaN(m)"), {}),
        ],
    )
    def test_near_misses(self, body, options):
        assert not recognized(model_of(body, self.INPUTS, **options))
