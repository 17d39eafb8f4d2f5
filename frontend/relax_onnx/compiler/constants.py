"""Taking the constants out of a module, for `runtime.weights` to hold."""

import numpy as np
import tvm
from tvm import relax

from relax_onnx.compiler import analysis
from relax_onnx.runtime import weights
from relax_onnx.runtime.weights import Weight
from relax_onnx_passes.dialect import dtypes


@relax.expr_functor.mutator
class Extraction(relax.PyExprMutator):
    """Makes each function fetch its constants from the tuple that `weights.FUNCTION` returns."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[Weight, int] = {}
        self._data: dict[str, np.ndarray] = {}
        self._tuple: relax.Var | None = None

    def apply(self, mod: tvm.IRModule) -> tvm.IRModule:
        mod = mod.clone()
        for name, function in analysis.functions(mod).items():
            self._tuple = None
            if (changed := self.visit_expr(function)) is not None and self._tuple is not None:
                mod[name] = _with_first_binding(changed, self._tuple)
        return mod

    def visit_generic_const_(self, constant: tvm.ir.GenericConst) -> relax.Expr:
        if not dtypes.is_constant(constant):
            return constant
        weight, self._data[weight.digest] = Weight.of(constant.value)
        position = self.positions.setdefault(weight, len(self.positions))
        if self._tuple is None:
            self._tuple = relax.Var("weights", relax.AnyType())
        index = tvm.tirx.IntImm("int64", position)
        item = "vm.builtin.tuple_getitem"
        return self.builder_.emit(
            relax.call_pure_packed(item, self._tuple, index, ty_args=constant.ty)
        )

    def move_data(self, known: weights.Store) -> weights.Store:
        """Each constant is freed as soon as it is copied."""
        fresh = weights.allocate(self.positions, known)
        for digest, room in fresh.items():
            room[:] = self._data.pop(digest)
        self._data.clear()
        return {**known, **fresh}


def _with_first_binding(function: relax.Function, var: relax.Var) -> relax.Function:
    fetch = relax.call_pure_packed(weights.FUNCTION, ty_args=var.ty)
    blocks = [relax.BindingBlock([relax.VarBinding(var, fetch)]), *function.body.blocks]
    body = relax.SeqExpr(blocks, function.body.body)
    whole = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.BlockBuilder().normalize(whole)
