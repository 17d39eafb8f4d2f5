import numpy as np
import pytest

from relax_onnx import OnnxError
from support import check, check_node, node_model, ort, parse, plain, random, reference


@pytest.mark.parametrize(
    "mode, padding, align",
    [
        ("bilinear", "zeros", 0),
        ("bilinear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("bicubic", "border", 0),
        ("bicubic", "reflection", 0),
    ],
)
def test_grid_sample(mode, padding, align):
    model = parse(
        f"""(float[n,c,h,w] x, float[n,p,q,2] grid) => (float[n,c,p,q] y) {{
        y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {align}>
            (x, grid)
    }}""",
        opset=16,
    )
    small = {"x": random(1, 2, 2, 4), "grid": random(1, 3, 5, 2)}
    check(model, small, {"x": random(2, 1, 5, 6), "grid": 2 * random(2, 4, 4, 2)}, atol=1e-5)


def test_grid_sample_keeps_the_digits_of_doubles():
    """The witnesses round a coordinate to float32, so Keys' kernel is written out here."""
    x, grid = np.sin(np.arange(9.0)), np.linspace(-1, 1, 14)
    d, a = abs((grid[:, None] + 1) * 4 - np.arange(9)), -0.75
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    expected = np.select([d <= 1, d < 2], [near, far]) @ x
    inputs, options = [x[None, None], grid[None, :, None]], {"mode": "cubic", "align_corners": 1}
    check_node("GridSample", inputs, expect=[expected[None, None]], rtol=0, atol=1e-13, **options)


def test_grid_sample_at_coordinates_that_are_not_finite():
    grid = np.float32([[[np.inf], [-1e30], [np.nan]]])
    inputs, expected = [np.float32([[[1, 2, 3]]]), grid], np.float32([[[3, 1, np.nan]]])
    check_node("GridSample", inputs, padding_mode="border", expect=[expected])


def test_affine_grid_with_a_constant_size():
    check_node("AffineGrid", [random(2, 2, 3), np.int64([2, 1, 3, 4])], form="symbolic")


ROIS = np.float32([[0, 0, 9, 7], [-4, -3, 3, 2], [5, 4, 30, 17], [3, 3, 3, 3]])


@pytest.mark.parametrize(
    "opset, mode, ratio", [(10, "avg", 2), (16, "avg", 0), (10, "max", 0), (16, "max", 3)]
)
def test_roi_align(opset, mode, ratio):
    model = parse(
        f"""(float[n,2,h,w] x, float[r,4] rois, int64[r] images) => (float[r,2,2,3] y) {{
        y = RoiAlign <mode = "{mode}", sampling_ratio = {ratio}, spatial_scale = 0.5,
            output_height = 2, output_width = 3> (x, rois, images)
    }}""",
        opset,
    )
    feeds = {"x": random(2, 2, 6, 7), "rois": ROIS, "images": np.int64([0, 1, 1, 0])}
    none = {"x": random(1, 2, 3, 3), "rois": ROIS[:0], "images": np.int64([])}
    check(model, feeds, none, witness=ort if opset == 10 else reference, atol=1e-5)


def test_roi_align_checks_its_regions():
    model, feeds = node_model("RoiAlign", [random(1, 1, 4, 4), ROIS[:1], np.int64([0])])
    run = plain(model)
    with pytest.raises(OnnxError, match="batch index"):
        run({**feeds, "x2": np.int64([1])})
    with pytest.raises(OnnxError, match="too large"):
        run({**feeds, "x1": ROIS[:1] * 1e6})


def test_max_roi_pool():
    rois = np.hstack([np.float32([[0], [1], [1], [0]]), ROIS])
    inputs = [random(2, 2, 6, 7), rois]
    check_node("MaxRoiPool", inputs, form="symbolic", pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("centred, threshold", [(0, "score"), (1, '""')])
def test_non_max_suppression(centred, threshold):
    model = parse(f"""(float[b,n,4] boxes, float[b,c,n] scores) => (int64[?,3] y)
        <int64[1] most = {{9223372036854775807}}, float iou = {{0.3}}, float score = {{0.5}}> {{
        y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, iou, {threshold})
    }}""")
    feeds = [
        {"boxes": random(b, n, 4), "scores": random(b, c, n).round(1)}
        for b, c, n in [(1, 1, 7), (2, 3, 200), (1, 2, 0)]
    ]
    check(model, *feeds, witness=reference)
