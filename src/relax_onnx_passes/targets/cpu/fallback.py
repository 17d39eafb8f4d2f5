"""Threads for the kernels that fusion cannot read."""

import contextlib
import itertools

from tvm import s_tir, tirx


def parallelized(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """`kernel` with each stage's outer data-parallel loops shared among the threads."""
    is_procedure = "op_pattern" in kernel.attrs  # fused kernels, and rules' serial ones
    if is_procedure or not isinstance(kernel.body, s_tir.SBlockRealize):
        return kernel
    schedule = s_tir.Schedule(kernel)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        pairs = zip(schedule.get_loops(block), schedule.get(block).iter_vars)
        spatial = itertools.takewhile(lambda p: p[1].iter_type == tirx.IterVar.DataPar, pairs)
        if outer := [loop for loop, _ in spatial][:2]:
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"].without_attr("global_symbol")
