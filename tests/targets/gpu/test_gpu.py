"""The GPU path, judged without a GPU."""

import shutil
import subprocess
from random import Random

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

from fuzz import judge, models
from gpu_paths import CUDA, cuda_source, fused, lowered, scheduled
from relax_onnx_passes import OnnxError, OptimizeForGPU, op, rule
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc
from support import build, check, ops, parse, random

ODD = np.float32([np.nan, np.inf, -np.inf, 0, -1.5, 1e-9, 3e38])

SEQUENTIAL = {
    "check": "(float[n] a, float[m] b) => (y) { y = Add(a, b) }",
    "gather": "(float[9, 4] a, int64[n] i) => (y) { y = Gather(a, i) }",
    "cumsum": "(float[n, m] a) => (y) <int64 k = {1}> { y = CumSum(a, k) }",
    "top_k": "(float[n, m] a, int64[1] k) => (y) { y, i = TopK(a, k) }",
    "unique": "(float[n] a) => (y) { y = Unique(a) }",
    "non_zero": "(float[n, m] a) => (y) { y = NonZero(a) }",
    "det": "(float[n, m, m] a) => (y) { y = Det(a) }",
    "scatter": "(float[n, 4] a, int64[m, 1] i, float[m, 4] u) => (y) { y = ScatterND(a, i, u) }",
    "random": "(float[n] a) => (y) { y = RandomUniformLike(a) }",
    "suppression": """(float[1, n, 4] b, float[1, c, n] s, int64[1] k) => (y) {
        y = NonMaxSuppression(b, s, k) }""",
    "mean_of_summed": """(float[2, 1, n] a, float[m, 1, n] b) => (y) {
        c = Concat<axis = 0>(a, b) y = GlobalAveragePool(c) }""",
}


def kernels(mod):
    return ops(mod).count("relax.call_tir")


@pytest.mark.parametrize(
    "body",
    [
        "e = Neg(x) y = Sub(e, e)",
        "a = Abs(x) b = Abs(x) y = Equal(a, b)",
        "l = Less(x, one) y = Not(l)",
        "a = Add(x, one) y = Sub(a, one)",
        "z = Sub(x, x) y = ReduceSum(z)",
        "a = Mul(x, big) y = Div(a, big)",
        "a = Relu(x) b = Min(a, one) y = Sign(b)",
    ],
)
def test_fused_operators_keep_ieee_results(body):
    model = parse(f"(float[n] x) => (y) <float one = {{1}}, float big = {{1e30}}> {{ {body} }}")
    assert kernels(OptimizeForGPU(CUDA)(lowered(model))) <= 1 + ("Reduce" in body)
    check(model, {"x": ODD}, {"x": ODD[:0]}, paths=[fused, scheduled], atol=0)


@pytest.mark.parametrize("kind", ["node", "integers", "pointwise", "images", "products"])
def test_generated_models(kind, monkeypatch):
    monkeypatch.setattr(judge, "PATHS", {"fused": fused, "scheduled": scheduled})
    for number in range(2):
        case = models.draw(Random(f"gpu-{kind}-{number}"), kind)
        verdict = judge.judge(case, list(judge.PATHS))
        assert not verdict.failed, f"[{case}] {verdict}"


@pytest.mark.parametrize("first", ["MatMul(x, w)", "ReduceSum(x, last)", "ReduceMax(x, last)"])
def test_a_reduction_of_one_element_takes_an_epilogue(first):
    model = parse(f"""(float[n, 1] x, float[1, 3] w) => (y) <int64[1] last = {{-1}}> {{
        r = {first} y = Exp(r) }}""")
    check(model, {"x": random(4, 1), "w": random(1, 3)}, paths=[fused, scheduled])


