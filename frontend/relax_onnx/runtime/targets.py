"""Reading the `target` argument."""

import json
from collections.abc import Mapping
from typing import TypeAlias

import tvm
from tvm.target import Target

from relax_onnx.runtime import hardware
from relax_onnx_passes import OnnxError

TargetLike: TypeAlias = Target | str | Mapping[str, object] | None

_DEFAULT_CUDA = {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 49152}


def resolve(target: TargetLike) -> Target:
    """An LLVM target, or a CUDA target with its host. None and "cpu" are this machine."""
    if target is None or (isinstance(target, str) and target == "cpu"):
        return _this_cpu()
    try:
        resolved = _parse(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OnnxError(f"the target {target!r} is not valid: {error}") from None
    if resolved.kind.name == "cuda":
        return resolved if resolved.host else resolved.with_host(Target("llvm"))
    if resolved.kind.name != "llvm":
        raise OnnxError(f"the target {target!r} is not supported; llvm and cuda targets are")
    return resolved


def _parse(target: Target | str | Mapping[str, object]) -> Target:
    if isinstance(target, str):
        if target == "cuda":
            return Target.from_device("cuda") if tvm.cuda().exist else Target(_DEFAULT_CUDA)
        if target in tvm.target.codegen.llvm_get_cpu_archlist(Target("llvm")):
            return Target({"kind": "llvm", "mcpu": target})
    return Target(dict(target) if isinstance(target, Mapping) else target)


def _this_cpu() -> Target:
    target = Target.from_device("cpu")
    features = hardware.features(target)
    # LLVM uses SSE4a's bit fields for small shuffles, and an EPYC takes hundreds of cycles for one.
    if unused := [*hardware.missing(features), *{"sse4a"}.intersection(features)]:
        return Target({**json.loads(str(target)), "mattr": [f"-{name}" for name in unused]})
    return target
