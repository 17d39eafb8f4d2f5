"""Binding each kernel's loops to a GPU's threads, by TVM's dlight rules."""

import contextlib
import math

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from relax_onnx_passes.emit.procedures import OPAQUE
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.tir import faults, loops
from relax_onnx_passes.tir import scalar as sc

_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction)


def schedule(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """`mod` with kernels that TVM's own pipeline leaves as they are."""
    mod = mod.clone()
    for name, kernel in mod.functions_items():
        if isinstance(kernel, tirx.PrimFunc) and faults.SCHEDULED not in kernel.attrs:
            if "gpu" in target.keys:
                _require_no_allocation(name.name_hint, kernel)
                kernel = _without_empty_launches(_bound(kernel, target))
            else:
                kernel = _inlined(kernel)
            final = {faults.SCHEDULED: True, "op_pattern": OPAQUE}
            mod[name] = kernel.without_attr("global_symbol").with_attr(final)
    return mod


def _require_no_allocation(name: str, kernel: tirx.PrimFunc) -> None:
    if any(a.buffer.scope() == "global" for a in sc.find(kernel.body, tirx.AllocBuffer)):
        raise OnnxError(f"the kernel {name!r} computes the size of its scratch, so it needs a CPU")


def _inlined(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    plan = s_tir.Schedule(kernel)
    dlight.try_inline(plan, dlight.normalize_prim_func(plan) or [])
    return plan.mod["main"]


def _bound(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    for rule in _RULES:
        # A rule may decline a kernel by raising, or schedule it in a way that cannot be built.
        with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
            plan = rule().apply(kernel, target, False)
            if plan and _can_launch(plan.mod["main"], target):
                return plan.mod["main"]
    return dlight.gpu.Fallback().apply(kernel, target, False).mod["main"]


def _can_launch(kernel: tirx.PrimFunc, target: Target) -> bool:
    """Whether the device holds what the kernel allocates. Raises if TVM cannot lower it."""
    mod = tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")})
    lower, _, _ = tirx.get_tir_pipeline("s_tir")
    mod = lower(tirx.transform.BindTarget(target.with_host(target.host or Target("llvm")))(mod))
    for name, launched in mod.functions_items():
        if name.name_hint != "main":
            buffers = [a.buffer for a in sc.find(launched.body, tirx.AllocBuffer)]
            if any(b.scope() == "global" or sc.free_symbols(*b.ty.shape) for b in buffers):
                return False
            shared = sum(_bytes(b) for b in buffers if b.scope().startswith("shared"))
            if shared > target.attrs.get("max_shared_memory_per_block", 16384):
                return False
    return True


def _bytes(buffer: tvm.ir.Var) -> int:
    return math.prod(map(int, buffer.ty.shape)) * tvm.DataType(str(buffer.ty.dtype)).itemsize


def _without_empty_launches(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Asked for no blocks, TVM launches one, and that would write past an empty tensor."""

    def guarded(launch: tirx.Stmt) -> tirx.Stmt:
        bound = (loop for loop in sc.find(launch, tirx.For) if loop.thread_binding is not None)
        counts = [loop.extent for loop in bound if sc.free_symbols(loop.extent)]
        if not counts:
            return launch
        # A loop, since TVM refuses a barrier under an `if`, even under one of the host's.
        trips = sc.select(sc.all_of(*(count > 0 for count in counts)), 1, 0)
        with loops.collect() as statements, loops.loop(trips):
            loops.add(launch)
        return statements[0]

    root = kernel.body.block
    launches = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    body = loops.sequence([*map(guarded, launches)])
    block = s_tir.SBlock(
        [], root.reads, root.writes, "root", body, None, root.alloc_buffers, None, root.annotations
    )
    return kernel.with_body(s_tir.SBlockRealize([], sc.as_expr(True), block))
