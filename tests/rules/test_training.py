import numpy as np
import pytest

from support import check, node_model, random, reference


@pytest.mark.parametrize(
    "op, roles, attributes",
    [
        ("Adagrad", 3, {"decay_factor": 0.25, "epsilon": 0.125}),
        ("Adam", 4, {"alpha": 0.75, "beta": 0.5, "epsilon": 0.125, "norm_coefficient_post": 0.25}),
        ("Momentum", 3, {"alpha": 0.75, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_the_first_step_and_a_later_one(op, roles, attributes):
    tensors = [abs(random(2 + k % 2, seed=k)) for k in range(2 * roles)]
    model, feeds = node_model(
        op,
        [np.float32(0.1), np.int64(0), *tensors],
        outputs=2 * (roles - 1),
        domain="ai.onnx.preview.training",
        norm_coefficient=0.5,
        **attributes,
    )

    def witness(model, feeds):
        return [y.astype(np.float32) for y in reference(model, feeds)]

    check(model, feeds, feeds | {"x1": np.array(3)}, witness=witness)
