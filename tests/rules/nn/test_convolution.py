import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import check, check_node, node_model, ops, parse, plain, random, reference


def at_two_sizes(op, x_shape, *rest, **node):
    model, feeds = node_model(op, [random(*x_shape), *rest], form="symbolic", **node)
    larger = random(x_shape[0] + 1, x_shape[1], *(n + 3 for n in x_shape[2:]))
    check(model, feeds, {"x0": larger}, atol=1e-5)


@pytest.mark.parametrize(
    "w_shape, attributes",
    [
        ((6, 4, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((6, 2, 3, 4), {"auto_pad": "SAME_UPPER", "strides": [2, 3], "group": 2}),
        ((4, 1, 2, 1), {"auto_pad": "SAME_LOWER", "strides": [1, 3], "group": 4}),
        ((8, 1, 3), {"pads": [2, 0], "group": 4, "dilations": [2]}),
        ((2, 2, 2, 3, 1), {"auto_pad": "VALID", "group": 2}),
        ((2, 2, 2, 1, 1, 2), {"pads": [1, 0, 0, 0, 0, 0, 0, 1], "group": 2}),
    ],
)
def test_conv(w_shape, attributes):
    x_shape = (1, 4, *(5, 6, 3, 2)[: len(w_shape) - 2])
    at_two_sizes("Conv", x_shape, random(*w_shape), random(w_shape[0]), **attributes)


def test_no_reshape_between_convolutions_of_symbolic_size():
    model = parse("""(float[n,2,h,w] x, float[2,2,3,3] k) => (float[n,2,?,?] y) {
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, k)
        b = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (a)
        c = Conv <pads = [1, 1, 1, 1]> (b, k)
        d = Add (b, c)
        y = Conv <strides = [2, 2]> (d, k)
    }""")
    names = ops(OnnxSemanticsPipeline()(from_onnx(model)))
    assert names.count("relax.nn.conv2d") == 3
    assert "relax.reshape" not in names


def test_conv_checks_its_input_at_run_time():
    model, _ = node_model("Conv", [random(1, 2, 5), random(1, 2, 3)], form="symbolic")
    run = plain(model)
    assert run({"x0": random(0, 2, 5)})[0].shape == (0, 1, 3)
    with pytest.raises(OnnxError, match="larger than the padded input"):
        run({"x0": random(1, 2, 1)})
    with pytest.raises(OnnxError, match="must have the shape"):
        run({"x0": random(1, 3, 5)})


@pytest.mark.parametrize(
    "w_shape, attributes",
    [
        ((4, 3, 16), {"strides": [8], "pads": [4, 4]}),
        ((4, 3, 3, 2), {"strides": [2, 3], "pads": [1, 0, 1, 1], "output_padding": [1, 2]}),
        ((4, 2, 3, 3), {"strides": [2, 1], "dilations": [3, 2], "group": 2, "pads": [5, 0, 3, 6]}),
        ((4, 1, 4, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER", "group": 4}),
        ((4, 2, 3), {"strides": [2], "auto_pad": "SAME_LOWER", "dilations": [2]}),
        ((4, 2, 2), {"strides": [2], "output_shape": [9]}),
    ],
)
def test_conv_transpose(w_shape, attributes):
    x_shape = (1, 4, *(5, 6)[: len(w_shape) - 2])
    bias = random(w_shape[1] * attributes.get("group", 1))
    at_two_sizes("ConvTranspose", x_shape, random(*w_shape), bias, **attributes)


def test_conv_transpose_same_padding_with_a_stride_above_the_kernel():
    inputs = [random(1, 1, 3), random(1, 1, 3)]
    check_node("ConvTranspose", inputs, strides=[5], auto_pad="SAME_UPPER", witness=reference)


@pytest.mark.parametrize(
    "kernel, stride, dilation", [(3, 2, 1), (4, 2, 1), (2, 3, 1), (2, 2, 2), (3, 1, 2)]
)
def test_conv_transpose_spreads_a_nan_only_through_its_taps(kernel, stride, dilation):
    x, w = random(1, 2, 5, 4), random(2, 3, kernel, kernel)
    x[0, 1, 2, 1] = np.nan
    check_node("ConvTranspose", [x, w], strides=[stride] * 2, dilations=[dilation] * 2)


def test_deform_conv():
    def feeds(batch, height):
        offset, mask = random(batch, 16, height, 2), random(batch, 8, height, 2)
        return {"x": random(batch, 4, height, 5), "k": random(6, 2, 2, 2), "o": offset, "m": mask}

    model = parse("""(float[n,4,h,5] x, float[6,2,2,2] k, float[n,16,h,2] o, float[n,8,h,2] m)
        => (float[n,6,h,2] y) {
        y = DeformConv <group = 2, offset_group = 2, pads = [1, 0, 0, 0], strides = [1, 2]>
            (x, k, o, "", m)
    }""")
    check(model, feeds(1, 3), feeds(2, 4), witness=reference, atol=1e-5)


def test_causal_conv_with_state():
    inputs = [random(1, 3, 5), random(3, 1, 4), random(3)]
    model, feeds = node_model("CausalConvWithState", inputs, 29, 2, "symbolic", activation="silu")
    check(model, feeds, {"x0": random(2, 3, 1)}, witness=reference)


def test_col2im():
    inputs = [random(2, 12, 12), np.array([5, 6]), np.array([2, 3])]
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    model, feeds = node_model("Col2Im", inputs, form="symbolic", **attributes)
    check(model, feeds, {"x0": random(1, 6, 12)})
    with pytest.raises(OnnxError, match="number of blocks"):
        plain(model)({"x0": random(1, 6, 11)})
