"""DequantizePacked: GGUF's block formats. Each decoder maps a row of bytes to a row of values."""

import functools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

Decoder = Callable[[Tensor], Tensor]

_FORMATS: dict[str, tuple[int, int, Decoder]] = {}
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@lower("DequantizePacked", 29, 29)
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int) -> Tensor:
    """Limit: the formats with large codebooks (iq1_*, iq2_* and iq3_*) are refused."""
    op.require(format in _FORMATS, f"the format {format!r} is not supported")
    elements, size, decode = _FORMATS[format]
    whole = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    op.require(whole, f"the shape {shape} does not end in whole blocks of {elements}")
    dtype = dtypes.from_code(output_dtype)
    op.require(dtypes.is_float(dtype) and dtypes.bits(dtype) >= 16, f"y cannot be of {dtype}")
    count = math.prod(shape) // elements
    blocks = op.conform(x, [count * size], "x").reshape([count, size])
    return decode(blocks).reshape(shape).astype(dtype) if count else op.full(shape, 0, dtype)


def bit_fields(rows: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each byte split into fields of `bits`: the lowest ones of `run` bytes, then their next."""
    count, size = rows.shape
    runs = rows.reshape([count, size // run, run])
    planes = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return op.stack(planes, 2).reshape([count, size * len(planes)])


def _format(name: str, elements: int, size: int) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        _FORMATS[f"gguf:{name}"] = (elements, size, decode)
        return decode

    return register


def _bytes(b: Tensor, start: int, count: int) -> Tensor:
    return op.narrow(b, 1, start, count)


def _fields(b: Tensor, start: int, count: int, bits: int, run: int = 1) -> Tensor:
    return bit_fields(_bytes(b, start, count), bits, run).astype(np.float32)


def _signed(b: Tensor, start: int, count: int) -> Tensor:
    return _bytes(b, start, count).astype(np.int8).astype(np.float32)


def _float(b: Tensor, start: int, size: int = 2) -> Tensor:
    parts = [_bytes(b, start + k, 1).astype(f"u{size}") << 8 * k for k in range(size)]
    return op.bitcast(functools.reduce(Tensor.__or__, parts), f"f{size}").astype(np.float32)


def _look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return op.take(op.constant(np.array(table, np.float32)), codes.astype(np.int64), 0)


def _scaled(scales: Tensor, codes: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each of a block's equal parts times its own scale, less its own offset."""
    y = op.expand_dims(scales, 2) * codes.reshape([*scales.shape, -1])
    return y if offsets is None else y - op.expand_dims(offsets, 2)


def _five_bits(b: Tensor, start: int) -> Tensor:
    return _fields(b, start, 4, 1) * 16 + _fields(b, start + 4, 16, 4, 16)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    def six_bits(start: int, nibbles: Tensor) -> Tensor:
        own = _bytes(b, start, 4)
        return op.concat([own & 63, nibbles | ((own >> 6) << 4)], 1).astype(np.float32)

    shared = _bytes(b, 12, 4)
    scales, offsets = six_bits(4, shared & 15), six_bits(8, shared >> 4)
    return _scaled(_float(b, 0) * scales, codes, _float(b, 2) * offsets)


@_format("q1_0", 128, 18)
def _q1_0(b: Tensor) -> Tensor:
    return _float(b, 0) * (_fields(b, 2, 16, 1) * 2 - 1)


@_format("q2_0", 64, 18)
def _q2_0(b: Tensor) -> Tensor:
    return _float(b, 0) * (_fields(b, 2, 16, 2) - 1)


@_format("q4_0", 32, 18)
def _q4_0(b: Tensor) -> Tensor:
    return _float(b, 0) * (_fields(b, 2, 16, 4, 16) - 8)


@_format("q4_1", 32, 20)
def _q4_1(b: Tensor) -> Tensor:
    return _float(b, 0) * _fields(b, 4, 16, 4, 16) + _float(b, 2)


@_format("q5_0", 32, 22)
def _q5_0(b: Tensor) -> Tensor:
    return _float(b, 0) * (_five_bits(b, 2) - 16)


@_format("q5_1", 32, 24)
def _q5_1(b: Tensor) -> Tensor:
    return _float(b, 0) * _five_bits(b, 4) + _float(b, 2)


@_format("q8_0", 32, 34)
def _q8_0(b: Tensor) -> Tensor:
    return _float(b, 0) * _signed(b, 2, 32)


@_format("q8_1", 32, 36)
def _q8_1(b: Tensor) -> Tensor:
    return _float(b, 0) * _signed(b, 4, 32)


@_format("q2_k", 256, 84)
def _q2_k(b: Tensor) -> Tensor:
    scales, offsets = op.split(_fields(b, 0, 16, 4, 16), [16, 16], 1)
    return _scaled(_float(b, 80) * scales, _fields(b, 16, 64, 2, 32), _float(b, 82) * offsets)


@_format("q3_k", 256, 110)
def _q3_k(b: Tensor) -> Tensor:
    scales = _fields(b, 104, 4, 2, 4) * 16 + _fields(b, 96, 8, 4, 8) - 32
    codes = _fields(b, 0, 32, 1, 32) * 4 + _fields(b, 32, 64, 2, 32) - 4
    return _scaled(_float(b, 108) * scales, codes)


@_format("q4_k", 256, 144)
def _q4_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _fields(b, 16, 128, 4, 32))


