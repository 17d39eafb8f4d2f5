"""Tables and matrices that are quantized in blocks. They stay packed until they are read."""

from typing import Literal

import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit import dims
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim, Scalar

_FLOAT4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NORMAL_FLOAT4 = (  # the quantiles of the normal distribution that the QLoRA paper lists
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302),
    *(-0.0910500363, 0.0, 0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417),
    *(0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)
_CODEBOOKS = ((*_FLOAT4, *-_FLOAT4), _NORMAL_FLOAT4)


@lower("com.microsoft.GatherBlockQuantized", 1, 1, widen=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: Literal[2, 4, 8] = 4,
) -> Tensor:
    """uint8 `data` and `zeros` hold several codes a byte, along their last axis."""
    axis, blocked = dims.axis(gather_axis, data.ndim), dims.axis(quantize_axis, data.ndim)
    is_packed = data.dtype == np.uint8
    op.require(is_packed or dtypes.is_narrow(data.dtype), f"data cannot be {data}")
    op.require(indices.dtype.kind == "i" and scales.is_float, "indices or scales has a wrong type")
    op.require(block_size >= (0 if data.is_float else 1), f"block_size cannot be {block_size}")
    op.require(
        not is_packed or axis < blocked == data.ndim - 1,
        "uint8 data must be quantized along its last axis, and gathered along another",
    )
    per_byte = 8 // bits if is_packed else 1
    length = data.shape[blocked] * per_byte
    block = block_size or sc.maximum(length, 1)
    blocks = sc.ceildiv(length, block)
    indices = op.checked_indices(indices, data.shape[axis])

    def for_each_code(parameter: Tensor, per_byte: int, name: str) -> Tensor:
        shape = sc.replaced(data.shape, blocked, sc.ceildiv(blocks, per_byte))
        if data.is_float and parameter.ndim == data.ndim:  # one scale may serve a whole axis
            parameter = op.broadcast_to(parameter, shape)
        parameter = op.conform(parameter, shape, name)
        if axis == blocked:
            return op.take(parameter, indices // op.constant(block, np.int64), axis)
        rows = _unpacked(op.take(parameter, indices, axis), per_byte)
        return _repeated(rows, blocked + (indices.ndim - 1) * (blocked > axis), block, length)

    steps = _unpacked(op.take(data, indices, axis), per_byte).astype(np.float32)
    if zeros is not None:
        op.require(zeros.dtype == data.dtype and not data.is_float, f"zero_points is {zeros}")
        steps -= for_each_code(zeros, per_byte, "zero_points").astype(np.float32)
    elif is_packed:
        steps -= 1 << (bits - 1)
    return (steps * op.widened(for_each_code(scales, 1, "scales"))).astype(scales.dtype)


def _unpacked(x: Tensor, per_byte: int) -> Tensor:
    """Each byte's fields along the last axis, the lowest first."""
    if per_byte == 1:
        return x
    bits = 8 // per_byte

    def field(*i: Dim) -> Scalar:
        byte = sc.cast(x[*i[:-1], i[-1] // per_byte], "int32")
        return (byte >> sc.cast(i[-1] % per_byte * bits, "int32")) & ((1 << bits) - 1)

    return op.compute([*x.shape[:-1], x.shape[-1] * per_byte], field)


def _repeated(x: Tensor, axis: int, times: Dim, length: Dim) -> Tensor:
    shape = sc.replaced(x.shape, axis, length)
    return op.compute(shape, lambda *i: x[sc.replaced(i, axis, i[axis] // times)], x.dtype)


@lower("com.microsoft.MatMulBnb4", 1, 1)
def matmul_bnb4(
    a: Tensor,
    packed: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[1] = 1,
    training_mode: int = 0,  # says only that the weights must not be rearranged
) -> Tensor:
    """bitsandbytes' format: blocks run through the flattened matrix, high half-bytes first.

    Limit: transB must be 1.
    """
    op.require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    op.require(packed.dtype == np.uint8, f"B cannot be {packed}")
    packed = packed.reshape([sc.ceildiv(N * K, 2)])
    absmax = absmax.reshape([sc.ceildiv(N * K, block_size)])
    codebook = op.constant(np.array(_CODEBOOKS[quant_type]), a.dtype)

    def weight(n: Dim, k: Dim) -> Scalar:
        at = n * K + k
        code = (sc.cast(packed[at // 2], "int64") >> (4 - at % 2 * 4)) & 15
        return codebook[code] * absmax[at // block_size]

    return a @ op.compute([N, K], weight).transpose(1, 0)
