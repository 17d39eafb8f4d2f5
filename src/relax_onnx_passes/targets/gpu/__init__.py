"""The GPU path: TVM's own fusion and schedules, held to IEEE's results."""

import tvm
from tvm import relax, tirx

from relax_onnx_passes.targets.gpu.cuda_math import with_accurate_functions
from relax_onnx_passes.targets.gpu.fusion import fuse
from relax_onnx_passes.targets.gpu.scheduling import schedule


@tvm.transform.module_pass(opt_level=0)
class OptimizeForGPU:
    """Turns plain Relax into fused kernels bound to a GPU's threads, for `tvm.compile`.

    Args:
        target: A GPU target; by default the current one. With an LLVM target the kernels are fused
            just the same but stay serial, so that their results can be checked without a GPU.
    """

    def __init__(self, target: tvm.target.Target | str | dict[str, object] | None = None) -> None:
        self.target = target

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with tvm.target.Target(self.target or tvm.target.Target.current(False)) as target:
            mod = relax.transform.LegalizeOps({"relax.reshape": _view})(mod)
            mod = schedule(fuse(mod), target)
        if target.kind.name == "cuda":
            mod = tirx.transform.Apply(with_accurate_functions)(mod)
        return mod


def _view(_: relax.BlockBuilder, reshape: relax.Call) -> relax.Expr:
    return relax.op.memory.view(reshape.args[0], reshape.ty.shape)
