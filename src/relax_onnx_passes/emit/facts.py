"""What is known about one function's symbolic dims."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import tirx

from relax_onnx_passes.emit.labels import Labels
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

MAX_DIM = 1 << 40  # lets the analyzer drop clamps, and leaves products room in an int64
_LARGE_DIM = 1 << 12
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


class Facts:
    def __init__(self, outer: Facts | None = None) -> None:
        self._analyzer = tvm.sym.Analyzer()
        self._simplified: dict[object, Scalar] = {}
        self._bounds: dict[tirx.Var, tuple[int, int]] = {}
        self._ranks: dict[object, int] = outer._ranks if outer else {}
        self.labels: Labels = outer.labels if outer else Labels()
        # For a dim that selects among a few cases, the values that it can still have.
        self.cases: dict[object, frozenset[int]] = {}
        self.selectors: dict[object, Dim] = {}  # for a truth value in a tensor, the dim that is it
        # For a dim that a broadcast made, the dims that went into it; and the reverse.
        self.sources: dict[object, frozenset[object]] = {}
        self.broadcasts: dict[frozenset[object], Dim] = {}
        if outer:
            self.learn(outer)

    def learn(self, other: Facts) -> None:
        """Take over what `other` knows."""
        self.cases |= other.cases
        self.selectors |= other.selectors
        self.sources |= other.sources
        self.broadcasts |= other.broadcasts
        for symbol, (low, high) in other._bounds.items():
            self.bound(symbol, low, high)

    def defines(self, value: Scalar) -> bool:
        return all(map(self.knows, sc.free_symbols(value)))

    def knows(self, symbol: tirx.Var) -> bool:
        return symbol in self._bounds

    def bound(self, symbol: tirx.Var, low: int = 0, high: int = MAX_DIM) -> None:
        old_low, old_high = self._bounds.get(symbol, (low, high))
        self._bounds[symbol] = max(low, old_low), min(high, old_high)
        self._analyzer.update(symbol, tvm.sym.ConstIntBound(*self._bounds[symbol]), override=True)
        self._simplified.clear()

    def assume(self, condition: Scalar) -> None:
        """Learn from a run-time check which dims it keeps from being 0."""
        for symbol in sc.free_symbols(condition):
            low, high = self._bounds.get(symbol, (0, 0))
            if low == 0 < high and self.simplify(_at_zero(condition, symbol)) is False:
                self.bound(symbol, 1, high)

    def simplify(self, value: Scalar) -> Scalar:
        """A Python number where the value is constant, else its simplest form."""
        if not sc.is_symbolic(value):
            return value.item() if hasattr(value, "item") else value
        if isinstance(value, tirx.IntImm):
            return bool(value.value) if sc.dtype_of(value) == "bool" else value.value
        if isinstance(value, tirx.FloatImm):
            return value.value
        if isinstance(value, tirx.Var) or sc.dtype_of(value).startswith("float"):
            return value
        key = sc.key(value)
        if key not in self._simplified:
            simple = self._analyzer.simplify(value)
            self._simplified[key] = (
                self.simplify(simple) if _is_number(simple) else self._with_safe_divisors(simple)
            )
        return self._simplified[key]

    def _with_safe_divisors(self, expr: tvm.ir.Expr) -> tvm.ir.Expr:
        """Dims are evaluated before checks, so a divisor cannot rely on what a check assures."""

        def guard(division: tvm.ir.Expr) -> tvm.ir.Expr:
            a, b = division.a, division.b
            if _is_number(b) or sc.dtype_of(b).startswith("float"):
                return division
            is_floored = isinstance(b, tirx.Max) and _is_number(b.b) and b.b.value > 0
            if is_floored or not self._analyzer.can_prove(sc.not_equal(b, 0)):
                return division  # so it still has the guard that its rule gave it
            return type(division)(a, sc.select(sc.equal(b, 0), 1, b))

        return tvm_ffi.structural_map(expr, [(kind, guard) for kind in _DIVISIONS])

    def provable(self, condition: Scalar) -> bool:
        simple = self.simplify(condition)
        return bool(self._analyzer.can_prove(simple) if sc.is_symbolic(simple) else simple)

    def range(self, value: Dim, elements: int | None = None) -> tuple[int, int]:
        """Bounds of `value`; with `elements`, for equal dims that multiply to at most that."""
        if not sc.is_symbolic(value):
            return value, value
        analyzer = self._analyzer
        if elements and (symbols := sc.free_symbols(value)):
            analyzer = self._supposing(symbols, 0, int(elements ** (1 / len(symbols))))
        bounds = analyzer.const_int_bound(value)
        return bounds.min_value, bounds.max_value

    def is_usually_positive(self, value: Dim) -> bool:
        """Whether only a small dim can make `value` zero."""
        if isinstance(value, tirx.Var):
            return True
        analyzer = self._supposing(sc.free_symbols(value), _LARGE_DIM, MAX_DIM)
        return bool(analyzer.const_int_bound(value).min_value > 0)

    def _supposing(self, symbols: list[tirx.Var], low: int, high: int) -> tvm.sym.Analyzer:
        """An analyzer for which `symbols` are as near to these bounds as their own allow."""
        analyzer = tvm.sym.Analyzer()
        for symbol in symbols:
            own = self._bounds.get(symbol, (0, MAX_DIM))
            analyzer.update(
                symbol, tvm.sym.ConstIntBound(*(sc.clamp(x, *own) for x in (low, high)))
            )
        return analyzer

    def rank(self, value: Dim) -> int:
        """An arbitrary but fixed order of expressions."""
        return self._ranks.setdefault(sc.key(value), len(self._ranks))


def _at_zero(expr: tvm.ir.Expr, symbol: tirx.Var) -> tvm.ir.Expr:
    zero = sc.as_expr(0, sc.dtype_of(symbol))
    return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda v: zero if v.same_as(symbol) else v))


def _is_number(expr: tvm.ir.Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm)
