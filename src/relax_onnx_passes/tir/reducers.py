"""The ways to combine many scalars into one, which rules and back ends share."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Scalar

Combine = Callable[[Scalar, Scalar], Scalar]


class Reducer(NamedTuple):
    combine: Combine
    identity: Callable[[np.dtype], Scalar]


def keeping_nan(choose: Combine) -> Combine:
    """A maximum or minimum that is NaN if either operand is."""

    def combine(a: Scalar, b: Scalar) -> Scalar:
        chosen = choose(a, b)
        for x in (b, a):
            chosen = sc.select(sc.is_nan(x) if sc.is_symbolic(x) else x != x, x, chosen)
        return chosen

    return combine


def lowest(dtype: np.dtype) -> Scalar:
    return -np.inf if dtypes.is_float(dtype) else False if dtype == bool else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> Scalar:
    return np.inf if dtypes.is_float(dtype) else True if dtype == bool else np.iinfo(dtype).max


REDUCERS = {
    "sum": Reducer(operator.add, lambda _: 0),
    "product": Reducer(operator.mul, lambda _: 1),
    "max": Reducer(keeping_nan(sc.maximum), lowest),
    "min": Reducer(keeping_nan(sc.minimum), highest),
    "all": Reducer(sc.all_of, lambda _: True),
    "any": Reducer(sc.any_of, lambda _: False),
}
