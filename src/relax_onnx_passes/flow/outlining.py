"""Moving what rules emit into a private function of its own.

Branches and loop bodies are functions, so that their checks run only when they do, and so that
TVM plans their memory apart from the caller's.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from relax_onnx_passes.emit.builder import Builder, current, substitute
from relax_onnx_passes.tir import scalar as sc


def opaque(count: int) -> relax.TupleType:
    """The type of a tuple of packed values."""
    return relax.TupleType([relax.AnyType()] * count)


def fields(var: relax.Var) -> list[relax.Var]:
    return [current().emit(relax.TupleGetItem(var, i)) for i in range(len(var.ty.fields))]


@dataclass(frozen=True)
class Closure:
    """A function, and its last argument: a tuple of the dims and values it reads from outside."""

    function: tvm.ir.GlobalVar
    captures: relax.Expr

    def call(self, *args: relax.Expr) -> relax.Call:
        return relax.Call(self.function, [*args, self.captures])


class Outline:
    """A function in the making, which may read the current builder's values and dims."""

    def __init__(self, params: Sequence[relax.Var] = ()) -> None:
        self._outer = current()
        self._params = list(params)
        self._builder = self._outer.branch(params)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Emit into the function. An error abandons it."""
        try:
            with self._builder.active():
                yield
        except Exception:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._builder.close_scopes()

    def absorb(self) -> None:
        """Make its bindings the current builder's own, in place of a function."""
        self._outer.absorb(self._builder)

    @property
    def has_effects(self) -> bool:
        return self._builder.has_effects

    def close(self, name: str, results: Callable[[], list[relax.Expr]]) -> Closure:
        """Add the function to the module. It returns an opaque tuple."""
        with self.active():
            packed = results()
            body = self._builder.finish(relax.Tuple(packed))
        own, read = set(self._params), relax.analysis.free_vars(body)
        free = [v for v in read if v not in own and not isinstance(v.ty, tvm.ir.PrimType)]
        symbols = self._outer_symbols(body, free)
        captures = relax.Tuple([relax.ShapeExpr(symbols), *free])
        param = relax.Var("captures", relax.AnyType())
        ty = relax.TupleType([relax.ShapeType(symbols), *(var.ty for var in free)])
        typed = relax.Var("captures", ty)
        copies = {var: relax.Var(var.name, var.ty) for var in free}
        prologue = [
            relax.MatchCast(typed, param, ty),
            *(
                relax.VarBinding(copy, relax.TupleGetItem(typed, position))
                for position, copy in enumerate(copies.values(), start=1)
            ),
        ]
        body = substitute(body, copies)
        function = relax.Function(
            [*self._params, param],
            relax.SeqExpr([relax.BindingBlock(prologue), *body.blocks], body.body),
            opaque(len(packed)),
            attrs=tvm.ir.DictAttrs({"relax.force_pure": True}),
        )
        module = self._outer.module
        function = relax.utils.copy_with_new_vars(module.normalize(function))
        return Closure(module.add_func(function, name), captures)

    def _outer_symbols(self, body: relax.SeqExpr, free: list[relax.Var]) -> list[tirx.Var]:
        found = sc.find([body, *(var.ty for var in free)], tirx.Var)
        return [var for var in dict.fromkeys(found) if self._outer.facts.knows(var)]


def branch(
    condition: relax.Expr, yes: Callable[[], relax.Expr], no: Callable[[], relax.Expr]
) -> relax.Var:
    """A `relax.If`. Its branches should call functions, and allocate nothing themselves."""
    bodies = []
    for result in (yes, no):
        with current().branch().active() as builder:
            bodies.append(builder.finish(result()))
    return current().emit_effect(relax.If(condition, *bodies))


def recursive(
    name: str,
    params: list[relax.Var],
    ty: tvm.ir.Type,
    result: Callable[[tvm.ir.GlobalVar], relax.Expr],
    attributes: dict[str, object],
) -> tvm.ir.GlobalVar:
    """Add a function that reads only `params`. `result` builds its body, given its own name."""
    module = current().module
    function = module.add_func(relax.Function.create_empty(params, ty), name)
    with Builder(module, params).active() as builder:
        module.update_func(
            function, builder.function(params, result(function)).with_attr(attributes)
        )
    return function
