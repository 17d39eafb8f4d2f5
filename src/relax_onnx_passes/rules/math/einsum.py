"""Einsum, as a chain of matrix products."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir.scalar import Dim

Label = str | int  # a letter, or a position within the ellipsis, counted from its end

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> tuple[Dim, ...]:
        """The size along each label, which is 1 for one that this term lacks."""
        own = dict(zip(self.labels, self.tensor.shape))
        return tuple(own.get(label, 1) for label in labels)

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.tensor.transpose(*order).reshape(self.sizes(labels))

    def diagonal(self) -> "_Term":
        """One axis for each label that repeats."""
        distinct = list(dict.fromkeys(self.labels))
        if distinct == self.labels:
            return self
        x = op.conform(self.tensor, self.sizes(self.labels), "an input with a repeated label")
        sources = [distinct.index(label) for label in self.labels]
        diagonal = op.compute(self.sizes(distinct), lambda *i: x[tuple(i[k] for k in sources)])
        return _Term(diagonal, distinct)

    def summed_to(self, kept: Collection[Label]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(op.reduce_sum(self.tensor, axes), [k for k in self.labels if k in kept])


@lower("Einsum", 12, 28)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    """Contracts the inputs from left to right. An axis of size 1 broadcasts, as in NumPy."""
    terms, output = _parse(equation.replace(" ", ""), inputs)
    result, *rest = (term.diagonal() for term in terms)
    for position, term in enumerate(rest, 1):
        needed = {*output, *(label for later in rest[position:] for label in later.labels)}
        result = _contract(result, term, needed)
    return result.summed_to(output).arranged(output)


def _contract(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    """The product, summed over each label that is not `needed`."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)

    depths = dims.broadcast_shapes(a.sizes(inner), b.sizes(inner))
    heights, widths = a.sizes(rows), b.sizes(columns)
    left = _matrices(a.arranged([*batch, *rows, *inner]), heights, depths)
    right = _matrices(b.arranged([*batch, *inner, *columns]), depths, widths)
    product = left @ right
    return _Term(product.reshape([*product.shape[:-2], *heights, *widths]), labels)


def _matrices(x: Tensor, rows: Sequence[Dim], columns: Sequence[Dim]) -> Tensor:
    """`x` with its last axes stretched to `rows` and `columns`, and merged into two."""
    batch = x.shape[: x.ndim - len(rows) - len(columns)]
    stretched = op.broadcast_to(x, [*batch, *rows, *columns])
    return stretched.reshape([*batch, dims.product(rows), dims.product(columns)])


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[_Term], list[Label]]:
    op.require(bool(_EQUATION.fullmatch(equation)), f"the equation {equation!r} is malformed")
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    op.require(len(texts) == len(inputs), f"{equation!r} does not fit {len(inputs)} inputs")
    spans = [x.ndim - len(text.replace("...", "")) for text, x in zip(texts, inputs)]
    terms = [_Term(x, _labels(text, span)) for x, text, span in zip(inputs, texts, spans)]
    for text, term in zip(texts, terms):
        op.require(len(term.labels) == term.tensor.ndim, f"{text!r} does not fit {term.tensor}")

    if not arrow:
        right = "..." + "".join(sorted(k for k in left if k.isalpha() and left.count(k) == 1))
    output = _labels(right, max(spans))
    known = {label for term in terms for label in term.labels}
    op.require(len(known & {*output}) == len(output), f"the output {right!r} is invalid")
    return terms, output


def _labels(text: str, ellipsis_rank: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-ellipsis_rank if ellipsis else 0, 0), *after]
