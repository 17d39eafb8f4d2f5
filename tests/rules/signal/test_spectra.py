import numpy as np
import pytest

from relax_onnx import OnnxError
from support import check, check_node, node_model, parse, plain, random, reference


@pytest.mark.parametrize("length, parts, inverse", [(12, 1, 0), (4096, 2, 1), (1031, 1, 0)])
def test_dft_of_short_long_and_prime_lengths(length, parts, inverse):
    x = random(2, length, parts)
    check_node("DFT", [x], opset=17, inverse=inverse, witness=reference, atol=1e-4)


def test_dft_of_symbolic_length():
    model, feeds = node_model("DFT", [random(2, 5, 1)], onesided=1, form="symbolic")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 1
    others = [{"x0": random(1, length, 1)} for length in (1, 4099)]
    check(model, feeds, *others, witness=reference, atol=1e-4)


@pytest.mark.parametrize("length", [5, 12])
def test_inverse_real_dft_cuts_or_fills_its_input(length):
    inputs = [random(4, 3, 2), np.int64(length), np.int64(0)]
    check_node("DFT", inputs, form="constant", inverse=1, onesided=1, witness=reference)


def test_dft_along_a_run_time_axis():
    model, feeds = node_model("DFT", [random(1, 10, 7, 1), None, np.int64(1)])
    check(model, feeds, {**feeds, "x2": np.int64(-2)}, witness=reference, atol=1e-4)


def test_dft_checks_its_operands():
    model, feeds = node_model("DFT", [random(2, 5, 1), np.int64(4), np.int64(1)])
    run = plain(model)
    with pytest.raises(OnnxError, match="axis"):
        run({**feeds, "x2": np.int64(-1)})
    with pytest.raises(OnnxError, match="must be positive"):
        run({**feeds, "x1": np.int64(0)})


@pytest.mark.parametrize("length", [400, 1024])
def test_stft(length):
    inputs = [random(1, 1500, 1), np.int64(160), np.hanning(length).astype(np.float32)]
    model, feeds = node_model("STFT", inputs, form="symbolic")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 1
    check(model, feeds, {"x0": random(2, 2000, 1)}, witness=reference, atol=1e-4)
    with pytest.raises(OnnxError, match="exceeds the signal"):
        plain(model)({"x0": random(1, 100, 1)})


def test_mel_weight_matrix():
    inputs = [np.int64(40), np.int64(400), np.int64(16000), np.float32(0), np.float32(8000)]
    check_node("MelWeightMatrix", inputs)


@pytest.mark.parametrize("inverse", [0, 1])
def test_powers_of_two_and_other_lengths_in_one_model(inverse):
    model = parse(f"(float[r, n, 2] x) => (y) {{ y = DFT<inverse = {inverse}>(x) }}")

    def witness(_, feeds):
        z = (np.fft.ifft if inverse else np.fft.fft)(feeds["x"].astype("f8") @ [1, 1j])
        return [np.stack([z.real, z.imag], -1).astype("f4")]

    shapes = [(2, 1), (1, 2), (70, 3), (2, 64), (1, 1001)]
    check(model, *({"x": random(*shape, 2)} for shape in shapes), witness=witness, atol=1e-5)
