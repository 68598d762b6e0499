"""Dropout. Torch's CPU draws its mask a number at a time, on one thread, which can be a tenth of a step."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims import native
from fastdims.ops.dispatch import custom_op, register_gradient, runs_natively


def dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    """`F.dropout`. The kernel's mask is another, but it too follows from torch's random state alone."""
    if not (training and 0 < probability < 1 and runs_natively(x)) or torch.compiler.is_compiling():
        return F.dropout(x, probability, training)
    return _native_dropout(x, torch.randint(torch.iinfo(torch.int64).max, (), device="cpu"), probability)


@custom_op(lambda x: x.new_empty(x.shape))
def _native_dropout(x: Tensor, seed: Tensor, probability: float) -> Tensor:
    out = x.new_empty(x.shape)
    native.call("dropout", x=x.reshape(-1), out=out.view(-1), seed=seed.item(), probability=probability)
    return out


def _backward(seed: Tensor, probability: float, d_out: Tensor | None) -> dict[str, Tensor]:
    return {} if d_out is None else {"x": _native_dropout(d_out, seed, probability)}


register_gradient(_native_dropout, _backward, outputs=("out",))
