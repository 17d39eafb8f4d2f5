"""Building the output of `OptimizeForGPU` without the passes that it has made needless."""

import tvm
from tvm import relax


def compile_scheduled(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    passes = [
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        *relax.pipeline.finalize_passes(target),
    ]
    return tvm.compile(mod, target, relax_pipeline=tvm.transform.Sequential(passes))
