"""Operators that scale a tensor by its statistics.

A variance is the mean of squared deviations: the difference of two means would cancel.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.math.powers import power
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    mean = op.reduce_mean(x, axes, keepdims=True)
    deviation = x - mean
    return mean, deviation, op.reduce_mean(deviation * deviation, axes, keepdims=True)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    _, deviation, variance = _moments(x, axes)
    return deviation * (1 / op.sqrt(variance + epsilon))


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in at least the precision that `stash_type` asks for."""
    stash = dtypes.from_code(stash_type)
    op.require(dtypes.is_float(stash), f"stash_type is {stash}, but must be a float type")
    return x.astype(stash) if stash == np.float64 else x


def _by_channel(values: Tensor, x: Tensor, what: str) -> Tensor:
    return op.along(op.conform(values, [x.shape[dims.axis(1, x.ndim)]], what), 1, x.ndim)


@lower("BatchNormalization", 14, 15)
def batch_norm(
    x: Tensor, *parameters: Tensor, epsilon: float, momentum: float, training_mode: int
) -> tuple[Tensor, ...]:
    return _batch_norm(x, parameters, epsilon, momentum, bool(training_mode))


@lower("BatchNormalization", 7, 9)
def batch_norm_by_outputs(
    x: Tensor, *parameters: Tensor, epsilon: float, momentum: float, outputs: int, spatial: int = 1
) -> tuple[Tensor, ...]:
    """In opsets 7 to 13, asking for the statistics selects training mode."""
    return _batch_norm(x, parameters, epsilon, momentum, outputs > 1, bool(spatial))


@lower("BatchNormalization", 1, 6)
def batch_norm_by_is_test(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    is_test: int,
    spatial: int,
    consumed_inputs: object = None,
) -> tuple[Tensor, ...]:
    return _batch_norm(x, parameters, epsilon, momentum, not is_test, bool(spatial))


def _batch_norm(
    x: Tensor,
    parameters: Sequence[Tensor],
    epsilon: float,
    momentum: float,
    training: bool,
    spatial: bool = True,
) -> tuple[Tensor, ...]:
    """Y; in training also the running mean and variance, and those of the batch."""
    dims.require(x.ndim > 0, "the input must have a batch axis")
    features = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    pixel_axes = range(1 + len(features), x.ndim)
    common = np.result_type(x.dtype, *(values.dtype for values in parameters))
    scale, bias, mean, variance = (
        op.conform(values, features, what)
        .astype(common)
        .reshape([*features, *[1] * len(pixel_axes)])
        for values, what in zip(parameters, ("scale", "B", "the mean", "the variance"))
    )
    if not training:
        factor = scale / op.sqrt(variance + epsilon)
        return (x * factor.astype(x.dtype) + (bias - mean * factor).astype(x.dtype),)

    batch_mean, deviation, batch_variance = _moments(x.astype(common), [0, *pixel_axes])
    y = deviation * (scale / op.sqrt(batch_variance + epsilon)) + bias
    statistics = (
        mean * momentum + batch_mean * (1 - momentum),
        variance * momentum + batch_variance * (1 - momentum),
        batch_mean,
        batch_variance,
    )
    dtype = parameters[-1].dtype
    return y.astype(x.dtype), *(values.reshape(features).astype(dtype) for values in statistics)


@lower("InstanceNormalization", 6, 22)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    y = _standardized(x, range(2, x.ndim), epsilon)
    return y * _by_channel(scale, x, "scale") + _by_channel(bias, x, "B")


@lower("GroupNormalization", 21, 21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int
) -> Tensor:
    groups = _grouped(_stashed(x, stash_type), num_groups)
    y = _standardized(groups, range(2, groups.ndim), epsilon).reshape(x.shape).astype(x.dtype)
    return y * _by_channel(scale, x, "scale") + _by_channel(bias, x, "bias")


@lower("GroupNormalization", 18, 18)
def group_norm_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    """Before opset 21, `scale` and `bias` have one element for each group."""
    return instance_norm(_grouped(x, num_groups), scale, bias, epsilon=epsilon).reshape(x.shape)


def _grouped(x: Tensor, groups: int) -> Tensor:
    channels = x.shape[dims.axis(1, x.ndim)]
    message = f"the channels of {x} do not form {groups} equal groups"
    op.require(groups > 0 and sc.equal(channels % groups, 0), message)
    return x.reshape(sc.replaced(x.shape, 1, groups, channels // groups))


@lower("LayerNormalization", 17, 17)
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(dims.axis(axis, x.ndim), x.ndim)
    mean, deviation, variance = _moments(_stashed(x, stash_type), axes)
    inverse_deviation = 1 / op.sqrt(variance + epsilon)
    y = (deviation * inverse_deviation).astype(x.dtype) * op.broadcastable(scale, x.shape)
    if bias is not None:
        y = y + op.broadcastable(bias, x.shape)
    stash = dtypes.from_code(stash_type)
    return y, mean.astype(stash), inverse_deviation.astype(stash)


@lower("RMSNormalization", 23, 23)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    x = _stashed(x, stash_type)
    mean_square = op.reduce_mean(x * x, range(dims.axis(axis, x.ndim), x.ndim), keepdims=True)
    normalized = x * (1 / op.sqrt(mean_square + epsilon))
    return normalized.astype(scale.dtype) * op.broadcastable(scale, x.shape)


@lower("MeanVarianceNormalization", 9, 29)
def mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    _, deviation, variance = _moments(x, axes or range(x.ndim))
    return deviation / (op.sqrt(variance) + epsilon)


@lower("LpNormalization", 1, 22)
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    """Zeros stay zeros. Dividing by the largest element first keeps the norm in range."""
    top = op.reduce_max(abs(x), axis, keepdims=True)
    x = x / op.where((top > 0) & (top < np.inf), top, 1)
    total = op.reduce_sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    return x / op.where(op.equal(total, 0), 1, total if p == 1 else op.sqrt(total))


@lower("LRN", 1, 13)
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    op.require(size > 0, f"size is {size}, but must be positive")
    channel, none = dims.axis(1, x.ndim), (0,) * x.ndim
    before, after = (sc.replaced(none, channel, n) for n in ((size - 1) // 2, size // 2))
    squares = op.pad(x * x, before, after)
    square_sum = op.compute(
        x.shape, lambda n, c, *pixel: op.sum_over([size], lambda k: squares[n, c + k, *pixel])
    )
    return x / power(bias + alpha / size * square_sum, op.constant(beta, x.dtype))
