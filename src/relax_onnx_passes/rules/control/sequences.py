"""Operators on sequences and optionals."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.flow import control, variants
from relax_onnx_passes.flow.containers import OptionalValue, SequenceValue
from relax_onnx_passes.flow.forms import Varying
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Subgraph, Value
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim

_MAX_UNROLLED = 256  # a longer sequence is built by a loop, so that the module stays small
_SUM_DIFFERS = "split does not add up to the dimension"


@lower("SequenceEmpty", 11, 11)
def sequence_empty(*, dtype: int = 1) -> SequenceValue:
    dtypes.from_code(dtype)
    return SequenceValue([])


@lower("SequenceConstruct", 11, 11, widen=False)
def sequence_construct(*inputs: Tensor | Varying) -> SequenceValue:
    return SequenceValue(inputs)


@lower("SequenceLength", 11, 11)
def sequence_length(sequence: SequenceValue) -> Tensor:
    return op.constant(sequence.length, np.int64)


@lower("SequenceAt", 11, 11)
def sequence_at(sequence: SequenceValue, position: Tensor) -> Value:
    return sequence.at(_position(position, sequence.length, sequence.length - 1))


@lower("SequenceInsert", 11, 11, widen=False)
def sequence_insert(
    sequence: SequenceValue, x: Tensor | Varying, position: Tensor | None
) -> SequenceValue:
    length = sequence.length
    at = length if position is None else _position(position, length, length)
    return sequence.spliced(at, at, SequenceValue([x]))


@lower("SequenceErase", 11, 11)
def sequence_erase(sequence: SequenceValue, position: Tensor | None) -> SequenceValue:
    length = sequence.length
    at = _position(op.constant(-1) if position is None else position, length, length - 1)
    return sequence.spliced(at, at + 1, SequenceValue([]))


def _position(position: Tensor, length: Dim, last: Dim) -> Dim:
    at = position.item()
    op.require(sc.all_of(at >= -length, at <= last), "the position is out of range")
    return sc.select(at < 0, at + length, at)


@lower("SequenceMap", 17, 17, widen=False)
def sequence_map(
    first: SequenceValue, *others: Value, body: Subgraph, outputs: int
) -> list[SequenceValue]:
    length = first.length
    for x in others:
        if isinstance(x, SequenceValue):
            length = dims.require_equal(length, x.length, "the sequences differ in length")

    def results(i: Dim) -> tuple[Value, ...]:
        values = body(*(x.at(i) if isinstance(x, SequenceValue) else x for x in (first, *others)))
        op.require(len(values) == outputs, f"the body gives {len(values)} outputs, not {outputs}")
        return values

    if dims.is_static(length):
        rows = [results(i) for i in range(length)]
        return [SequenceValue(row[k] for row in rows) for k in range(outputs)]
    return control.repeat(
        length, [], lambda i: control.Trip(pieces=[SequenceValue([y]) for y in results(i)])
    )[1]


@lower("SplitToSequence", 11, 24, widen=False)
def split_to_sequence(
    x: Tensor, split: Tensor | None, *, axis: int = 0, keepdims: int = 1
) -> SequenceValue:
    axis = dims.axis(axis, x.ndim)
    if split is not None and split.ndim:
        return _split_by_sizes(x, split, axis)
    total, size = x.shape[axis], 1 if split is None else op.read_sizes(split, "split")[0]
    op.require(size > 0, "split must be positive")
    count = dims.simplify(sc.ceildiv(total, sc.maximum(size, 1)))

    def part(i: Dim) -> Tensor:
        is_even = dims.same(total % sc.maximum(size, 1), 0)
        y = op.narrow(x, axis, i * size, size if is_even else sc.clamp(total - i * size, 0, size))
        return y if keepdims or split is not None else op.squeeze(y, axis)

    return _parts(count, part)


def _parts(count: Dim, part: Callable[[Dim], Tensor]) -> SequenceValue:
    if _is_short(count):
        return SequenceValue(map(part, range(count)))
    _, (parts,) = control.repeat(count, [], lambda i: control.Trip([], [SequenceValue([part(i)])]))
    return parts


def _split_by_sizes(x: Tensor, sizes: Tensor, axis: int) -> SequenceValue:
    op.require(sizes.ndim == 1, "split must be a scalar or a vector")
    if _is_short(sizes.size):
        return SequenceValue(op.split(x, op.read_sizes(sizes, "split"), axis))
    if (bounds := sizes.bounds) and dims.is_static(bounds.low) and dims.same(*bounds[:2]):
        if (size := bounds.low) > 0:  # as exporters write a split into rows
            dims.require_equal(size * sizes.size, x.shape[axis], _SUM_DIFFERS)
            return _parts(sizes.size, lambda i: op.narrow(x, axis, i * size, size))
    sizes, total = sizes.astype(np.int64), op.constant(x.shape[axis], np.int64)
    op.require((sizes >= 0) & (sizes <= total), "a size in split is out of range")
    op.require(op.equal(op.reduce_sum(sizes), total), _SUM_DIFFERS)

    def cut(i: Dim, start: Tensor) -> control.Trip:
        size = control.row(sizes, i)
        part = op.narrow(x, axis, *op.read_sizes(op.stack([start, size], 0)))
        return control.Trip([start + size], [SequenceValue([part])])

    return control.repeat(sizes.size, [op.constant(0, np.int64)], cut)[1][0]


def _is_short(count: Dim) -> bool:
    return dims.is_static(count) and bool(count <= _MAX_UNROLLED)


@lower("ConcatFromSequence", 11, 11)
def concat_from_sequence(
    sequence: SequenceValue, *, axis: int, new_axis: Literal[0, 1] = 0
) -> Value:
    op.require(sequence.length > 0, "the sequence is empty")

    def part(x: Tensor) -> Tensor:
        return op.expand_dims(x, axis) if new_axis else x

    def row(i: Dim) -> control.Trip:
        piece = variants.apply(lambda x: op.moveaxis(part(x), axis, 0), sequence.at(i))
        return control.Trip(pieces=[piece])

    if sequence.items is not None:
        return variants.apply_at_one_rank(
            lambda *items: op.concat([*map(part, items)], axis), *sequence.items
        )
    _, (joined,) = control.repeat(sequence.length, [], row)
    return variants.apply(lambda x: op.moveaxis(x, 0, axis), joined)


@lower("Optional", 15, 28, widen=False)
def optional(x: Value | None, *, type: object = None) -> OptionalValue:
    op.require(x is not None or type is not None, "it needs an input or a type")
    return OptionalValue([] if x is None else [x])


@lower("OptionalHasElement", 15, 28, widen=False)
def optional_has_element(x: Value | None) -> Tensor:
    return op.constant(x.length > 0 if isinstance(x, OptionalValue) else x is not None, bool)


@lower("OptionalGetElement", 15, 28, widen=False)
def optional_get_element(x: Value) -> Value:
    return x.get() if isinstance(x, OptionalValue) else x
