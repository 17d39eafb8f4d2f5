"""One step of an optimizer. The inputs after R and T come in groups, one for each tensor's role."""

from collections.abc import Callable, Sequence
from typing import Literal

from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

Step = Callable[..., Sequence[Tensor]]  # from R, T, X, G and the state to the new X and state


def _for_each_tensor(
    step: Step, rate: Tensor, count: Tensor, inputs: Sequence[Tensor], roles: int
) -> list[Tensor]:
    op.require(len(inputs) % roles == 0, f"each tensor needs {roles} inputs")
    tensors, rate, count = len(inputs) // roles, rate.reshape(()), count.reshape(())
    updates = [
        step(rate.astype(x.dtype), count.astype(x.dtype), x, *inputs[tensors + k :: tensors])
        for k, x in enumerate(inputs[:tensors])
    ]
    return [value for role in zip(*updates) for value in role]


@lower("ai.onnx.preview.training.Adagrad", 1, 1)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *inputs: Tensor,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> list[Tensor]:
    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, h: Tensor) -> list[Tensor]:
        g = norm_coefficient * x + g
        h = h + g * g
        return [x - r / (1 + t * decay_factor) * g / (op.sqrt(h) + epsilon), h]

    return _for_each_tensor(step, rate, count, inputs, 3)


@lower("ai.onnx.preview.training.Adam", 1, 1)
def adam(
    rate: Tensor,
    count: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Tensor]:
    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> list[Tensor]:
        g = norm_coefficient * x + g
        v = alpha * v + (1 - alpha) * g
        h = beta * h + (1 - beta) * g * g
        first, second = (1 - op.constant(decay, x.dtype) ** t for decay in (alpha, beta))
        r = op.where(t > 0, r * op.sqrt(second) / first, r)
        return [(1 - norm_coefficient_post) * (x - r * v / (op.sqrt(h) + epsilon)), v, h]

    return _for_each_tensor(step, rate, count, inputs, 4)


@lower("ai.onnx.preview.training.Momentum", 1, 1)
def momentum(
    rate: Tensor,
    count: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Tensor]:
    def step(r: Tensor, t: Tensor, x: Tensor, g: Tensor, v: Tensor) -> list[Tensor]:
        g = norm_coefficient * x + g
        v = alpha * v + op.where(t > 0, beta * g, g)
        return [x - r * (g + alpha * v if mode == "nesterov" else v), v]

    return _for_each_tensor(step, rate, count, inputs, 3)
