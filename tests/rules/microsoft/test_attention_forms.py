"""Masks, caches and layouts of Attention, MultiHeadAttention, QAttention and RotaryEmbedding."""

import numpy as np
import onnx
import pytest

from relax_onnx import OnnxError
from support import assert_same, check, node_model, ort, random, tuned

X = random(2, 3, 8)
WEIGHTS, BIAS = random(8, 24) / 3, random(24) / 3
KEYS, VALUES = random(2, 2, 5, 8)
PAST = random(2, 2, 2, 6, 4)
ANGLES = random(9, 2)
TABLES = [np.cos(ANGLES), np.sin(ANGLES)]


def model_of(op, inputs, **node):
    return node_model(op, inputs, domain="com.microsoft", **{"num_heads": 2, **node})


def check_op(op, inputs, **node):
    check(*model_of(op, inputs, **node), paths=[tuned], atol=1e-5)


def test_a_mask_with_offsets():
    check_op("Attention", [X, WEIGHTS, BIAS, np.int32([3, 2, 1, 1, 6, 1, 1, 5])], form="symbolic")


def test_a_mask_of_all_positions_is_read_from_the_past_s_end():
    mask = np.int32(random(2, 1, 10, 10) > -1)
    whole, cut = (
        model_of("Attention", [X, WEIGHTS, BIAS, m, PAST], outputs=2)
        for m in (mask, mask[:, 0, 6:9, :9])
    )
    assert_same(tuned(whole[0])(whole[1]), ort(*cut), atol=1e-5)


def test_attention_within_a_buffer():
    inputs, node = [X, WEIGHTS, BIAS, None], {"outputs": 2, "unidirectional": 1}
    y, present = ort(*model_of("Attention", [*inputs, PAST[..., :2, :]], **node))
    model, feeds = model_of(
        "Attention", [*inputs, PAST, None, np.int32([2])], past_present_share_buffer=1, **node
    )
    run = tuned(model)
    assert_same(run(feeds), [y, np.concatenate([present, PAST[..., 5:, :]], 3)], atol=1e-5)
    with pytest.raises(OnnxError, match="do not fit into the buffer"):
        run({**feeds, "x6": np.int32([4])})


@pytest.mark.parametrize(
    "inputs, outputs",
    [
        ([X, KEYS, VALUES], 1),
        ([X, KEYS[:, :2], VALUES[:, :2]], 1),
        ([X, X, -X, BIAS, None, None, *PAST, np.int32([2])], 3),
        (
            [
                *random(3, 2, 1, 8),
                None,
                None,
                None,
                *PAST,
                np.int32([4]),
                np.int32(X[:1, :2, :6] > 0),
            ],
            3,
        ),
    ],
    ids=["more keys", "fewer keys", "a buffer", "beams"],
)
def test_unidirectional_heads(inputs, outputs):
    check_op("MultiHeadAttention", inputs, outputs=outputs, unidirectional=1)


def test_the_scores_as_an_output():
    inputs = [X, X, -X, None, np.int32([[1, 1, 0], [1, 1, 1]]), random(1, 2, 3, 3)]
    model, feeds = model_of("MultiHeadAttention", inputs, outputs=4, unidirectional=1)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(model, feeds, paths=[tuned], atol=1e-5)


@pytest.mark.parametrize("per_column", [False, True])
def test_quantized_attention(per_column):
    codes = np.random.default_rng(0)
    x, w = codes.integers(0, 256, (2, 3, 8), np.uint8), codes.integers(-60, 60, (8, 24), np.int8)
    scale, zero = (abs(BIAS) / 50, w[0] // 9) if per_column else (np.float32(0.01), np.int8(2))
    rest = [None, np.uint8(120), zero, PAST] if per_column else [np.int32([3, 2])]
    node = {"outputs": 1 + per_column, "unidirectional": int(per_column)}
    check_op("QAttention", [x, w, BIAS, np.float32(0.005), scale, *rest], form="symbolic", **node)


@pytest.mark.parametrize(
    "x, positions, node",
    [
        (X, [4], {"num_heads": 0}),
        (random(2, 2, 3, 4), [[0, 8, 1], [2, 2, 3]], {"interleaved": 1}),
        (random(2, 3, 12), [[0, 8, 1], [2, 2, 3]], {"rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(x, positions, node):
    check_op("RotaryEmbedding", [x, np.int64(positions), *TABLES], form="symbolic", **node)


def test_positions_are_checked():
    model, feeds = model_of("RotaryEmbedding", [X, np.int64([0]), *TABLES])
    run = tuned(model)
    for position in (-1, 7):
        with pytest.raises(OnnxError, match="outside the rotary tables"):
            run({**feeds, "x1": np.int64([position])})
