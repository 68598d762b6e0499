"""The coverage loss of See et al. (2017)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import custom_op, register_gradient
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def coverage_loss(attention: Tensor) -> Tensor:
    """How much of each step's attention falls where earlier steps looked.

    Args:
        attention: [B, T, S], zero on padding.

    Returns:
        [B, T]: the sum over the source of min(attention, the earlier steps' attention).

    Example:
        >>> overlap = coverage_loss(torch.randn(2, 4, 9).softmax(2))
    """
    Arguments().floating("attention", attention, "B T S")
    if attention.dtype == torch.float32 and attention.numel() > 0 and _KERNEL.runs(attention, widths={}):
        loss, _ = _coverage_loss(attention)
        return loss
    coverage = F.pad(attention.cumsum(1), (0, 0, 1, 0))[:, :-1]
    return attention.minimum(coverage).sum(2)


def _empty_outputs(attention: Tensor) -> tuple[Tensor, Tensor]:
    return attention.new_empty(attention.shape[:2]), attention.new_empty(attention.shape)


@custom_op(_empty_outputs)
def _coverage_loss(attention: Tensor) -> tuple[Tensor, Tensor]:
    from fastdims_kernels.pointer import coverage as kernels

    loss, coverage = _empty_outputs(attention)
    kernels.forward(attention=attention, loss=loss, coverage=coverage)
    return loss, coverage


@custom_op(lambda attention: attention.new_empty(attention.shape))
def _coverage_loss_backward(attention: Tensor, coverage: Tensor, d_loss: Tensor | None) -> Tensor:
    from fastdims_kernels.pointer import coverage as kernels

    if d_loss is None:
        return attention.new_zeros(attention.shape)
    d_attention = attention.new_empty(attention.shape)
    kernels.backward(attention=attention, coverage=coverage, d_loss=d_loss, d_attention=d_attention)
    return d_attention


register_gradient(
    _coverage_loss, _coverage_loss_backward, outputs=["loss", "coverage"], gradients=["attention"]
)


def _trial(draw: Draw) -> Callable[[], Any]:
    return partial(coverage_loss, draw.attention(2, 20, 150))


_KERNEL = Kernel("coverage loss kernel", _trial)
