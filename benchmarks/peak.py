"""MatMul's share of one core's measured peak of fused multiply-adds."""

import timeit

import numpy as np
import onnx
import tvm
from tvm import tirx

from relax_onnx import Session
from relax_onnx_passes.targets.cpu.machine import Machine
from relax_onnx_passes.targets.cpu.vectors import on_stack
from relax_onnx_passes.tir import loops

CHAINS, STEPS = 12, 1_000_000
SIZES = ((128, 768, 3072), (197, 768, 768), (1024, 1024, 1024))


def peak_gflops() -> float:
    """Independent chains of `x = x * x + x`, which touch no memory."""
    target = tvm.target.Target.from_device("cpu")
    lanes = Machine.of(target).lanes()
    data = loops.Buffer([CHAINS, lanes], "float32")
    with loops.collect() as statements:
        registers = [on_stack(lanes, "float32") for _ in range(CHAINS)]
        with loops.loop(lanes, tirx.ForKind.VECTORIZED) as lane:
            for chain, register in enumerate(registers):
                register[lane] = data[chain, lane]
        with loops.loop(STEPS), loops.loop(lanes, tirx.ForKind.VECTORIZED) as lane:
            for register in registers:
                register[lane] = register[lane] * register[lane] + register[lane]
        with loops.loop(lanes, tirx.ForKind.VECTORIZED) as lane:
            for chain, register in enumerate(registers):
                data[chain, lane] = register[lane]
    kernel = tirx.PrimFunc([data.var], loops.root_block(statements))
    run = tirx.build(kernel.with_attr("global_symbol", "main"), target)["main"]
    zeros = tvm.runtime.tensor(np.zeros((CHAINS, lanes), np.float32))
    return (
        2e-9 * CHAINS * lanes * STEPS / min(timeit.repeat(lambda: run(zeros), number=1, repeat=50))
    )


def matmul_gflops(rows: int, depth: int, columns: int) -> float:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        f"product (float[M, {depth}] x) => (float[M, {columns}] y) {{ y = MatMul(x, w) }}"
    )
    weights = np.ones((depth, columns), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    session, feeds = Session(model, num_threads=1), {"x": np.ones((rows, depth), np.float32)}
    seconds = min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=30))
    return 2e-9 * rows * depth * columns / seconds


if __name__ == "__main__":
    peak = peak_gflops()
    print(f"peak: {peak:.0f} GFLOP/s")
    for size in SIZES:
        print(f"MatMul {'x'.join(map(str, size))}: {matmul_gflops(*size) / peak:.0%} of it")
