"""What offload passes are offered, and that whatever they leave stays exact."""

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax
from tvm.relax.dpl import is_op, wildcard

from relax_onnx import Session, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline, op, rule
from relax_onnx_passes.tir import scalar
from support import assert_same, build, ops, ort, parse, random

NHWC = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})


def network(dtype, graph, **shapes):
    model = parse(graph.replace("T[", {"f4": "float[", "f2": "float16["}[dtype]), 23)
    for seed, (name, shape) in enumerate(shapes.items()):
        weights = (random(*shape, seed=seed) / 4).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def convolutional(dtype):
    graph = """(T[N,16,9,9] x) => (y) {
        a = Conv <pads = [1,1,1,1]> (x, w, b)  r = Relu(a)
        m = MaxPool <kernel_shape = [2,2], strides = [2,2], ceil_mode = 1> (r)
        p = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (m)  y = Sigmoid(p) }"""
    x = random(2, 16, 9, 9).astype(dtype)
    wanted = ["nn.conv2d", "nn.relu", "nn.max_pool2d", "nn.avg_pool2d", "sigmoid"]
    return network(dtype, graph, w=(16, 16, 3, 3), b=(16,)), x, wanted


def encoder(dtype):
    graph = """(T[N,2,5,40] x) => (y) <int64[2] rows = {4, 0}> {
        n = LayerNormalization(x, g, b)  p = MatMul(n, w)  q = Add(p, b)  c = Attention(q, n, n)
        u = Gelu(c)  v = RMSNormalization(u, g)  s = Softmax(v)
        y = Gather <axis = 2> (s, rows) }"""
    x = random(2, 2, 5, 40).astype(dtype)
    x += 1000 * (dtype == "f4")  # TVM's own variance would cancel
    wanted = ["nn.layer_norm", "matmul", "nn.attention", "nn.gelu", "nn.rms_norm", "take"]
    return network(dtype, graph, w=(40, 40), g=(40,), b=(40,)), x, wanted


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("make", [convolutional, encoder])
def test_operators_are_offered_and_reclaimed(make, dtype):
    model, x, wanted = make(dtype)
    seen = []
    look = tvm.transform.module_pass(lambda mod, _: seen.append(mod) or mod, opt_level=0)
    run = build(OnnxSemanticsPipeline(offload=[look, NHWC])(from_onnx(model)))
    assert {f"relax.{name}" for name in wanted} <= set(ops(seen[0]))
    assert "relax.astype" not in ops(seen[0])
    assert_same(run(x), ort(model, {"x": x}), atol=1e-3 if dtype == "f4" else 1e-2)
    x[0, 0, 0, 0] = np.nan
    assert_same(run(x), build(OnnxSemanticsPipeline()(from_onnx(model)))(x), atol=1e-3)


def test_what_a_pass_takes_is_left_alone():
    model, _, _ = convolutional("f4")
    take = relax.transform.FuseOpsByPattern([("acme.relu", is_op("relax.nn.relu")(wildcard()))])
    mod = OnnxSemanticsPipeline(offload=[take])(from_onnx(model))
    (taken,) = (f for f in mod.functions.values() if f.attrs and "Composite" in f.attrs)
    assert ops({"main": taken}) == ["relax.nn.relu"]
    assert "exact.max_pool" in ops(mod)


def test_a_users_kernel_is_never_guarded():
    @rule("com.acme.Maximum")
    def larger_number(a, b):
        return op.compute(a.shape, lambda i: scalar.select(scalar.is_nan(a[i]), b[i], a[i]))

    model = parse("(float[2] a, float[2] b) => (y) { y = com.acme.Maximum(a, b) }", com_acme=1)
    feeds = {"a": np.float32([np.nan, 1]), "b": np.float32([5, 2])}
    mod = OnnxSemanticsPipeline(rules=[larger_number])(from_onnx(model))
    assert_same(build(mod)(*feeds.values()), [np.float32([5, 1])])
    assert_same(Session(model, rules=[larger_number]).run(None, feeds), [np.float32([5, 1])])
