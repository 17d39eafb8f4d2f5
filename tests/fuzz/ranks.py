"""Models whose values have ranks that depend on the feeds, made the ways that exporters do."""

import onnx

from fuzz.sketch import Sketch


def varying(random):
    shapes = {
        name: [random.choice(["a", "b", "c", "a", 1, 2]) for _ in range(random.randint(1, 3))]
        for name in "xy"
    }
    s = Sketch(random, random.choice([13, 16, 21]), shapes, (1, 1, 1, 2, 2, 3), runs=8)
    values = [*shapes]
    for step in [s.pick(*_MAKERS), *(s.pick(*_MAKERS, *_READERS) for _ in range(s.pick(2, 3, 5)))]:
        x = values[-1] if s.chance(0.75) else s.pick(*values)
        values += filter(None, [s.attempt(step, x, s.pick(*values))])
    return s.finish()


def _graph(s, text):
    """A subgraph in which `$` makes names its own."""
    return onnx.parser.parse_graph(text.replace("$", f"g{len(s.nodes)}_"))


def _if(s, condition, yes, no):
    branches = {
        f"{side}_branch": _graph(s, f"{side} () => (${side}) {{ ${side} = {call} }}")
        for side, call in (("then", yes), ("else", no))
    }
    return s.node("If", condition, **branches)


def _squeeze_if_one(s, x, _):
    axis = s.constant([s.pick(0, -1)])
    is_one = s.node("Equal", s.node("Gather", s.node("Shape", x), axis), s.constant([1]))
    return _if(s, is_one, f"Squeeze({x}, {axis})", f"Identity({x})")


def _batch_if_unbatched(s, x, other):
    rank = s.node("Size", s.node("Shape", s.pick(x, other)))
    test = s.node(s.pick("Equal", "Less"), rank, s.constant(s.pick(1, 2, 3)))
    return _if(s, test, f"Unsqueeze({x}, {s.constant([0])})", f"Identity({x})")


def _either(s, x, other):
    is_positive = s.node("Greater", s.node("ReduceMax", x, keepdims=0), s.constant(0.5, "f4"))
    return _if(s, is_positive, f"Neg({x})", f"Abs({other})")


def _squeeze(s, x, _):
    return s.node("Squeeze", x)


def _loop(s, x, other):
    step = s.pick(f"Add($v, {other})", f"Unsqueeze($v, {s.constant([0])})", "Squeeze($v)")
    body = f"""body (int64 $i, bool $go, float[] $v) => (bool $on, float[] $w) {{
        $on = Identity($go)  $w = {step} }}"""
    trips = s.node("Mod", s.node("Size", other), s.constant(3))
    return s.node("Loop", trips, s.constant(True, bool), x, body=_graph(s, body))


_MAKERS = [_squeeze_if_one, _squeeze_if_one, _batch_if_unbatched, _either, _squeeze, _loop]


def _flattened_after(s, x, _):
    leading = s.node("Slice", s.node("Shape", x), s.constant([0]), s.constant([s.pick(1, -1)]))
    return s.node("Reshape", x, s.node("Concat", leading, s.constant([-1]), axis=0))


def _summed(s, x, _):
    s.keep(lambda run: run[x].ndim)
    return s.node("ReduceSum", x, s.constant([-1]), keepdims=s.pick(0, 1))


_READERS = [
    _flattened_after,
    lambda s, x, _: s.node(s.pick("Relu", "Transpose", "Softmax", "Flatten"), x),
    lambda s, x, other: s.node(s.pick("Add", "Mul", "Max", "MatMul"), x, other),
    lambda s, x, other: s.node("Concat", x, other, x, axis=s.pick(0, -1)),
    lambda s, x, other: s.node("Expand", x, s.node("Shape", other)),
    lambda s, x, _: s.node("Unsqueeze", x, s.constant([s.pick(0, 1, -1)])),
    lambda s, x, _: s.node("Gather", x, s.constant(0), axis=s.pick(0, 1, -1)),
    _summed,
    lambda s, x, _: s.node("ConstantOfShape", s.node("Shape", x)),
]
