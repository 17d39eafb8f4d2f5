"""Random bits, from a counter-based generator that needs nothing but TVM's runtime."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np
from tvm import relax, tirx

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.emit.builder import current
from relax_onnx_passes.emit.procedures import serial_kernel
from relax_onnx_passes.tensor import kernels
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Dim

_GOLDEN_STEP = 0x9E3779B97F4A7C15


def uniform(shape: Sequence[Dim], dtype: np.dtype, seed: float | None) -> Tensor:
    """float32 or float64 numbers in [0, 1), fresh each time the compiled model gets here.

    Every use has a stream of its own. Without a `seed`, one is drawn while lowering.
    What is compiled in one process from one lowered module shares that stream.
    """
    key = _mix(_next_count(seed))
    positions = kernels.compute(shape, lambda *i: sc.flatten_index(i, tuple(shape)), np.uint64)
    digits = np.finfo(dtype).nmant + 1
    bits = _mix(positions * _GOLDEN_STEP + key) >> (64 - digits)
    return bits.astype(dtype) * 2.0**-digits


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's bijection, in which each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _next_count(seed: float | None) -> Tensor:
    """A counter that lives in a constant of the compiled model, and steps each time it is read."""
    builder = current()
    stream = builder.module.get_unique_name("stream")
    origin = f"{stream} {secrets.token_hex() if seed is None else seed}"
    start = np.frombuffer(hashlib.sha256(origin.encode()).digest(), "<u8", count=1)
    stored = dtypes.to_constant(start)
    # An impure call, which returns the very same tensor, hides it from folding and merging.
    copy = relax.Call(relax.ExternFunc("vm.builtin.copy"), [stored], ty_args=[stored.ty])
    counter = builder.emit_effect(copy)
    step = builder.module.add_func(_step_kernel(), "step_counter")
    stepped = builder.emit_effect(relax.op.call_tir_inplace(step, [counter], 0, stored.ty))
    return Tensor.of(stepped).reshape(())


def _step_kernel() -> tirx.PrimFunc:
    counter = loops.Buffer([1], "uint64", "counter")
    with loops.collect() as statements:
        counter[0] = counter[0] + sc.as_expr(1, "uint64")
    return serial_kernel([counter], statements)
