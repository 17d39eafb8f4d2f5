"""The types of 8 bits or fewer that TVM cannot compute in, and bfloat16, as bit patterns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from tvm import tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.tensor import elementwise, kernels
from relax_onnx_passes.tensor.core import Tensor, constant
from relax_onnx_passes.tensor.operator import operator
from relax_onnx_passes.tir import scalar as sc

RoundMode = Literal["up", "down", "nearest"]

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_MANTISSA_BITS = 23  # of float32, as are the next three
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_SMALLEST_NORMAL = 1 << _MANTISSA_BITS


def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits as another type of the same width in bytes."""
    dtype = np.dtype(dtype)
    if x.dtype.itemsize != dtype.itemsize:
        raise OnnxError(f"{x.dtype} and {dtype} differ in width")
    if x.value is not None:
        return constant(x.value.view(dtype))
    stored = dtypes.carrier(dtype)
    if stored == dtypes.carrier(x.dtype):
        return Tensor(x.shape, dtype, x.expr)
    return kernels.compute(x.shape, lambda *i: tirx.reinterpret(stored, x[i]), dtype)


def decode(x: Tensor) -> Tensor:
    """The exact values of a narrow tensor, as float32 or int8."""
    if x.dtype == dtypes.BFLOAT16:
        return _widen_bfloat16(x)
    table, codes = _values(x.dtype), bitcast(x, np.uint8)
    if codes.value is not None:
        return constant(table[codes.value])
    values = constant(table)
    return kernels.compute(x.shape, lambda *i: values[codes[i]])


@operator(lambda x: (x.shape, dtypes.FLOAT32))
def _widen_bfloat16(x: Tensor) -> Tensor:
    return bitcast(bitcast(x, np.uint16).astype(np.uint32) << 16, np.float32)


def in_packed_form(x: Tensor) -> Tensor:
    """A constant of a sub-byte type, as a tensor that is computed from whole bytes."""
    assert x.value is not None
    bits = dtypes.bits(x.dtype)
    packed = constant(pack_bits(x.value.view(np.uint8).ravel(), bits))
    return bitcast(unpack_bits(packed, bits=bits, count=x.size), x.dtype).reshape(x.shape)


def pack_bits(codes: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` of each byte along the last axis, packed with the first lowest."""
    count = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    fields = ((codes[..., k::count] & ((1 << bits) - 1)) << (k * bits) for k in range(count))
    return functools.reduce(np.bitwise_or, fields)


def unpacked_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """The reverse of `pack_bits`."""
    fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


@operator(lambda packed, *, bits, count: ((count,), packed.dtype), folds=False)
def unpack_bits(packed: Tensor, *, bits: int, count: int) -> Tensor:
    """The first `count` codes of a vector of bytes, one to a byte."""
    return kernels.compute([count], lambda i: code_at(packed.__getitem__, i, bits))


def code_at(byte: Callable[[sc.Dim], sc.Scalar], position: sc.Dim, bits: int) -> sc.Scalar:
    shift = sc.cast(position % (8 // bits) * bits, "uint8")
    return (byte(position // (8 // bits)) >> shift) & sc.as_expr((1 << bits) - 1, "uint8")


@functools.cache
def _values(dtype: np.dtype) -> np.ndarray:
    """What each byte stands for. The bits above a sub-byte type's own are ignored."""
    codes = (np.arange(256) % (1 << dtypes.bits(dtype))).astype(np.uint8)
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float32 if dtypes.is_float(dtype) else np.int8)


def encode_integer(x: Tensor, dtype: np.dtype) -> Tensor:
    """An integer keeps its low bits. A float is truncated, and is 0 if out of range."""
    if x.is_float:
        limits = ml_dtypes.iinfo(dtype)
        x = elementwise.where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
    return bitcast(x.astype(np.uint8) & ((1 << dtypes.bits(dtype)) - 1), dtype)


def encode_float(x: Tensor, dtype: np.dtype, saturate: bool, round_mode: RoundMode) -> Tensor:
    """The float32 `x` as a narrow float, by the tables in the specification of Cast."""
    bits = bitcast(x, np.uint32)
    if dtype == dtypes.BFLOAT16:
        code = elementwise.where((bits & _MAGNITUDE) > _INFINITY, 0x7FC0, _shift_to_even(bits, 16))
    elif dtype == _E8M0:
        code = _power_of_two(bits & _MAGNITUDE, saturate, round_mode)
    else:
        code = _small_float(bits, _format(dtype), saturate)
    return bitcast(code.astype(dtypes.carrier(dtype)), dtype)


@dataclass(frozen=True)
class _Format:
    """A float with a sign, an exponent, a mantissa and subnormals. The last three are codes."""

    bits: int
    mantissa_bits: int
    smallest_normal: float
    has_negative_zero: bool
    largest: int
    overflow: int  # infinity, or else as `nan`
    nan: int  # or else `largest`


@functools.cache
def _format(dtype: np.dtype) -> _Format:
    info, values = ml_dtypes.finfo(dtype), _values(dtype)

    def code(matches: np.ndarray, default: int = 0) -> int:
        return int(matches.argmax()) if matches.any() else default

    largest = code(values == float(info.max))
    nan = code(np.isnan(values), largest)
    return _Format(
        bits=info.bits,
        mantissa_bits=info.nmant,
        smallest_normal=float(info.smallest_normal),
        has_negative_zero=bool(values[1 << (info.bits - 1)] == 0),
        largest=largest,
        overflow=code(np.isinf(values), nan),
        nan=nan,
    )


def _small_float(bits: Tensor, form: _Format, saturate: bool) -> Tensor:
    where, magnitude = elementwise.where, bits & _MAGNITUDE
    dropped, threshold = _MANTISSA_BITS - form.mantissa_bits, _bits_of(form.smallest_normal)
    normal = _shift_to_even(magnitude - (threshold - _SMALLEST_NORMAL), dropped)
    # float32's step at `anchor` is that of the subnormals, so the addition does the rounding.
    anchor = form.smallest_normal * 2**dropped
    anchored = bitcast(bitcast(magnitude, np.float32) + anchor, np.uint32)
    code = where(magnitude < threshold, anchored - _bits_of(anchor), normal)
    code = where(code > form.largest, form.largest if saturate else form.overflow, code)
    code = where(magnitude > _INFINITY, form.nan, code)
    signed = code | ((bits >> 31) << (form.bits - 1))
    return signed if form.has_negative_zero else where(code > 0, signed, code)


def _power_of_two(magnitude: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    where, nan = elementwise.where, 0xFF
    smallest, largest = _bits_of(2.0**-127), _bits_of(2.0**127)
    clamped = elementwise.minimum(elementwise.maximum(magnitude, smallest), largest)
    # The lowest power is subnormal in float32: make its leading bit implicit, like the others'.
    normalized = where(clamped < _SMALLEST_NORMAL, (clamped - smallest) << 1, clamped)
    carry = {"down": 0, "nearest": _SMALLEST_NORMAL // 2, "up": _SMALLEST_NORMAL - 1}[round_mode]
    valid = magnitude <= _INFINITY if saturate else elementwise.equal(clamped, magnitude)
    return where(valid, (normalized + carry) >> _MANTISSA_BITS, nan)


def _shift_to_even(bits: Tensor, count: int) -> Tensor:
    """`bits / 2**count`, rounded to the nearest integer, with ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
