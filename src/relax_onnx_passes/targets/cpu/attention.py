"""Attention: `after(softmax(before(q @ k))) @ v`, for any elementwise `before` and `after`.

Those cover the scales, masks and NaN repairs that exporters write. A task takes a block of one
head's queries through both products, so only that block's scores are ever in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from relax_onnx_passes.emit import dims
from relax_onnx_passes.targets.cpu import vector_math
from relax_onnx_passes.targets.cpu.gemm import Left, Matmul
from relax_onnx_passes.targets.cpu.graph import Access, Map, Node, Order, Reuse, Store
from relax_onnx_passes.targets.cpu.kernel import Kernel
from relax_onnx_passes.targets.cpu.reduction import reduce_row
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar, Shape

_BLOCK_TILES = 4
_MAX_ELEMENTWISE = 16


def recognize(product: Matmul, softmax_inputs: Mapping[Node, Node]) -> Attention | None:
    """`product` as attention, if it is one. `softmax_inputs` has each softmax over a last axis."""
    after = _elementwise_of(product.a, lambda node: node in softmax_inputs)
    if after is None or product.dtype != "float32":
        return None
    logits = softmax_inputs[after[0]]
    before = _elementwise_of(logits, lambda node: isinstance(node, Matmul))
    if before is None or not isinstance(scores := before[0], Matmul):
        return None
    if scores.dtype != product.dtype or not dims.identical(scores.shape[:-1], product.shape[:-1]):
        return None
    if not len(scores.rows) == len(product.rows) == 1:
        return None
    return Attention(scores, logits, after[0], product, [*before[1], *after[1]])


def _elementwise_of(end: Node, is_start: Callable[[Node], bool]) -> tuple[Node, list[Node]] | None:
    """The one start that `end` is an elementwise function of, and that function's other inputs."""
    starts: set[Node] = set()
    others: list[Node] = []
    budget = _MAX_ELEMENTWISE

    def reaches_start(node: Node) -> bool:
        nonlocal budget
        if is_start(node):
            starts.add(node)
            return True
        if (budget := budget - 1) < 0 or not isinstance(node, Map) or node.is_view:
            return False
        found = [a.reuse == Reuse.SAME_INDEX and reaches_start(a.node) for a in node.accesses]
        if any(found):
            others.extend(a.node for a, inner in zip(node.accesses, found) if not inner)
        return any(found)

    # The start's element is known at one index only, so nothing may read it at another.
    if reaches_start(end) and len(starts) == 1 and not any(_views(n, *starts) for n in others):
        return starts.pop(), others
    return None


def _views(node: Node, source: Node) -> bool:
    return node is source or (node.is_view and any(_views(a.node, source) for a in node.accesses))


class Attention(Node):
    def __init__(
        self, scores: Matmul, logits: Node, softmax: Node, product: Matmul, others: list[Node]
    ) -> None:
        inputs = [scores.a, scores.right, product.right, *others]
        super().__init__(product.shape, product.dtype, [Access(node) for node in inputs])
        self._scores, self._logits, self._softmax, self._product = scores, logits, softmax, product

    def order(self, order_of: Callable[[Node], Order], wanted: Order | None) -> Order:
        return self._product.order(order_of, wanted)

    def write(self, kernel: Kernel, store: Store) -> None:
        scores, product = self._scores, self._product
        (queries,), keys = scores.rows, scores.columns
        height = math.lcm(scores.tile.height, product.tile.height)
        height *= sc.ceildiv(_BLOCK_TILES * scores.tile.height, height)
        blocks = dims.simplify(sc.ceildiv(queries, height))
        work = dims.product([*self.shape, keys])
        with kernel.tasks([*scores.batch, blocks], work) as task:
            batch, first = task[:-1], task[-1] * height
            count = loops.let(sc.minimum(queries - first, height))
            stride = loops.let(scores.panels * scores.tile.width)
            block = loops.scratch([height * stride], self.dtype)

            def query(row: Dim) -> Left:
                return lambda k: scores.left(kernel, batch, (first + row,), k)

            def keep_logit(row: Dim) -> Callable[[Dim, Scalar], None]:
                def keep(key: Dim, score: Scalar) -> None:
                    with kernel.scope({scores: loops.let(score)}):
                        logit = kernel.read(self._logits, (*batch, first + row, key))
                        block[row * stride + key] = logit

                return keep

            def weights(row: Dim) -> Left:
                return lambda k: block[row * stride + k[0]]

            def finish(row: Dim) -> Callable[[Dim, Scalar], None]:
                return lambda column, value: store((*batch, first + row, column), value)

            with loops.grid([scores.panels, sc.ceildiv(count, scores.tile.height)]) as (panel, t):
                scores.multiply(
                    kernel, batch, panel, t * scores.tile.height, count, query, keep_logit
                )
            with loops.loop(count) as row:
                self._normalize(kernel, block, row * stride, (*batch, first + row))
            with loops.grid([product.panels, sc.ceildiv(count, product.tile.height)]) as (panel, t):
                product.multiply(
                    kernel, batch, panel, t * product.tile.height, count, weights, finish
                )

    def _normalize(self, kernel: Kernel, block: loops.Buffer, start: Dim, index: Shape) -> None:
        """Turn one row of logits into weights. A NaN reaches them all through the sum."""
        keys, lowest = self._scores.columns, sc.as_expr(-math.inf, self.dtype)
        peak = reduce_row(kernel, keys, lambda _, j: block[start + j], sc.maximum, lowest)

        def exponential(_: Shape, j: Dim) -> Scalar:
            block[start + j] = value = loops.let(
                vector_math.exp_of_negative(loops.let(block[start + j] - peak))
            )
            return value

        total = reduce_row(kernel, keys, exponential, lambda a, b: a + b, sc.as_expr(0.0))
        scale = loops.let(sc.as_expr(1.0) / total)

        def weigh(j: Dim) -> None:
            with kernel.scope({self._softmax: loops.let(block[start + j] * scale)}):
                block[start + j] = kernel.read(self._product.a, (*index, j))

        kernel.along(keys, weigh)
