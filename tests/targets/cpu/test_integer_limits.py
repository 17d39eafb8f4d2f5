"""Fused integer arithmetic near the ends of its type, where TVM's own analysis would overflow."""

import numpy as np
import pytest

from support import check, parse

FORMULAS = {
    "a bound times a factor": "m = Min(x, top)  p = Mul(m, three)  y = Cast<to=1>(p)",
    "a clipped product": "c = Clip(x, three, top)  p = Mul(c, c)  y = Cast<to=1>(p)",
    "a quotient in a comparison": "q = Div(x, top)  y = LessOrEqual(q, three)",
    "a floor that wraps": "m = Max(x, many)  n = Cast<to=5>(m)  y = Neg(n)",
    "zero less the least": "z = Sub(x, x)  d = Sub(z, bottom)  y = Equal(d, x)",
}


@pytest.mark.parametrize("nodes", FORMULAS.values(), ids=FORMULAS)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_formula_with_huge_constants(nodes, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    constants = f"{dtype} top = {{{high}}}, {dtype} bottom = {{{low}}}, {dtype} three = {{3}}"
    constants += f", {dtype} many = {{40000}}"
    model = parse(f"({dtype}[N] x) => (y) <{constants}> {{ {nodes} }}")
    check(model, {"x": np.tile(np.array([0, 5, -7, high, low, high // 2, low // 3], dtype), 5)})
