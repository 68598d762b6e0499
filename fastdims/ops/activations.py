"""In-place activations for the ops' PyTorch forms, by way of the functions that torch's CPU is fast at."""

import math

from torch import Tensor

_LOG2_E = math.log2(math.e)


def exp_(x: Tensor) -> Tensor:
    """For x up to 0, as in a softmax. On AMD's CPUs, torch's `exp` takes four times as long as its `exp2`."""
    return x.mul_(_LOG2_E).exp2_() if x.is_cpu else x.exp_()


def tanh_(x: Tensor) -> Tensor:
    """For float32 or wider. On AMD's CPUs, torch's `tanh` takes ten times as long as its `sigmoid`."""
    return x.mul_(2).sigmoid_().mul_(2).sub_(1) if x.is_cpu else x.tanh_()
