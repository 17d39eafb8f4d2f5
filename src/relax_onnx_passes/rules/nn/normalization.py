"""Operators that scale a tensor by its statistics."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators import normalization
from relax_onnx_passes.operators.normalization import moments
from relax_onnx_passes.rules.math.powers import power
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc


def _standardized(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """`x` with mean 0 and variance 1 over the axes from `axis` on."""
    return normalization.layer_norm(x, None, None, axis=axis, epsilon=epsilon)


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

    batch_mean, deviation, batch_variance = moments(x.astype(common), [0, *pixel_axes])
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
    y = _standardized(x, 2, epsilon)
    return y * _by_channel(scale, x, "scale") + _by_channel(bias, x, "B")


@lower("GroupNormalization", 21, 21)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int
) -> Tensor:
    groups = _grouped(_stashed(x, stash_type), num_groups)
    y = _standardized(groups, 2, epsilon).reshape(x.shape).astype(x.dtype)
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
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    axis, stashed = dims.axis(axis, x.ndim), _stashed(x, stash_type)
    scale = op.broadcastable(scale, x.shape)
    bias = None if bias is None else op.broadcastable(bias, x.shape)
    if stashed is x and all(_spans(p, x, axis) for p in (scale, bias) if p is not None):
        y = normalization.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    else:
        y = _standardized(stashed, axis, epsilon).astype(x.dtype) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return (y,)
    mean, _, variance = moments(stashed, range(axis, x.ndim))
    stash = dtypes.from_code(stash_type)
    return y, mean.astype(stash), (1 / op.sqrt(variance + epsilon)).astype(stash)


@lower("RMSNormalization", 23, 23)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    axis, x = dims.axis(axis, x.ndim), _stashed(x, stash_type)
    scale = op.broadcastable(scale, x.shape)
    if x.dtype == scale.dtype and _spans(scale, x, axis):
        return normalization.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    return normalization.rms_norm(x, None, axis=axis, epsilon=epsilon).astype(scale.dtype) * scale


def _spans(parameter: Tensor, x: Tensor, axis: int) -> bool:
    return dims.identical(parameter.shape, x.shape[axis:])


@lower("MeanVarianceNormalization", 9, 29)
def mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    _, deviation, variance = moments(x, axes or range(x.ndim))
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
