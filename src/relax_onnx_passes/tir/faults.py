"""Ways round the faults of TVM 0.27.

tests/test_tvm_faults.py shows each fault on bare TVM. When one of those tests starts to pass, it
names what to delete.
"""

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_onnx_passes.dialect.ops import operator_name

SCHEDULED = "tirx.is_scheduled"


def opaque(value: tvm.ir.Expr) -> tvm.ir.Expr:
    """`value`, hidden from TVM's simplifier and interval analysis. It costs nothing."""
    dtype = str(value.ty.dtype)
    if dtype == "bool":  # interval analysis skips a condition, and only LLVM knows the hint's value
        true = tirx.const(True, dtype)
        hint = tirx.call_llvm_pure_intrin(dtype, "llvm.expect", true, true)
        return tirx.Select(value, hint, tirx.const(False, dtype))
    # TVM's vectorizer drops a reinterpretation as the same type.
    twin = dtype[1:] if dtype[0] == "u" else "u" + dtype.replace("float", "int")
    return tirx.reinterpret(dtype, tirx.reinterpret(twin, value))


def bindable(value: tvm.ir.Expr) -> tvm.ir.Expr:
    """`value` in a form that any target can bind to a variable.

    TVM's interval analysis takes whatever is bound for an integer, and can fail on the rest.
    """
    if (dtype := str(value.ty.dtype)) == "bool":
        return tirx.bitwise_not(tirx.bitwise_not(value))
    if dtype.startswith("float"):
        return tirx.reinterpret(dtype, tirx.reinterpret(dtype.replace("float", "int"), value))
    return value


def on_host(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """`kernel` as a host function, which TVM's GPU pipeline would otherwise try to schedule."""
    return kernel.with_attr({"tirx.is_host_func": True, SCHEDULED: True})


def on_stack(buffer: tvm.ir.Var) -> tirx.Stmt:
    """The allocation of a small buffer. On a CPU, TVM would take a local one from the heap."""
    return tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(1, "int32")})


def trips_reshape_analysis(call: relax.Expr, module: relax.BlockBuilder) -> bool:
    """Whether TVM would abort if a dataflow variable held `call`.

    `RewriteDataflowReshape` asks of each copy whether it could be a view. For a result such as
    `[4, 2, n + 3]` it must see that `n + 3` divides `(n + 3) * 2`, which its simplifier has
    multiplied out. Whether that happens depends on how the dims are spelled, so this asks TVM.
    """
    name = operator_name(call)
    if not name.startswith("relax.") or not _may_have_summed_stride(call.ty):
        return False
    if name == "relax.call_tir":
        return _aborts(module.get()[call.args[0]])
    arrays = [x for x in call.args if isinstance(x.ty, relax.TensorType) and x.ty.ndim != 0]
    if len(arrays) > 1 or (legalize := call.op.get_attr("FLegalize")) is None:
        return False
    trial = relax.BlockBuilder()
    trial._begin_dataflow_block()
    legalize(trial, call)  # even arithmetic, such as `x / 1`, may become a copy
    trial._end_block()
    return any(map(_aborts, trial.get().functions.values()))


def _may_have_summed_stride(ty: tvm.ir.Type) -> bool:
    if not isinstance(ty, relax.TensorType) or ty.ndim < 3 or ty.shape is None:
        return False
    sums: list[tvm.ir.Expr] = []
    tvm_ffi.structural_walk(ty.shape, ((tirx.Add, tirx.Sub), lambda node: sums.append(node)))
    return bool(sums)


def _aborts(kernel: tirx.PrimFunc) -> bool:
    try:
        relax.analysis.has_reshape_pattern(kernel)
    except tvm.error.InternalError:
        return True
    return False
