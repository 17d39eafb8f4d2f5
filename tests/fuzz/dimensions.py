"""Models that compute with dims, as exporters do and as they might, and use what comes out."""

import numpy as np
from onnx import helper

from fuzz.draft import require
from fuzz.sketch import Sketch

_SIZES = (0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 16, 21, 30)
_SMALL = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, -1, -1, -2, -3, -7)
_LARGE = (1000, 10**9 + 7, 2**31 - 1, -(2**31), 2**40, 2**61 + 1, 2**63 - 1, -(2**63))
_FRACTIONS = (0.5, 2, 2, 3, 7, 20, 0.7, 1.5, 0.1, 1 / 3, -2, -0.5, 0, 1, 2**24)


def arithmetic(random):
    shapes = {"x": ["a", random.choice(["b", "b", 6])], "y": [random.choice("ac")]}
    s = Sketch(random, random.choice([13, 14, 18, 21]), shapes, _SIZES)
    tensors, numbers = list(shapes), []
    for _ in range(s.pick(1, 2, 2, 3)):
        numbers.append(_dim(s, tensors[-1] if len(tensors) > 2 else s.pick(*tensors)))
        if s.chance(0.5):
            numbers.append(_dim(s, s.pick(*tensors)))
        for _ in range(s.pick(1, 2, 3, 4, 6)):
            numbers += filter(None, [s.attempt(s.pick(*_STEPS), numbers[-1], numbers)])
        for _ in range(4):
            if made := s.attempt(s.pick(*_USES), s.pick(*tensors), numbers[-1], numbers):
                tensors.append(made)
                break
    return s.finish()


def _dim(s, x):
    """Every number is a vector of one element."""
    shape = s.node("Shape", x)
    if s.chance(0.15):
        return s.node(s.pick("ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"), shape)
    return s.node("Gather", shape, s.constant([s.pick(0, -1)]))


def _as(s, dtype, n):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return n if s.dtype(n) == dtype else s.node("Cast", n, to=code)


def _partner(s, n, numbers):
    dtype = s.dtype(n)
    if s.chance(0.35):
        return _as(s, dtype, s.pick(*numbers))
    options = _FRACTIONS if dtype.kind == "f" else _LARGE if s.chance(0.12) else _SMALL
    return s.constant([s.pick(*options)], dtype)


def _binary(s, n, numbers):
    operands = [n, _partner(s, n, numbers)][:: s.pick(1, 1, -1)]
    op = s.pick("Add", "Sub", "Sub", "Mul", "Mul", "Div", "Div", "Div", "Mod", "Mod", "Min", "Max")
    fmod = {"fmod": int(s.dtype(n).kind == "f" or s.chance(0.3))} if op == "Mod" else {}
    return s.node(op, *operands, **fmod)


def _unary(s, n, _):
    rounding = ["Floor", "Ceil", "Round", "Sqrt"] * 2 if s.dtype(n).kind == "f" else []
    return s.node(s.pick("Neg", "Abs", "Sign", "Relu", *rounding), n)


def _cast(s, n, _):
    return _as(s, s.pick(*["int64", "int32", "float32"] * 3, "float64", "uint8", "int16"), n)


def _through_float(s, n, numbers):
    scaled = _binary(s, _as(s, "float32", n), numbers)
    return _as(s, "int64", _unary(s, scaled, numbers) if s.chance(0.4) else scaled)


def _test(s, n, numbers):
    op = s.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    test = s.node(op, n, _partner(s, n, numbers))
    if s.chance(0.25):
        return s.node(s.pick("And", "Or", "Xor", "Equal"), test, _as(s, bool, s.pick(*numbers)))
    return s.node("Not", test) if s.chance(0.2) else test


def _choice(s, n, numbers):
    test = _test(s, n, numbers)
    if s.chance(0.25):
        return _as(s, s.dtype(n), test)
    return s.node("Where", test, *[n, _partner(s, n, numbers)][:: s.pick(1, -1)])


def _padding(s, n, _):
    """What is missing to a multiple."""
    block = s.constant([s.pick(2, 3, 4, 7)], s.dtype(n))
    require(s.dtype(n).kind == "i")
    return s.node("Mod", s.node("Sub", block, s.node("Mod", n, block)), block)


_STEPS = [*[_binary] * 8, _unary, _cast, _cast, _through_float, _through_float, _choice, _padding]


def _modest(s, n):
    n = _as(s, "int64", n)
    s.keep(lambda run: -64 <= run[n].item() <= 64)
    return n


def _slice(s, x, n, numbers):
    other = s.constant([s.pick(0, 1, -1, 2**63 - 1)]) if s.chance(0.6) else s.pick(*numbers)
    ends = [_as(s, "int64", end) for end in [other, n][:: s.pick(1, -1)]]
    step = _modest(s, s.pick(*numbers)) if s.chance(0.15) else s.constant([s.pick(1, 1, 1, 2, -1)])
    # ONNX Runtime takes the largest integers for "to the end" even in a backward slice.
    s.keep(lambda run: run[step].item() > 0 or run[ends[1]].item() < 2**31 - 1)
    return s.node("Slice", x, *ends, s.constant([s.pick(0, -1)]), step)


def _range(s, _, n, numbers):
    _modest(s, n)
    start = _as(s, s.dtype(n), _modest(s, s.pick(*numbers))) if s.chance(0.3) else None
    start, delta = start or s.constant([0], s.dtype(n)), s.constant([s.pick(1, 2, -1)], s.dtype(n))
    return s.node("Range", *(s.node("Squeeze", x, s.constant([0])) for x in (start, n, delta)))


def _filled(s, x, n, _):
    zeros = s.node("ConstantOfShape", _modest(s, n))
    return s.node("Concat", _flat(s, x), zeros, axis=0) if s.chance(0.5) else zeros


def _flat(s, x):
    return _as(s, "float32", s.node("Reshape", x, s.constant([-1])))


def _reshape(s, x, n, _):
    sizes = [_modest(s, n), s.constant([-1])][:: s.pick(1, -1)]
    if s.chance(0.5):  # so that the size divides
        x = s.node("Tile", _flat(s, x), _modest(s, n))
    return s.node("Reshape", x, s.node("Concat", *sizes, axis=0))


def _expand(s, x, n, _):
    return s.node("Expand", _flat(s, x), s.node("Concat", _modest(s, n), s.constant([1]), axis=0))


def _pad(s, x, n, numbers):
    other = _modest(s, s.pick(*numbers)) if s.chance(0.3) else s.constant([s.pick(0, 1)])
    pads = s.node("Concat", *[_modest(s, n), other][:: s.pick(1, -1)], axis=0)
    return s.node("Pad", _flat(s, x), pads, mode=s.pick("constant", "constant", "edge"))


def _gather(s, x, n, _):
    return s.node("Gather", x, _as(s, "int64", n))


def _scale(s, x, n, _):
    return s.node(s.pick("Mul", "Add"), x, _as(s, s.dtype(x), n))


_USES = [
    _slice,
    _slice,
    _slice,
    _range,
    _filled,
    _reshape,
    _reshape,
    _expand,
    _pad,
    _gather,
    _scale,
]
