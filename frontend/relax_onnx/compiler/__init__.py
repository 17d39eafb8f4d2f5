"""From a model to a program that is ready to run."""

import gc
from collections.abc import Sequence

import tvm
from tvm import relax

from relax_onnx.compiler import analysis, gpu
from relax_onnx.runtime import hardware, manifest, memory
from relax_onnx.runtime.manifest import Manifest
from relax_onnx.runtime.program import Program
from relax_onnx_passes import OnnxError, OnnxSemanticsPipeline, OptimizeForCPU, Rule
from relax_onnx_passes.dialect.signature import Signature
from relax_onnx_passes.targets.cpu.compilation import compile_optimized

_LARGE_WEIGHTS = 16 << 20  # in bytes


class Compilation:
    """Holds one stage of a model at a time, so that its weights exist at most twice."""

    def __init__(self, raw: tvm.IRModule) -> None:
        signature = Signature.of(raw)
        assert signature is not None
        self.signature = signature
        self._mod = raw
        self._is_large = analysis.constant_bytes(raw) > _LARGE_WEIGHTS

    def finish(
        self, target: tvm.target.Target, preserve_nan: bool, rules: Sequence[Rule]
    ) -> Program:
        is_cpu = target.kind.name == "llvm"
        try:
            self._advance(OnnxSemanticsPipeline(preserve_nan, rules))
            self._advance(OptimizeForCPU(target) if is_cpu else gpu.Schedule(target))
            description = self._describe(target)
            self._advance(lambda mod: _with_manifest(mod, description))
            executable = (compile_optimized if is_cpu else gpu.compile_scheduled)(self._mod, target)
            program = Program(executable.mod, description)
        except OnnxError as error:
            raise OnnxError(str(error)) from error.__cause__
        except Exception as error:
            reason = str(error).strip() or type(error).__name__
            raise OnnxError(f"TVM cannot compile the model for {target.kind}: {reason}") from error
        if self._is_large:
            memory.trim_heap()
        return program

    def _advance(self, stage: tvm.transform.Pass) -> None:
        if self._is_large:  # the last stage's input may live on in a reference cycle
            gc.collect()
        self._mod = stage(self._mod)

    def _describe(self, target: tvm.target.Target) -> Manifest:
        is_cpu = target.kind.name == "llvm"
        host = target if is_cpu else target.host
        return Manifest(
            self.signature,
            "cpu" if is_cpu else target.kind.name,
            hardware.architecture(host),
            hardware.features(host),
            analysis.fresh_outputs(self._mod["main"], len(self.signature.outputs)),
            # A loop can ask for a new size on each trip, and the pool would keep them all.
            "naive" if is_cpu and analysis.has_recursion(self._mod) else "pooled",
            analysis.kernel_nodes(self._mod),
        )


def _with_manifest(mod: tvm.IRModule, description: Manifest) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    with builder.function(manifest.FUNCTION, []):
        builder.emit_func_output(tvm.ir.StringImm(description.to_json()))
    return builder.get()
