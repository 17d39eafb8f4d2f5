"""Kernels that accept a tensor at any address that suits its element type."""

from tvm import tirx


@tirx.transform.prim_func_pass(opt_level=0)
def AcceptUnalignedTensors(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """Takes back `MakePackedAPI`'s promise to LLVM that every argument lies on 64 bytes.

    NumPy's arrays seldom do, and would have to be copied. On an address that is aligned, the
    unaligned instructions are as fast as the aligned ones.
    """
    return kernel.with_body(_without_promises(kernel.body))


def _without_promises(statement: tirx.Stmt) -> tirx.Stmt:
    """Each promise encloses the rest of the function, so the loops need no visit."""
    before: list[tirx.Stmt] = []
    while True:
        if isinstance(statement, tirx.AttrStmt) and statement.attr_key == "storage_alignment":
            statement = statement.body
        elif isinstance(statement, tirx.SeqStmt):
            *firsts, statement = statement.seq
            before += firsts
        else:
            return tirx.stmt_seq(*before, statement)