@_format("q5_k", 256, 176)
def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _fields(b, 16, 32, 1, 32) * 16 + _fields(b, 48, 128, 4, 32))


@_format("q6_k", 256, 210)
def _q6_k(b: Tensor) -> Tensor:
    codes = _fields(b, 128, 64, 2, 32) * 16 + _fields(b, 0, 128, 4, 64) - 32
    return _scaled(_float(b, 208) * _signed(b, 192, 16), codes)


@_format("q8_k", 256, 292)
def _q8_k(b: Tensor) -> Tensor:
    return _float(b, 0, 4) * _signed(b, 4, 256)


@_format("iq4_nl", 32, 18)
def _iq4_nl(b: Tensor) -> Tensor:
    return _float(b, 0) * _look_up(_NON_LINEAR, bit_fields(_bytes(b, 2, 16), 4, 16))


@_format("iq4_xs", 256, 136)
def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(b, 2, 2, 2) * 16 + _fields(b, 4, 4, 4) - 32
    codes = _look_up(_NON_LINEAR, bit_fields(_bytes(b, 8, 128), 4, 16))
    return _scaled(_float(b, 0) * scales, codes)


@_format("tq1_0", 256, 54)
def _tq1_0(b: Tensor) -> Tensor:
    """A byte over 256 is a fraction, and the codes are its leading digits in base 3."""
    digits = [
        ((_bytes(b, start, run) * 3**place).astype(np.int32) * 3) >> 8
        for start, run, places in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for place in range(places)
    ]
    return _float(b, 52) * (op.concat(digits, 1) - 1).astype(np.float32)


@_format("tq2_0", 256, 66)
def _tq2_0(b: Tensor) -> Tensor:
    return _float(b, 64) * (_fields(b, 0, 64, 2, 32) - 1)


@_format("mxfp4", 32, 17)
def _mxfp4(b: Tensor) -> Tensor:
    half_scale = _look_up([2.0 ** (exponent - 128) for exponent in range(256)], _bytes(b, 0, 1))
    return half_scale * _look_up(_TWICE_FLOAT4, bit_fields(_bytes(b, 1, 16), 4, 16))


@_format("nvfp4", 64, 36)
def _nvfp4(b: Tensor) -> Tensor:
    """A scale is a float8e4m3 without a sign, in which 0x7F is zero and 0xFF is 480."""
    finite = np.arange(0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).tolist()
    scales = _look_up([*finite, 0, *finite, 480], _bytes(b, 0, 4))
    return _scaled(scales * 0.5, _look_up(_TWICE_FLOAT4, bit_fields(_bytes(b, 4, 32), 4, 8)))
