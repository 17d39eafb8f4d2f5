import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import check, check_node, node_model, ort, random, reference, tuned

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 3


def operands(op, directions=1, steps=5, batch=3, lengths=None, dtype=np.float32):
    rows = GATES[op] * HIDDEN
    shapes = [(steps, batch, 2), (directions, rows, 2), (directions, rows, HIDDEN)]
    shapes += [(directions, 2 * rows), (directions, batch, HIDDEN)]
    if op == "LSTM":
        shapes += [(directions, batch, HIDDEN), (directions, 3 * HIDDEN)]
    arrays = [random(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    return [*arrays[:4], None if lengths is None else np.array(lengths, np.int32), *arrays[4:]]


def node(op, **attributes):
    return {"outputs": 3 if op == "LSTM" else 2, "hidden_size": HIDDEN, **attributes}


@pytest.mark.parametrize("op", GATES)
def test_both_directions_with_lengths_and_clip(op):
    inputs = operands(op, directions=2, lengths=[5, 0, 2])
    check_node(op, inputs, atol=1e-5, **node(op, direction="bidirectional", clip=0.7))


@pytest.mark.parametrize("op", GATES)
def test_one_compilation_serves_every_length_and_batch(op):
    model, _ = node_model(op, operands(op)[:4], 7, form="symbolic", **node(op, direction="reverse"))
    check(model, {"x0": random(1, 4, 2)}, {"x0": random(11, 1, 2)}, atol=1e-5)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.5, 0.7],
                "activation_beta": [0.4, 1.5],
            },
        ),
    ],
)
def test_cell_options(op, attributes):
    check_node(op, operands(op), form="constant", atol=1e-5, **node(op, **attributes))


def test_batch_first_layout():
    def witness(*_):
        y, *states = ort(*node_model("LSTM", inputs, **attributes))
        return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]

    inputs = operands("LSTM", directions=2, lengths=[1, 5, 3])
    attributes = node("LSTM", direction="bidirectional")
    swapped = [x.swapaxes(0, 1).copy() if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    check_node("LSTM", swapped, witness=witness, atol=1e-5, layout=1, **attributes)


def test_the_first_version():
    inputs = operands("GRU")
    expected = ort(*node_model("GRU", inputs, **node("GRU")))
    check_node("GRU", inputs, opset=1, expect=expected, atol=1e-5, **node("GRU", output_sequence=1))


def test_double_precision():
    inputs = operands("LSTM", dtype=np.float64)
    check_node("LSTM", inputs, witness=reference, rtol=1e-10, atol=1e-12, **node("LSTM"))


def test_no_steps_keep_the_initial_state():
    inputs = operands("RNN", steps=0)
    check_node("RNN", inputs, expect=[np.zeros((0, 1, 3, HIDDEN), "f4"), inputs[5]], **node("RNN"))


def test_the_module_does_not_grow_with_the_sequence():
    def lines(steps):
        model, _ = node_model("LSTM", operands("LSTM", steps=steps), **node("LSTM"))
        return OnnxSemanticsPipeline()(from_onnx(model)).script().count("\n")

    assert lines(5) == lines(5000)


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_out_of_range(length):
    model, feeds = node_model("RNN", operands("RNN", lengths=[1, length, 1]), **node("RNN"))
    with pytest.raises(OnnxError, match="sequence length is out of range"):
        tuned(model)(feeds)


@pytest.mark.parametrize(
    "attributes", [{"direction": "up"}, {"activations": ["Gelu"]}, {"hidden_size": 4}]
)
def test_invalid_attributes(attributes):
    with pytest.raises(OnnxError, match="RNN node"):
        tuned(node_model("RNN", operands("RNN"), **node("RNN", **attributes))[0])
