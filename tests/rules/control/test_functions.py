import numpy as np
import pytest

from relax_onnx import OnnxError
from support import check, parse, plain, random

X = random(2, 3)
HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def model_with(nodes, *functions):
    return parse(f"(float[n,3] x) => (y) {{ {nodes} }} {' '.join(functions)}", local=1)


def gives(model, expected):
    check(model, {"x": X}, witness=lambda *_: [expected], paths=[plain])


def leaky(x, alpha):
    return np.where(x < 0, x * np.float32(alpha), x)


@pytest.mark.parametrize(
    "declared, given, alpha",
    [
        ("slope: float = 0.5", "", 0.5),
        ("slope: float = 0.5", "<slope=3.0>", 3),
        ("slope", "", 0.01),
    ],
)
def test_an_attribute_comes_from_the_call_the_function_or_the_schema(declared, given, alpha):
    function = (
        f"{HEADER} Leak <{declared}> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"
    )
    gives(model_with(f"y = local.Leak{given}(x)", function), leaky(X, alpha))


def test_nested_functions_pass_attributes_on_and_keep_their_names_apart():
    inner = f"{HEADER} Inner <s> (y) => (x) {{ x = LeakyRelu<alpha: float = @s>(y) }}"
    outer = f"""{HEADER} Outer <t> (x) => (y) {{
        h = local.Inner<s: float = @t>(x)  y = local.Inner<s=2.0>(h) }}"""
    model = model_with("h = local.Outer<t=3.0>(x)  y = local.Outer<t=0.25>(h)", inner, outer)
    gives(model, leaky(X, 3))


def test_overloads():
    functions = (
        f"""<domain: "local", overload: "{name}", opset_import: ["": 21]>
        F (a) => (b) {{ b = {op}(a) }}"""
        for name, op in (("one", "Abs"), ("two", "Neg"))
    )
    gives(model_with("h = local.F:one(x)  y = local.F:two(h)", *functions), -abs(X))


def test_omitted_inputs_and_outputs():
    function = f"{HEADER} F (a, low, high) => (n, b) {{ n = Neg(a)  b = Clip(a, low, high) }}"
    nodes = 'top = Constant<value_float=0.5>()  "", y = local.F(x, "", top)'
    gives(model_with(nodes, function), np.minimum(X, 0.5))


def test_a_reference_inside_a_subgraph():
    function = f"""{HEADER} Repeat <times, slope> (a) => (b) {{
        m = Constant<value_int: int = @times>()
        b = Loop(m, "", a) <body = g (int64 i, bool go, v) => (on, w) {{
            on = Identity(go)  w = LeakyRelu<alpha: float = @slope>(v) }}>
    }}"""
    gives(model_with("y = local.Repeat<times=3, slope=2.0>(x)", function), leaky(X, 8))


def test_a_graph_passed_as_an_attribute_reads_the_caller_s_names():
    function = f"""{HEADER} When <then> (c, x) => (b) {{
        b = If(c) <then_branch: graph = @then, else_branch = e () => (r) {{ r = Identity(x) }}>
    }}"""
    nodes = """c = Constant<value = bool {{{}}}>()  minus = Neg(x)
        y = local.When<then = t () => (r) {{ r = Add(x, x) }}>(c, minus)"""
    gives(model_with(nodes.format(1), function), X + X)
    gives(model_with(nodes.format(0), function), -X)


def test_a_function_has_its_own_opset():
    function = '<domain: "local", opset_import: ["": 6]> F (a) => (b) { b = Clip<max=0.5>(a) }'
    gives(model_with("y = local.F(x)", function), np.minimum(X, 0.5))


def test_recursion_is_refused():
    with pytest.raises(OnnxError, match="'F' is recursive"):
        plain(model_with("y = local.F(x)", f"{HEADER} F (a) => (b) {{ b = local.F(a) }}"))


@pytest.mark.parametrize(
    "inputs, prologue",
    [
        ("u, low", ""),
        ("u, spare", "low = Constant<value_float=0.0>()"),
    ],
)
def test_a_subgraph_s_own_name_hides_an_omitted_input(inputs, prologue):
    function = f"""{HEADER} F (a, low) => (b) {{
        m = Constant<value_int=2>()  zero = Constant<value_float=0.0>()
        b, rest = Loop(m, "", a, zero) <body = g (int64 i, bool go, {inputs}) => (on, w, same) {{
            {prologue}  on = Identity(go)  w = Clip(u, low)  same = Identity(zero) }}>
    }}"""
    gives(model_with("y = local.F(x)", function), np.maximum(X, 0))


def test_a_tool_s_own_attribute_is_ignored():
    gives(model_with("y = Abs<__note=1>(x)"), abs(X))
