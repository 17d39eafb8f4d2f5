"""Kernels that only place elements. They run along the output's memory, a vector at a time."""

from collections.abc import Callable, Sequence

from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu.graph import Access, Map, Node, Order, Read, Reuse, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape


def _once(node: Node) -> Access:
    return Access(node, Reuse.ONCE, [frozenset([axis]) for axis in range(len(node.shape))])


class Concat(Node):
    """One loop nest for each part, so that no element has to ask which part it is in."""

    def __init__(self, parts: Sequence[Node], axis: int, shape: Shape) -> None:
        super().__init__(shape, parts[0].dtype, [_once(part) for part in parts])
        self._parts, self._axis = parts, axis

    def write(self, kernel: Kernel, store: Store) -> None:
        start = 0
        for part in self._parts:

            def place(index: Shape, part: Node = part, start: Dim = start) -> None:
                shifted = sc.replaced(index, self._axis, start + index[self._axis])
                store(shifted, kernel.read(part, index))

            kernel.for_each(part.shape, part.only_wide(kernel.order), place)
            start += part.shape[self._axis]


class ChannelsLast(Node):
    """An image with its channels innermost and zeros around it: what a convolution reads."""

    def __init__(self, image: Node, before: Sequence[int], after: Sequence[int]) -> None:
        spatial = [dims.simplify(a + n + b) for a, n, b in zip(before, image.shape[2:], after)]
        super().__init__([*image.shape[:2], *spatial], image.dtype, [_once(image)])
        self._image, self._before = image, before

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return channels_last(self)

    def write(self, kernel: Kernel, store: Store) -> None:
        batch, channels, *spatial = self.shape
        with kernel.tasks([batch, *spatial], dims.product(self.shape)) as (n, *pixel):
            source = [i - amount for i, amount in zip(pixel, self._before)]
            with loops.when(sc.all_of(*map(sc.within, source, self._image.shape[2:]))):
                kernel.along(
                    channels,
                    lambda c: store((n, c, *pixel), kernel.read(self._image, (n, c, *source))),
                )
            with loops.otherwise():
                kernel.along(channels, lambda c: store((n, c, *pixel), sc.as_expr(0, self.dtype)))


def channels_last(image: Node) -> Order:
    return image.only_wide([0, *range(2, len(image.shape)), 1])


def view(source: Node, shape: Shape, index_of: Callable[[Shape], Shape]) -> Map:
    return Map(shape, source.dtype, lambda read, i: read(source, index_of(i)), is_view=True)


def copy(source: Node) -> Map:
    return Map(source.shape, source.dtype, lambda read, index: read(source, index))


def broadcast_index(shape: Shape, index: Shape) -> Shape:
    """The index into an operand of `shape`, for an `index` into the broadcast result."""
    return tuple(
        0 if dims.is_one(n) else i for n, i in zip(shape, index[len(index) - len(shape) :])
    )


def elementwise(shape: Shape, dtype: str, formula: Callable[..., Scalar], *operands: Node) -> Map:
    def element(read: Read, index: Shape) -> Scalar:
        # One variable for each operand keeps TVM's simplifier from combining operations.
        return formula(*(loops.let(read(x, broadcast_index(x.shape, index))) for x in operands))

    return Map(shape, dtype, element)
