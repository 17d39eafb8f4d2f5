"""Reductions, vectorized along whichever axis is innermost in the input's memory.

If that axis is kept, as the channels are in pooling, each lane is an output of its own. If it is
reduced, as in a layer norm, the lanes hold partial results. Several vectors are in flight either
way, to cover the latency of the combining operation.
"""

from collections.abc import Callable, Sequence

from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu.graph import Node, Order, Read, Store, followed_axes, probe
from relax_onnx_passes.targets.cpu.kernel import Kernel, strips
from relax_onnx_passes.targets.cpu.statements import stack_buffer
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

Combine = Callable[[Scalar, Scalar], Scalar]

_VECTORS_IN_FLIGHT = 4


class Reduce(Node):
    """`item` takes an index of the result, followed by an index below `extents`."""

    def __init__(
        self,
        shape: Sequence[Dim],
        extents: Sequence[Dim],
        item: Callable[[Read, Shape], Scalar],
        combine: Combine,
        identity: Scalar,
        is_guarded: bool = False,
    ) -> None:
        accesses = probe((*shape, *extents), len(extents), item, is_guarded)
        super().__init__(shape, sc.dtype_of(identity), accesses)
        self._extents, self._item = tuple(extents), item
        self._combine, self._identity = combine, identity

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return super().order(order_of, None)

    def write(self, kernel: Kernel, store: Store) -> None:
        work = dims.product([*self.shape, *self._extents])
        largest = max(self.accesses, key=lambda a: len(frozenset().union(*a.axes)), default=None)
        order = kernel.order_of(largest.node)[-1:] if largest else ()
        innermost = followed_axes(largest, order) if largest else []
        if innermost and innermost[0] >= len(self.shape):
            self._across_lanes(kernel, store, innermost[-1] - len(self.shape), work)
        else:
            self._lane_by_lane(kernel, store, work)

    def _lane_by_lane(self, kernel: Kernel, store: Store, work: Dim) -> None:
        with kernel.rows(self.shape, kernel.order, work) as (length, index_at):
            for start, steps, width in _tiers(length, kernel.machine.lanes(self.dtype)):
                with loops.loop(steps) as step:
                    self._strip(kernel, store, width, index_at, start + step * width)

    def _strip(
        self, kernel: Kernel, store: Store, width: int, index_at: Callable[[Dim], Shape], first: Dim
    ) -> None:
        totals = stack_buffer(width, self.dtype)
        kernel.lanes(width, lambda lane: totals.__setitem__(lane, self._identity))
        with loops.grid(self._extents) as inner:

            def accumulate(lane: Dim) -> None:
                item = self._item(kernel.read, (*index_at(first + lane), *inner))
                totals[lane] = self._combine(loops.let(totals[lane]), loops.let(item))

            kernel.lanes(width, accumulate)
        kernel.lanes(width, lambda lane: store(index_at(first + lane), totals[lane]))

    def _across_lanes(self, kernel: Kernel, store: Store, axis: int, work: Dim) -> None:
        with kernel.tasks(self.shape, work) as index, kernel.scope():

            def item(outer: Shape, j: Dim) -> Scalar:
                return self._item(kernel.read, (*index, *outer[:axis], j, *outer[axis:]))

            others, length = sc.replaced(self._extents, axis), self._extents[axis]
            store(index, reduce_row(kernel, length, item, self._combine, self._identity, others))


def _tiers(count: Dim, lanes: int) -> list[tuple[Dim, Dim, int]]:
    """`strips` of several vectors, then of one, then of scalars."""
    wide, *rest = strips(count, lanes * _VECTORS_IN_FLIGHT)
    narrow = [(at + start, n, w) for at, left, _ in rest for start, n, w in strips(left, lanes)]
    return [wide, *narrow]


def reduce_row(
    kernel: Kernel,
    length: Dim,
    item: Callable[[Shape, Dim], Scalar],
    combine: Combine,
    identity: Scalar,
    outer_extents: Shape = (),
) -> Scalar:
    """Combine `item(outer, j)` for each `j` below `length` and `outer` below `outer_extents`."""
    dtype = sc.dtype_of(identity)
    tiers = _tiers(length, kernel.machine.lanes(dtype))
    width = tiers[0][2]
    totals = stack_buffer(width, dtype)

    def merge(lane: Dim, value: Scalar) -> None:
        totals[lane] = combine(loops.let(totals[lane]), loops.let(value))

    kernel.lanes(width, lambda lane: totals.__setitem__(lane, identity))
    with loops.grid(outer_extents) as outer:
        for start, steps, lanes in tiers:
            with loops.loop(steps) as step:
                first = start + step * lanes
                kernel.lanes(lanes, lambda lane: merge(lane, item(outer, first + lane)))  # noqa: B023
    while width := width // 2:
        kernel.lanes(width, lambda lane: merge(lane, totals[lane + width]))
    return loops.let(totals[0])
