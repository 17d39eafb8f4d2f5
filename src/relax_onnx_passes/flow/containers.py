"""Sequences and optionals. An optional is a container of at most one element.

A container is a Python list of values while its length is known, and costs nothing. Otherwise it
is the first so many packed values of an `ffi.List`. Those never change, so that appending can
extend the list in place if nothing else has.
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
from relax_onnx_passes.flow.forms import Form, Packed, form_of, join, packed, read_size
from relax_onnx_passes.flow.outlining import branch, fields
from relax_onnx_passes.tensor.values import Value
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim


class Container(Packed):
    noun = "a container"

    def __init__(self, items: Iterable[Value] = ()) -> None:
        self._items = list(items)
        self._list: relax.Expr | None = None
        self._length: Dim = len(self._items)
        self._element: Form | None = None

    @classmethod
    def start_of(cls, items: relax.Expr, length: Dim, element: Form | None) -> Self:
        """The first `length` of a run-time list. `element` fits them; None says there are none."""
        container = cls()
        if element is not None:
            container._list, container._length, container._element = items, length, element
        return container

    @classmethod
    def copy_of(cls, array: relax.Expr, element: Form | None) -> Self:
        """The container for an `ffi.Array` or `ffi.List` that a caller passed."""
        items = _splice(array, 0, 0, relax.Tuple([]))
        return cls.start_of(items, read_size(_builtin("ffi.ListSize", items), "length"), element)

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
        """The list, and the length."""
        return current().emit(relax.Tuple([self._shared, _shape(self._length)]))

    @property
    def _shared(self) -> relax.Expr:
        return _splice(self.iterable, 0, 0, relax.Tuple([])) if self._list is None else self._list

    @property
    def iterable(self) -> relax.Expr:
        """Just the packed elements, as a tuple or a list."""
        if self._list is not None:
            return _call(_prefix_function(), "prefix", self._list, _shape(self._length))
        return relax.Tuple(
            [
                current().emit(x.iterable) if isinstance(x, Container) else packed(x)
                for x in self._items
            ]
        )

    @property
    def length(self) -> Dim:
        return self._length

    def at(self, position: Dim) -> Value:
        """The element at a position that is known, or has been checked, to exist."""
        position, element = dims.simplify(position), self.element
        if element is None:
            raise OnnxError(f"{self} is empty")
        if self._list is None and dims.is_static(position):
            return self._items[position]
        item = _builtin("ffi.ListGetItem", self._shared, sc.as_expr(position))
        if isinstance(element, ContainerForm):
            return element.kind.copy_of(item, element.element)
        return element.unpack(item)

    def spliced(self, start: Dim, stop: Dim, new: Container) -> Self:
        """This container with `new`'s elements in place of those from `start` up to `stop`."""
        start, stop = dims.simplify(start), dims.simplify(stop)
        element = _common([self.element, new.element])
        if self.items is not None and new.items is not None and dims.is_static(start, stop):
            return type(self)([*self.items[:start], *new.items, *self.items[stop:]])
        length = dims.simplify(self.length - (stop - start) + new.length)
        if self._list is not None and dims.same(start, self.length):
            items = _call(_extend_function(), "extend", self._list, _shape(start), new.iterable)
        else:
            items = _splice(self.iterable, start, stop, new.iterable)
        return self.start_of(items, length, element)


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
        length = tirx.Var("length", "int64")
        ty = relax.TupleType([relax.AnyType(), relax.ShapeType([length])])
        items, _ = fields(current().match_cast(expr, ty))
        return self.kind.start_of(items, length, self.element)


def _common(forms: list[Form | None]) -> Form | None:
    present = [form for form in forms if form is not None]
    return functools.reduce(join, present) if present else None


def _builtin(name: str, *args: relax.Expr, ty: relax.Type | None = None) -> relax.Var:
    return current().emit(relax.op.call_pure_packed(name, *args, ty_args=ty or relax.AnyType()))


def _shape(*values: Dim) -> relax.ShapeExpr:
    return relax.ShapeExpr([sc.as_expr(value) for value in values])


def _call(function: relax.Function, name: str, *args: relax.Expr) -> relax.Var:
    """The memory planner reuses a tensor's storage after a builtin has stored it, but not after
    a Relax function has been given it."""
    return current().emit(relax.Call(current().module.add_func(function, name), args))


def _splice(items: relax.Expr, start: Dim, stop: Dim, new: relax.Expr) -> relax.Var:
    """A new list: `items[:start] + new + items[stop:]`."""
    return _call(_splice_function(), "splice", items, _shape(start, stop), new)


def _effect(name: str, *args: Dim) -> relax.Var:
    args = tuple(map(sc.as_expr, args))
    return current().emit_effect(relax.Call(relax.ExternFunc(name), args, None, [relax.AnyType()]))


def _copied(items: relax.Expr) -> relax.Var:
    result = _effect("ffi.List")
    _effect("ffi.ListReplaceSlice", result, 0, 0, items)
    return result


def _splice_function() -> relax.Function:
    start, stop = tirx.Var("start", "int64"), tirx.Var("stop", "int64")
    items, new = relax.Var("items", relax.AnyType()), relax.Var("new", relax.AnyType())
    params = [items, relax.Var("bounds", relax.ShapeType([start, stop])), new]
    with Builder(current().module, params).active() as builder:
        result = _copied(items)
        _effect("ffi.ListReplaceSlice", result, start, stop, new)
        return builder.function(params, result)


def _prefix_function() -> relax.Function:
    """A new list: `items[:length]`."""
    length, items = tirx.Var("length", "int64"), relax.Var("items", relax.AnyType())
    params = [items, relax.Var("bounds", relax.ShapeType([length]))]
    with Builder(current().module, params).active() as builder:
        result = _copied(items)
        _effect("ffi.ListEraseRange", result, length, _effect("ffi.ListSize", result))
        return builder.function(params, result)


def _extend_function() -> relax.Function:
    """A list that starts with `items[:length] + new`: `items` itself, unless it is longer."""
    length = tirx.Var("length", "int64")
    items, new = relax.Var("items", relax.AnyType()), relax.Var("new", relax.AnyType())
    params = [items, relax.Var("bounds", relax.ShapeType([length])), new]
    with Builder(current().module, params).active() as builder:
        size = read_size(_effect("ffi.ListSize", items), "size")
        result = branch(
            size > length,
            lambda: _call(_prefix_function(), "prefix", items, _shape(length)),
            lambda: items,
        )
        _effect("ffi.ListReplaceSlice", result, length, length, new)
        return builder.function(params, result)
