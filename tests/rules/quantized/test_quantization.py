import numpy as np
import pytest
from onnx import TensorProto

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import check, check_node, node_model, ops, parse, plain, random, reference


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def scales(*shape):
    return np.asarray(abs(random(*shape)) / 50 + 0.01, np.float32)


@pytest.mark.parametrize("opset, form", [(10, "constant"), (21, "runtime")])
def test_ties_go_to_even_before_the_zero_point_is_added(opset, form):
    scale = np.float32(0.37)
    x = np.float32([*(np.arange(-140, 140) + 0.5), np.inf, -np.inf, 1e20]) * scale
    expected = np.clip(np.rint(x / scale) + 3, -128, 127).astype(np.int8)
    check_node("QuantizeLinear", [x, scale, np.int8(3)], opset=opset, form=form, expect=[expected])


@pytest.mark.parametrize("form", ["symbolic", "runtime"])
@pytest.mark.parametrize(
    "shape, attributes", [((5,), {"axis": -2}), ((2, 3, 4), {"axis": 1, "block_size": 2})]
)
def test_per_axis_and_blocked(shape, attributes, form):
    parameters = [scales(*shape), codes(*shape)]
    check_node("QuantizeLinear", [random(2, 5, 4), *parameters], form=form, **attributes)
    check_node("DequantizeLinear", [codes(2, 5, 4), *parameters], form=form, **attributes)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_rank_0_and_empty(shape):
    check_node("QuantizeLinear", [random(*shape), scales()])
    check_node("DequantizeLinear", [codes(*shape), scales(1)], witness=reference)


@pytest.mark.parametrize("precision", [0, TensorProto.FLOAT])
def test_the_scale_sets_the_precision_of_the_division(precision):
    inputs = [random(200, dtype=np.float16) * 20, np.float16(0.003), np.int16(0)]
    check_node("QuantizeLinear", inputs, opset=23, precision=precision, witness=reference)


def test_a_scale_of_the_wrong_length_is_caught_at_run_time():
    model, _ = node_model("DequantizeLinear", [codes(2, 3), scales(3)], form="symbolic")
    with pytest.raises(OnnxError, match="under_test"):
        plain(model)({"x0": codes(2, 4)})


def test_constant_weights_fold():
    model = parse("""() => (float[2, 2] y)
        <int8[2, 2] w = {1, 2, 3, 4}, float[1, 2] scale = {0.5, 2}> {
        y = DequantizeLinear<axis = 0, block_size = 2>(w, scale)
    }""")
    assert ops(OnnxSemanticsPipeline()(from_onnx(model))) == []


def test_dynamic_quantization():
    model, _ = node_model("DynamicQuantizeLinear", [random(2, 3)], outputs=3, form="symbolic")
    inputs = [random(2, 3), abs(random(9, 50)), -abs(random(1, 4)), np.zeros((2, 2), np.float32)]
    check(model, *({"x0": x} for x in inputs))


@pytest.mark.parametrize("form", ["symbolic", "runtime"])
def test_integer_products_are_exact(form):
    a, b = codes(2, 3, 4000) | 128, codes(4000, 5, dtype=np.int8) | 64
    a_zero, b_zero = np.uint8([0, 1, 2]), np.int8([-128, 127, 0, 1, -1])
    expected = (a - a_zero[:, None].astype("i4")) @ (b - b_zero.astype("i4"))
    check_node("MatMulInteger", [a, b, a_zero, b_zero], form=form, expect=[expected])


@pytest.mark.parametrize("form", ["symbolic", "runtime"])
def test_qlinear_matmul_per_column(form):
    a, b = [codes(2, 3, 8), scales(), codes()], [codes(8, 5), scales(5), codes(5)]
    check_node("QLinearMatMul", [*a, *b, np.float32(0.3), np.uint8(101)], opset=10, form=form)


@pytest.mark.parametrize("form", ["symbolic", "runtime"])
def test_quantized_convolutions_pad_with_the_zero_point(form):
    x, w = [codes(2, 4, 6, 5), scales(), codes()], [codes(6, 2, 3, 3), scales(6), codes(6)]
    bias = codes(6, dtype=np.int16).astype(np.int32)
    node = {"form": form, "group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    check_node(
        "QLinearConv", [*x, *w, np.float32(0.9), np.uint8(99), bias], witness=reference, **node
    )
    check_node("ConvInteger", [x[0], w[0], x[2], np.uint8(7)], **node)
