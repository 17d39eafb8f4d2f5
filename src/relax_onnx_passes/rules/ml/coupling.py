"""Class probabilities from those of the pairs of classes.

This is the second method of Wu, Lin and Weng, "Probability Estimates for Multi-class Classification
by Pairwise Coupling" (2004). It stops where libsvm does, since that decides the third digit.
"""

import numpy as np

from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.kernels import Element
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

_MAX_SWEEPS = 100
_TOLERANCE = 0.005


def coupled(first_wins: Tensor, classes: int) -> Tensor:
    """[samples, classes], from the chance that i beats j for each pair i < j in row-major order."""
    pair = np.zeros((classes, classes), np.int64)
    pair[np.triu_indices(classes, 1)] = np.arange(first_wins.shape[1])
    is_above = np.triu(np.ones((classes, classes), bool), 1)
    chance = op.take(first_wins, op.constant(pair + pair.T), 1)
    beats = op.where(
        op.constant(is_above), chance, op.where(op.constant(is_above.T), 1 - chance, 0)
    )
    diagonal = op.reduce_sum(beats * beats, 1, keepdims=True)
    is_diagonal = op.constant(np.eye(classes, dtype=bool))
    return _minimum_on_simplex(op.where(is_diagonal, diagonal, -beats * beats.transpose(0, 2, 1)))


def _minimum_on_simplex(q: Tensor) -> Tensor:
    """The p of sum 1 that minimizes `p @ q @ p`, found one coordinate at a time."""
    samples, classes, _ = q.shape

    def solve(p: loops.Buffer, n: Dim) -> None:
        def total(term: Element) -> Scalar:
            result = loops.variable(0, q.dtype)
            with loops.loop(classes) as j:
                result.value += term(j)
            return loops.let(result.value)

        def slope(i: Dim) -> Scalar:
            return total(lambda j: q[n, i, j] * p[n, j])

        value = loops.variable(0, q.dtype)
        with loops.loop(classes) as i:
            p[n, i] = 1 / classes
        sweeps = loops.variable(0)
        with loops.repeat_while(sweeps.value < _MAX_SWEEPS):
            value.value = total(lambda i: p[n, i] * slope(i))
            error = loops.variable(0, q.dtype)
            with loops.loop(classes) as i:
                error.value = sc.maximum(error.value, sc.absolute(slope(i) - value.value))
            with loops.when(error.value < _TOLERANCE / classes):
                sweeps.value = _MAX_SWEEPS
            with loops.otherwise():
                sweeps.value += 1
                with loops.loop(classes) as i:
                    gradient = slope(i)
                    step = loops.let((value.value - gradient) / q[n, i, i])
                    p[n, i] += step
                    grown = value.value + step * (step * q[n, i, i] + 2 * gradient)
                    value.value = grown / ((1 + step) * (1 + step))
                    with loops.loop(classes) as j:
                        p[n, j] /= 1 + step

    def body(p: loops.Buffer) -> None:
        with loops.parallel([samples]) as (n,):
            solve(p, n)

    return op.procedure([([samples, classes], q.dtype)], body)[0]
