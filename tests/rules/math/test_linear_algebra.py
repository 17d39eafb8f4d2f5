import numpy as np
import pytest

from relax_onnx import OnnxError
from support import check, check_node, node_model, parse, plain, random, reference


def test_matmul_broadcasts_and_empties_at_run_time():
    model = parse("(float[a, 2, k] x, float[b, k, 3] w) => (float[?, 2, 3] y) { y = MatMul(x, w) }")
    sizes = [(1, 4, 5), (4, 1, 5), (2, 2, 0)]
    feeds = [{"x": random(a, 2, k), "w": random(b, k, 3)} for a, b, k in sizes]
    check(model, *feeds, witness=reference)


def test_gemm_with_weights():
    inputs = [random(3, 5), random(4, 5), random(4)]
    model, feeds = node_model("Gemm", inputs, opset=9, form="symbolic", transB=1, alpha=0.5)
    check(model, feeds, {"x0": random(1, 5)})
    with pytest.raises(OnnxError, match="inner dimensions"):
        plain(model)({"x0": random(1, 6)})


def test_gemm_ignores_c_if_beta_is_zero():
    a, b = random(2, 3), random(3, 2)
    check_node("Gemm", [a, b, np.float32("nan")], beta=0.0, expect=[a @ b])


def test_gemm_of_integers_is_exact():
    a, b, c = np.array([[2**55 + 1]]), np.array([[3]]), np.array([1])
    check_node("Gemm", [a, b, c], alpha=2.0, beta=-1.0, expect=[2 * a @ b - c])


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,aB", [(3, 2, 3), (2, 4)]),
        ("ij,ij->", [(2, 3), (2, 1)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [random(*shape) for shape in shapes]
    expect = [np.einsum(equation, *inputs)]
    check_node("Einsum", inputs, form="symbolic", equation=equation, expect=expect, atol=1e-5)


@pytest.mark.parametrize("equation", ["ij->ii", "ij->k", "ijk", "i", "i.j", "ij,jk", "...ijk"])
def test_bad_equations_are_refused(equation):
    with pytest.raises(OnnxError, match="under_test"):
        plain(node_model("Einsum", [random(2, 2)], equation=equation)[0])


def test_det_pivots():
    model, feeds = node_model("Det", [random(3, 5, 5)], form="symbolic")
    awkward = np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, np.nan], [0, 1]]])
    check(model, feeds, {"x0": awkward}, witness=reference)


def test_grouped_matmul_checks_its_groups():
    model, feeds = node_model("GroupedMatMul", [random(1, 3), random(2, 3, 4), [[2]]], opset=29)
    with pytest.raises(OnnxError, match="out of range"):
        plain(model)(feeds)
