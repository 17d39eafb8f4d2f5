"""What messages call symbolic dims, so that a failed check can give their sizes instead."""

import itertools
import re
from collections.abc import Callable

from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim

# A numbered question mark anywhere, or a name among the items of a shape.
_LABEL = re.compile(r"(\?\d+|(?:(?<=\[)|(?<=, ))[^\[\],]+(?=(?:, [^\[\],]+)*\]))")


class Labels:
    """One for each dim of a function. No two are alike."""

    def __init__(self) -> None:
        self._dims: dict[str, Dim] = {}
        self._numbers = itertools.count(1)
        self._numbered: dict[object, str] = {}

    def numbered(self, dim: Dim) -> str:
        """A label such as `?1`, since a formula would be in the compiler's terms."""
        if (key := sc.key(dim)) not in self._numbered:
            self._numbered[key] = label = f"?{next(self._numbers)}"
            self._dims[label] = dim
        return self._numbered[key]

    def in_shape(self, dim: Dim) -> str:
        """A variable's own name, if it is a plain one that no other has."""
        name = getattr(dim, "name", "")
        if name.isidentifier() and dim.same_as(self._dims.setdefault(name, dim)):
            return name
        return self.numbered(dim)

    def split(self, message: str, is_defined: Callable[[Dim], bool]) -> tuple[list[str], list[Dim]]:
        """The dims that `message` mentions, and the texts around them."""
        first, *rest = _LABEL.split(message)
        texts, found = [first], []
        for label, text in zip(rest[::2], rest[1::2]):
            if label in self._dims and is_defined(self._dims[label]):
                found.append(self._dims[label])
                texts.append(text)
            else:
                texts[-1] += label + text
        return texts, found
