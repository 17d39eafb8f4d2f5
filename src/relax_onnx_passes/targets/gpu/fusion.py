"""TVM's fusion, such that each operator still computes what it would in a kernel of its own.

In a fused kernel TVM would simplify across operators as if floats were real numbers: `x - x` to 0,
`not (a < b)` to `a >= b`. So each element that an operator reads is first wrapped in a call that
the simplifier cannot see through, and that is dropped just before code is generated.
"""

import itertools

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_onnx_passes.dialect.ops import operator_name
from relax_onnx_passes.emit.builder import substitute
from relax_onnx_passes.emit.procedures import OPAQUE
from relax_onnx_passes.tir import faults
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Scalar

_HIDDEN = "relax_onnx.hidden"  # hidden(value, n) is `value`, and differs from hidden(value, n + 1)
_REDUCTION, _PRODUCT = 3, 4  # values of TVM's op_pattern
_MAX_INLINED_LOADS = 128
_NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")

tvm.ir.register_op_attr(_HIDDEN, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr(_HIDDEN, "TVectorizable", True)
tvm.ir.register_op_attr(_HIDDEN, "TScriptPrinterName", "hidden")
tirx.op.register_intrin_lowering(_HIDDEN, "default", f=lambda call: call.args[0])


def fuse(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, whose operators are legalized, with fewer and larger kernels."""
    transform = relax.transform
    mod = tirx.transform.Apply(faults.without_unit_reductions)(mod)
    mod = transform.AnnotateTIROpPattern()(transform.DeadCodeElimination()(mod))
    mod = tirx.transform.Apply(_with_hidden_operands)(mod)
    # In one turn, TVM joins a reduction with what comes before it or after it, but not with both.
    mod = transform.AnnotateTIROpPattern()(_merged(mod))
    return _merged(tirx.transform.Apply(_taking_epilogue)(mod))


def _merged(mod: tvm.IRModule) -> tvm.IRModule:
    grouped = relax.transform.FuseOps(fuse_opt_level=2)(_with_short_chains(mod))
    return relax.transform.FuseTIR()(faults.with_dims_as_scalars(grouped))


def _taking_epilogue(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    is_reduction = kernel.attrs["op_pattern"] == _REDUCTION
    return kernel.with_attr("op_pattern", _PRODUCT) if is_reduction else kernel


def _with_hidden_operands(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    if kernel.attrs.get("op_pattern", OPAQUE) == OPAQUE:
        return kernel
    numbers = itertools.count()

    def hide_loads(store: tirx.BufferStore) -> tirx.BufferStore:
        def hide(load: tvm.ir.TensorLoad) -> Scalar:
            is_running_total = load.source.same_as(store.buffer)  # schedules must recognize it
            return load if is_running_total else _hidden(load, next(numbers))

        value = tvm_ffi.structural_map(store.value, (tvm.ir.TensorLoad, hide))
        return tirx.BufferStore(store.buffer, value, store.indices)

    return tvm_ffi.structural_map(kernel, (tirx.BufferStore, hide_loads))


def _hidden(value: Scalar, number: int) -> Scalar:
    dtype = sc.dtype_of(value)
    if dtype in _NARROW_INTEGERS:  # C computes them in int, and does not wrap the result
        return sc.cast(_hidden(sc.cast(value, "int32"), number), dtype)
    return tirx.call_intrin(dtype, _HIDDEN, value, number)


def _with_short_chains(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with a stored result wherever inlining would make a formula too long.

    TVM writes an operand out for each use, so a chain of `x * sigmoid(x)` doubles at each link.
    """
    loads: dict[relax.Expr, int] = {}  # in a variable's formula, once its operands are inlined
    stored: dict[relax.Var, relax.Expr] = {}

    def visit(binding: relax.VarBinding) -> None:
        var, call = binding.var, binding.value
        if isinstance(var, relax.DataflowVar) and operator_name(call) == "relax.call_tir":
            of_operands = [loads.get(x, 1) for x in call.args[1].fields]
            count = _inlined_loads(mod[call.args[0]], of_operands)
            if count > _MAX_INLINED_LOADS:
                stored[var] = relax.Var(var.name, var.ty, var.span)  # this ends a group
            else:
                loads[var] = count

    mod = mod.clone()
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            stored.clear()
            tvm_ffi.structural_walk(function, (relax.VarBinding, visit))
            if stored:
                mod[name] = substitute(function, stored)
    return mod


def _inlined_loads(kernel: tirx.PrimFunc, of_operands: list[int]) -> int:
    counts, count = dict(zip(kernel.params, of_operands)), 1
    if kernel.attrs["op_pattern"] != OPAQUE:
        for store in sc.find(kernel.body, tirx.BufferStore):
            sources = [load.source for load in sc.find(store.value, tvm.ir.TensorLoad)]
            is_reduction = any(store.buffer.same_as(source) for source in sources)
            count = 1 if is_reduction else sum(counts.get(source, 1) for source in sources) or 1
            counts[store.buffer] = count
    return count