def test_a_normalization_takes_two_kernels():
    model = parse("""(float[n, 64] x) => (y) <int64[1] last = {-1}> {
        m = ReduceMean(x, last) d = Sub(x, m) a = Abs(d) s = ReduceSum(a, last) y = Div(d, s) }""")
    assert kernels(OptimizeForGPU(CUDA)(lowered(model))) == 2
    check(model, {"x": random(3, 64)}, paths=[scheduled])


def test_a_long_chain_is_not_written_out_for_each_use():
    links = " ".join(f"s{k} = Sin(x{k}) x{k + 1} = Add(s{k}, x{k})" for k in range(30))
    model = parse(f"(float[n] x0) => (x30) {{ {links} }}")
    assert kernels(OptimizeForGPU("llvm")(lowered(model))) <= 5
    check(model, {"x0": random(5)}, paths=[fused])


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_builds_with_and_without_the_pass(name):
    mod = lowered(parse(SEQUENTIAL[name]))
    for built in (mod, OptimizeForGPU(CUDA)(mod)):
        executable = tvm.compile(built, CUDA, relax_pipeline=relax.get_default_pipeline(CUDA))
        assert "__global__" in cuda_source(executable)


def test_host_functions_read_no_tensor():
    mod = lowered(parse(SEQUENTIAL["gather"]))
    on_host = [f for f in mod.functions.values() if "tirx.is_host_func" in f.attrs]
    assert on_host and not any(tirx.is_buffer_var(param) for f in on_host for param in f.params)


def test_nothing_is_launched_for_an_empty_tensor():
    model = parse("(float[n, 1024] x) => (y) { y = Neg(x) }")
    (kernel,) = (
        f for f in OptimizeForGPU(CUDA)(lowered(model)).functions.values()
        if isinstance(f, tirx.PrimFunc)
    )  # fmt: skip
    guard = kernel.body.block.body
    (n,) = sc.free_symbols(guard.extent)
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(n, sc.as_expr(0))
    assert guard.thread_binding is None and analyzer.simplify(guard.extent).value == 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_fast_math_leaves_the_functions_accurate(tmp_path):
    model = parse("(float[n] x) => (y) { s = Sin(x) p = Pow(s, x) q = Div(p, x) y = Sqrt(q) }")
    source = cuda_source(tvm.compile(OptimizeForGPU(CUDA)(lowered(model)), CUDA))
    (tmp_path / "kernel.cu").write_text(source)
    command = ["nvcc", "-arch=sm_80", "--use_fast_math", "-ptx", "kernel.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ptx = (tmp_path / "kernel.ptx").read_text()
    assert not [name for name in ("sin", "lg2", "div", "sqrt") if f"{name}.approx" in ptx]


def reversing(scratch_size):
    @rule("com.acme.Reverse")
    def reverse(x):
        rows, size = x.shape

        def body(y):
            with loops.parallel([rows]) as (row,):
                held = loops.scratch([scratch_size(size, row)], x.dtype)
                with loops.loop(size) as i:
                    held[i] = x[row, i]
                with loops.loop(size) as i:
                    y[row, i] = held[size - 1 - i]

        return op.procedure([(x.shape, x.dtype)], body)[0]

    return parse("(float[n, m] x) => (y) { y = com.acme.Reverse(x) }", com_acme=1), [reverse]


def test_scratch_of_dynamic_size_is_a_workspace():
    model, rules = reversing(lambda size, row: size)
    assert "__global__" in cuda_source(tvm.compile(lowered(model, rules), CUDA))
    on_threads, in_turn = build(lowered(model, rules)), scheduled(model, rules)
    for x in (random(3, 5), random(150, 7), random(0, 2)):
        np.testing.assert_array_equal(on_threads(x)[0], x[:, ::-1])
        np.testing.assert_array_equal(in_turn({"x": x})[0], x[:, ::-1])


def test_scratch_of_a_computed_size_is_refused():
    with pytest.raises(OnnxError, match="'reverse' computes the size of its scratch"):
        OptimizeForGPU(CUDA)(lowered(*reversing(lambda size, row: size + row)))
