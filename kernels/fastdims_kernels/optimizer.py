"""Clipping, AdamW or Adagrad, and the low-precision copy of the weights, in one pass over memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher

BLOCK = tl.constexpr(2048)


@launcher
def step(
    gradient: Tensor,
    master: Tensor,
    squares: Tensor,
    momentum: Tensor,
    working: Tensor | None,
    steps: Tensor,
    learning_rate: Tensor,
    clip_value: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """An empty `momentum` means Adagrad."""
    _update[(triton.cdiv(len(master), BLOCK.value),)](
        gradient, master, squares, momentum if len(momentum) else None, working, steps, learning_rate,
        len(master), clip_value, weight_decay, 1 - beta1, 1 - beta2, math.log(beta1), math.log(beta2),
        epsilon, num_warps=8,
    )  # fmt: skip


@triton.jit
def _one_minus_exp(x):
    """Exact also near 0, where Adam's first steps are."""
    return tl.where(x > -0.03, -x * (1.0 + x * (0.5 + x / 6.0)), 1.0 - tl.exp(x))


@triton.jit
def _update(
    gradients, master, squares, momenta, working, steps, learning_rate,
    size, clip_value, weight_decay, momentum_rate, square_rate, log_beta1, log_beta2, epsilon,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    gradient = tl.load(gradients + places, inside).to(tl.float32)
    # A NaN passes through, as it does in torch, so that it is seen.
    gradient = tl.where(
        gradient > clip_value, clip_value, tl.where(gradient < -clip_value, -clip_value, gradient)
    )
    square, rate = tl.load(squares + places, inside), tl.load(learning_rate)
    if momenta is None:
        square += gradient * gradient
        update = gradient / (tl.sqrt(square) + epsilon)
    else:
        momentum, count = tl.load(momenta + places, inside), tl.load(steps)
        momentum += momentum_rate * (gradient - momentum)
        square += square_rate * (gradient * gradient - square)
        tl.store(momenta + places, momentum, inside)
        spread = tl.sqrt(square / _one_minus_exp(count * log_beta2)) + epsilon
        update = momentum / _one_minus_exp(count * log_beta1) / spread
    weight = tl.load(master + places, inside) * (1.0 - rate * weight_decay) - rate * update
    tl.store(squares + places, square, inside)
    tl.store(master + places, weight, inside)
    if working is not None:
        tl.store(working + places, weight, inside)
