"""The host function that raises `OnnxError` when a condition on dims fails."""

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import tirx

from relax_onnx_passes.tir import faults
from relax_onnx_passes.tir import scalar as sc
from relax_onnx_passes.tir.scalar import Scalar


class Check(NamedTuple):
    condition: Scalar
    message: str

    @property
    def symbols(self) -> list[tirx.Var]:
        return sc.free_symbols(self.condition)


def kernel_for(checks: Sequence[Check]) -> tuple[tirx.PrimFunc, list[tirx.Var]]:
    """The function that makes `checks` in order, and the dims to call it with."""
    symbols = list(dict.fromkeys(symbol for check in checks for symbol in check.symbols))
    kernel = tirx.PrimFunc(symbols, tirx.stmt_seq(*map(_assertion, checks)), tvm.ir.TupleType([]))
    return faults.on_host(sc.with_own_symbols(kernel, symbols)), symbols


def _assertion(check: Check) -> tirx.Stmt:
    condition = sc.as_expr(check.condition)
    # AssertStmt's Python signature names its first two arguments the other way round.
    fail = tirx.AssertStmt(
        condition, tvm.ir.StringImm("OnnxError"), [tvm.ir.StringImm(check.message)]
    )
    # Without the throw TVM takes the kernel for pure, and removes its call as dead code.
    return tirx.IfThenElse(
        tirx.Not(condition), tirx.stmt_seq(fail, tirx.tvm_throw_last_error()), None
    )
