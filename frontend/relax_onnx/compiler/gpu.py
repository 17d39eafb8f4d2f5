"""Kernels for a GPU, by TVM's own schedules.

Nothing is fused, since in a fused kernel TVM folds `x - x` to 0 and `x == x` to true.
"""

import contextlib
import math

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from relax_onnx.compiler import analysis
from relax_onnx_passes import OnnxError
from relax_onnx_passes.tir import scalar as sc

MAX_SCRATCH_ELEMENTS = 1 << 14  # of a serial kernel, which keeps them on one thread's stack


@tvm.transform.module_pass(opt_level=0)
class Schedule:
    """Legalizes plain Relax and binds each kernel to the threads of `target`."""

    def __init__(self, target: tvm.target.Target) -> None:
        self.target = target

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with self.target:
            mod = relax.transform.LegalizeOps(skip_ops=["relax.reshape"])(mod).clone()
            refused = []
            for name, nodes in analysis.kernel_nodes(mod).items():
                if (kernel := _schedule(mod[name], self.target)) is None:
                    refused += nodes
                else:
                    mod[name] = kernel.with_attr("tirx.is_scheduled", True)
        if refused:
            names = ", ".join(map(repr, dict.fromkeys(refused)))
            raise OnnxError(f"these nodes run only on a CPU, not on {self.target.kind}: {names}")
        return mod


def compile_scheduled(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    transform = relax.transform
    passes = [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        *relax.pipeline.finalize_passes(target),
    ]
    return tvm.compile(mod, target, relax_pipeline=tvm.transform.Sequential(passes))


def _schedule(kernel: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc | None:
    if len(sc.find(kernel.body, s_tir.SBlock)) > 1:  # more than the root, so it has loops to bind
        rules = dlight.gpu
        for rule in (
            rules.Matmul,
            rules.GEMV,
            rules.Reduction,
            rules.GeneralReduction,
            rules.Fallback,
        ):
            # A rule may decline a kernel by raising.
            with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
                if schedule := rule().apply(kernel, target, False):
                    return schedule.mod["main"]
    return _on_one_thread(kernel)


def _on_one_thread(kernel: tirx.PrimFunc) -> tirx.PrimFunc | None:
    scratch = [allocation.buffer for allocation in sc.find(kernel.body, tirx.AllocBuffer)]
    if sc.find(kernel.body, tirx.AssertStmt) or not all(map(_fits_stack, scratch)):
        return None
    local = {
        buffer: tirx.decl_buffer(buffer.ty.shape, buffer.ty.dtype, scope="local", layout=None)
        for buffer in scratch
    }
    body = tvm_ffi.structural_map(kernel.body, (tvm.ir.Var, lambda var: local.get(var, var)))
    thread = tirx.Var("thread", "int32")
    axis = tirx.IterVar((0, 1), thread, tirx.IterVar.ThreadIndex, "threadIdx.x")
    return kernel.with_body(tirx.AttrStmt(axis, "thread_extent", 1, body))


def _fits_stack(buffer: tvm.ir.Var) -> bool:
    shape = buffer.ty.shape
    is_static = all(isinstance(dim, tirx.IntImm) for dim in shape)
    return is_static and math.prod(dim.value for dim in shape) <= MAX_SCRATCH_ELEMENTS
