import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import SelectResizeRank
from support import check, check_node, node_model, ops, parse, plain, random, reference

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def at_two_sizes(inputs, witness=reference, **attributes):
    model, feeds = node_model(
        "Resize", [random(1, 2, 5, 6), *inputs], form="symbolic", **attributes
    )
    check(model, feeds, {"x0": random(2, 2, 8, 3)}, witness=witness, atol=1e-5)


@pytest.mark.parametrize(
    "transform, mode", [*zip(TRANSFORMS, ["nearest", "linear", "cubic", "linear", "nearest"])]
)
def test_fractional_scales(transform, mode):
    scales = np.float32([1, 1, 0.3, 1.5])
    at_two_sizes([None, scales], mode=mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest", "nearest_mode": "ceil"},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        {"mode": "linear", "antialias": 1, "keep_aspect_ratio_policy": "not_larger"},
    ],
)
def test_sizes(attributes):
    at_two_sizes([None, None, np.int64([7, 3])], axes=[-1, 2], **attributes)


def test_crop():
    at_two_sizes(
        [np.float32([-0.25, 0.25, 0.75, 1.5]), None, np.int64([4, 5])],
        axes=[2, 3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    )


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int32"])
def test_element_types(dtype):
    x = np.array([[0, 255, 255, 0, 9]]).astype(dtype)
    inputs = [x, None, np.float32([1, 3])]
    check_node("Resize", inputs, form="constant", mode="cubic", witness=reference, rtol=1e-3)


@pytest.mark.parametrize(
    "shape, scales, mode, chosen",
    [
        ((1, 2, 3, 4), [1, 1, 3, 7], "nearest", "relax.image.resize2d"),
        ((1, 2, 3, 1), [1, 1, 2, 4], "linear", "relax.image.resize2d"),
        ((1, 2, 3, 2, 2), [1, 1, 2, 2, 2], "linear", "relax.image.resize3d"),
        ((1, 2, 3, 4), [1, 1, 1.5, 2], "linear", "relax.call_tir"),
        ((1, 2, 3), [1, 2, 3], "nearest", "relax.call_tir"),
    ],
)
def test_select_resize_rank(shape, scales, mode, chosen):
    inputs = [random(*shape), None, np.float32(scales)]
    model, feeds = node_model("Resize", inputs, form="constant", mode=mode)
    assert set(ops(SelectResizeRank()(from_onnx(model)))) == {chosen}
    check(model, feeds, witness=reference)


def test_sizes_computed_from_the_shape():
    model = parse("""(float[n,2,h,w] x) => (float[n,2,?,?] y) <float[4] k = {1, 1, 2.5, 2}> {
        shape = Shape (x)
        real = Cast <to = 1> (shape)
        scaled = Mul (real, k)
        whole = Floor (scaled)
        sizes = Cast <to = 7> (whole)
        y = Resize <mode = "linear"> (x, "", "", sizes)
    }""")
    check(model, {"x": random(1, 2, 3, 4)}, {"x": random(2, 2, 6, 5)}, atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_opset_10(mode):
    check_node("Resize", [random(4, 10), np.float32([1.7, 0.7])], opset=10, mode=mode)


def test_opset_11_with_empty_inputs():
    empty = np.float32([])
    check_node(
        "Resize",
        [random(1, 1, 4, 5), empty, empty, np.int64([1, 1, 3, 8])],
        opset=11,
        form="constant",
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )


def test_upsample_with_attributes():
    x = random(1, 1, 2, 3)
    check_node("Upsample", [x], opset=7, mode="linear", scales=[1.0, 1.0, 2.0, 1.5])
    expected = x.repeat(2, 2).repeat(3, 3)
    check_node("Upsample", [x], opset=1, height_scale=2.0, width_scale=3.0, expect=[expected])


def test_run_time_scales():
    x = np.float32([[1, 3], [np.nan, np.inf]])
    model, feeds = node_model("Resize", [x, None, np.float32([1, 2])], mode="linear")
    run = plain(model)
    np.testing.assert_array_equal(run(feeds)[0][0], [1, 1.5, 2.5, 3])
    assert run({**feeds, "x2": np.float32([1, 0.1])})[0].shape == (2, 0)
    for scale, message in [(0, "positive"), (np.nan, "positive"), (1e30, "too large")]:
        with pytest.raises(OnnxError, match=message):
            run({**feeds, "x2": np.float32([1, scale])})


def test_an_empty_axis_cannot_grow():
    model, _ = node_model("Resize", [random(3), None, None, np.int64([4])], form="symbolic")
    with pytest.raises(OnnxError, match="empty axis"):
        plain(model)({"x0": random(0)})
