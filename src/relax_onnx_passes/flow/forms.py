"""What is known about a value that passes through a call, a branch or a container.

Relax sees such a value as an opaque object. Its form says how to get the value back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax, tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.builder import current
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Value
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim


class Form:
    is_optional = False

    def join(self, other: Form) -> Form:
        """A form that fits values of both. It is `self` if that one does."""
        raise NotImplementedError

    def keeping(self, keep: Callable[[Dim], bool]) -> Form:
        """This form with only some of its dims known."""
        raise NotImplementedError

    def pack(self, value: Value) -> relax.Expr:
        raise NotImplementedError

    def unpack(self, expr: relax.Expr) -> Value:
        """The packed value, with a new variable for each dim that is not known."""
        raise NotImplementedError

    def in_scope(self) -> Form:
        """This form without the dims that the current builder cannot name."""
        facts = current().facts
        return self.keeping(lambda dim: all(map(facts.knows, sc.free_symbols(dim))))


class Packed(Value):
    """A value that is not a tensor of known rank."""

    @property
    def form(self) -> Form:
        raise NotImplementedError


def form_of(value: Value) -> Form:
    if isinstance(value, Tensor):
        return TensorForm(value.dtype, value.shape)
    if not isinstance(value, Packed):
        raise OnnxError("the type of a value could not be determined")
    return value.form


def join(a: Form, b: Form) -> Form:
    """Exporters pass a plain value where an optional one is due, so the optional decides."""
    return b.join(a) if b.is_optional and not a.is_optional else a.join(b)


@dataclass(frozen=True, eq=False)
class TensorForm(Form):
    dtype: np.dtype
    shape: tuple[Dim | None, ...] | None  # None is an unknown dim, or an unknown rank

    def __str__(self) -> str:
        return f"a tensor of {self.dtype}"

    def join(self, other: Form) -> Form:
        if not isinstance(other, TensorForm) or other.dtype != self.dtype:
            raise OnnxError(f"a value cannot be both {self} and {other}")
        if self.shape is None:
            return self
        if other.shape is None or len(other.shape) != len(self.shape):
            return replace(self, shape=None)
        shape = tuple(
            None if a is None or b is None or not dims.same(a, b) else a
            for a, b in zip(self.shape, other.shape)
        )
        return (
            self if all(a is b for a, b in zip(shape, self.shape)) else replace(self, shape=shape)
        )

    def keeping(self, keep: Callable[[Dim], bool]) -> Form:
        if self.shape is None:
            return self
        return replace(self, shape=tuple(d if d is None or keep(d) else None for d in self.shape))

    def pack(self, value: Value) -> relax.Expr:
        return view(value.expr, crosses_as(self.dtype)) if isinstance(value, Tensor) else value.expr

    def unpack(self, expr: relax.Expr) -> Value:
        if self.shape is None:
            return Unranked(expr, self.dtype)
        shape = [tirx.Var("n", "int64") if dim is None else dim for dim in self.shape]
        var = current().match_cast(expr, relax.TensorType(shape, crosses_as(self.dtype)))
        return Tensor(tuple(shape), self.dtype, view(var, dtypes.carrier(self.dtype)))


@dataclass(frozen=True, eq=False)
class Fork:
    """Which of two forms a tensor has, by a condition known at run time."""

    condition: Tensor
    if_true: Form
    if_false: Form


class Unranked(Packed):
    """A tensor whose rank is known only at run time.

    If it has a `fork`, the sweep lowers each node that reads it once for either rank.
    """

    def __init__(self, expr: relax.Expr, dtype: np.dtype, fork: Fork | None = None) -> None:
        self._expr = expr
        self.dtype = dtype
        self.fork = fork

    @property
    def expr(self) -> relax.Expr:
        return self._expr

    @property
    def form(self) -> Form:
        return TensorForm(self.dtype, None)

    def __repr__(self) -> str:
        return f"a tensor of {self.dtype} whose rank is known only at run time"


def crosses_as(dtype: np.dtype) -> str:
    """The TVM type of a packed tensor. TVM's runtime packs sub-byte types, so those are uint8."""
    return dtypes.carrier(dtype) if dtypes.bits(dtype) < 8 else dtype.name


def view(expr: relax.Expr, dtype: str) -> relax.Expr:
    if str(expr.ty.dtype) == dtype:
        return expr
    return current().emit(relax.op.memory.view(expr, dtype=dtype))
