"""Ways to judge GPU code without a GPU."""

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relax_onnx import from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline, OptimizeForGPU
from relax_onnx_passes.tir import scalar as sc
from support import build

CUDA = tvm.target.Target(
    {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 49152}, host="llvm"
)
# The same schedules, without calls of CUDA's own functions.
OTHER_GPU = tvm.target.Target(
    {"kind": "opencl", "max_num_threads": 256, "max_shared_memory_per_block": 49152}, host="llvm"
)


def lowered(model, rules=()):
    return OnnxSemanticsPipeline(rules=rules)(from_onnx(model))


def fused(model, rules=()):
    """A function from feeds to outputs, by the GPU's fused kernels on LLVM."""
    return _runner(model, OptimizeForGPU("llvm")(lowered(model, rules)))


def scheduled(model, rules=()):
    """The same by the GPU's schedules, with one thread taking the place of each in turn."""
    mod = OptimizeForGPU(OTHER_GPU)(lowered(model, rules))
    return _runner(model, tirx.transform.Apply(_serial)(mod))


def _runner(model, mod):
    relax.analysis.well_formed(mod)
    run = build(mod)
    return lambda feeds: run(*(feeds[v.name] for v in model.graph.input if v.name in feeds))


def _serial(kernel):
    def unbound(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    in_main_memory = {
        buffer: tirx.decl_buffer(buffer.ty.shape, buffer.ty.dtype, layout=None)
        for block in sc.find(kernel.body, s_tir.SBlock)
        for buffer in block.alloc_buffers
    }
    kernel = tvm_ffi.structural_map(kernel, (tvm.ir.Var, lambda v: in_main_memory.get(v, v)))
    return tvm_ffi.structural_map(kernel, (tirx.For, unbound))


def cuda_source(executable):
    parts = executable.mod._collect_from_import_tree(lambda part: part.kind == "cuda")
    return "".join(part.inspect_source("cuda") for part in parts)
