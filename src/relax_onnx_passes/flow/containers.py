"""Sequences and optionals. An optional is a container of at most one element.

A container is a Python list of values while its length is known, and costs nothing. Otherwise it
is an `ffi.List` of packed values, which is never changed once it is built.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from tvm import relax, tirx

from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.builder import Builder, current
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.flow.forms import Form, Packed, form_of, join, read_size
from relax_onnx_passes.tensor.values import Value
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim


class Container(Packed):
    noun = "a container"

    def __init__(self, contents: Iterable[Value] | relax.Expr, element: Form | None = None) -> None:
        """`element` fits everything in a run-time list; None says that it is empty."""
        self._list = contents if isinstance(contents, relax.Expr) and element else None
        self._element = element
        self._items = [] if isinstance(contents, relax.Expr) else list(contents)

    @classmethod
    def copy_of(cls, array: relax.Expr, element: Form | None) -> Self:
        """The container for an `ffi.Array` or `ffi.List` that a caller passed."""
        return cls(_splice(array, 0, 0, relax.Tuple([])), element)

    def __repr__(self) -> str:
        return self.noun

    @property
    def items(self) -> list[Value] | None:
        """The elements, if their number is known."""
        return self._items if self._list is None else None

    @property
    def element(self) -> Form | None:
        return _common([self._element, *map(form_of, self._items)])

    @property
    def form(self) -> Form:
        return ContainerForm(type(self), self.element)

    @property
    def expr(self) -> relax.Expr:
        return _splice(self.iterable, 0, 0, relax.Tuple([])) if self._list is None else self._list

    @property
    def iterable(self) -> relax.Expr:
        """The packed elements as a tuple or a list, whichever is at hand."""
        if self._list is not None:
            return self._list
        return relax.Tuple([form_of(item).pack(item) for item in self._items])

    @property
    def length(self) -> Dim:
        if self._list is None:
            return len(self._items)
        builder, key = current(), ("length", self._list)
        if key not in builder.memo:
            builder.memo[key] = read_size(_builtin("ffi.ListSize", self._list), "length")
        return builder.memo[key]

    def at(self, position: Dim) -> Value:
        """The element at a position that is known, or has been checked, to exist."""
        position, element = dims.simplify(position), self.element
        if element is None:
            raise OnnxError(f"{self} is empty")
        if self._list is None and dims.is_static(position):
            return self._items[position]
        item = _builtin("ffi.ListGetItem", self.expr, sc.as_expr(position))
        if isinstance(element, ContainerForm):
            return element.kind.copy_of(item, element.element)
        return element.unpack(item)

    def spliced(self, start: Dim, stop: Dim, new: Container) -> Self:
        """This container with `new`'s elements in place of those from `start` up to `stop`."""
        start, stop = dims.simplify(start), dims.simplify(stop)
        element = _common([self.element, new.element])
        if self.items is not None and new.items is not None and dims.is_static(start, stop):
            return type(self)([*self.items[:start], *new.items, *self.items[stop:]])
        return type(self)(_splice(self.iterable, start, stop, new.iterable), element)


class SequenceValue(Container):
    noun = "a sequence"


class OptionalValue(Container):
    noun = "an optional"

    def get(self) -> Value:
        dims.require(self.length > 0, "the optional is empty")
        return self.at(0)


@dataclass(frozen=True, eq=False)
class ContainerForm(Form):
    kind: type[Container]
    element: Form | None  # None if it is always empty

    def __str__(self) -> str:
        return self.kind.noun

    @property
    def is_optional(self) -> bool:  # type: ignore[override]
        return self.kind is OptionalValue

    def join(self, other: Form) -> Form:
        if self.is_optional and not other.is_optional:
            other = ContainerForm(OptionalValue, other)
        if not isinstance(other, ContainerForm) or other.kind is not self.kind:
            raise OnnxError(f"a value cannot be both {self} and {other}")
        element = _common([self.element, other.element])
        return self if element is self.element else replace(self, element=element)

    def keeping(self, keep: Callable[[Dim], bool]) -> Self:
        return replace(self, element=self.element and self.element.keeping(keep))

    def pack(self, value: Value) -> relax.Expr:
        return (value if isinstance(value, self.kind) else self.kind([value])).expr

    def unpack(self, expr: relax.Expr) -> Value:
        return self.kind(expr, self.element)


def _common(forms: list[Form | None]) -> Form | None:
    present = [form for form in forms if form is not None]
    return functools.reduce(join, present) if present else None


def _builtin(name: str, *args: relax.Expr, ty: relax.Type | None = None) -> relax.Var:
    return current().emit(relax.op.call_pure_packed(name, *args, ty_args=ty or relax.AnyType()))


def _splice(items: relax.Expr, start: Dim, stop: Dim, new: relax.Expr) -> relax.Var:
    """A new list: `items[:start] + new + items[stop:]`."""
    bounds = relax.ShapeExpr([sc.as_expr(start), sc.as_expr(stop)])
    callee = current().module.add_func(_splice_function(), "splice")
    return current().emit(relax.Call(callee, [items, bounds, new]))


def _splice_function() -> relax.Function:
    """The memory planner reuses a tensor's storage after a builtin has stored it, but not after
    a Relax function has been given it."""
    start, stop, zero = tirx.Var("start", "int64"), tirx.Var("stop", "int64"), sc.as_expr(0)
    items, new = relax.Var("items", relax.AnyType()), relax.Var("new", relax.AnyType())
    params = [items, relax.Var("bounds", relax.ShapeType([start, stop])), new]
    builder = Builder(current().module, params)

    def call(name: str, *args: relax.Expr) -> relax.Var:
        return builder.emit_effect(
            relax.Call(relax.ExternFunc(name), args, None, [relax.AnyType()])
        )

    result = call("ffi.List")
    call("ffi.ListReplaceSlice", result, zero, zero, items)
    call("ffi.ListReplaceSlice", result, start, stop, new)
    return builder.function(params, result)
