"""The loss of the cover's logits: a softmax over the frames, or the paper's hinge (eq. 23)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import custom_op, register_gradient
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_MOST_KERNEL_FRAMES = 4096  # a program holds a row in registers


def cover_loss(logits: Tensor, cover: Tensor, margin: float | None) -> Tensor:
    """Summed over the rows of `logits` [B, N], which are -inf on padding. A `cover` of -1 counts for nothing.

    With a `margin` it is the hinge, and with None the cross-entropy.
    """
    fits_on_chip = logits.dtype == torch.float32 and 0 < logits.shape[1] <= _MOST_KERNEL_FRAMES
    if fits_on_chip and _KERNEL.runs(logits, {"hinge": margin is not None}, {"frames": logits.shape[1]}):
        loss, _ = _cover_loss(logits, cover, margin)
        return loss
    if margin is None:
        finite = logits.clamp(min=torch.finfo(logits.dtype).min)  # a row with no frames must not give NaN
        return F.cross_entropy(finite, cover, ignore_index=-1, reduction="sum")
    scores, negative = logits.sigmoid(), (logits > -torch.inf) & (cover >= 0)[:, None]
    negative.scatter_(1, cover.clamp(min=0)[:, None], False)
    minus_positive = F.nll_loss(scores, cover, ignore_index=-1, reduction="none")[:, None]
    return ((scores + minus_positive + margin).relu() * negative).sum()


def _allocate(logits: Tensor) -> tuple[Tensor, Tensor]:
    return logits.new_empty(()), logits.new_empty(logits.shape)


@custom_op(_allocate)
def _cover_loss(logits: Tensor, cover: Tensor, margin: float | None) -> tuple[Tensor, Tensor]:
    """The loss and its gradient."""
    from fastdims_kernels import cover_loss as kernels

    loss, d_logits = _allocate(logits)
    kernels.forward(logits=logits, cover=cover, margin=margin, loss=loss, d_logits=d_logits)
    return loss, d_logits


register_gradient(
    _cover_loss,
    lambda gradient, d_loss: gradient * d_loss,
    outputs=("loss", "gradient"),
    gradients=("logits",),
)


def _trial(draw: Draw, *, hinge: bool = False, frames: int = 16) -> Callable[[], Any]:
    rows, frames = 70, frames // 2 + 1
    gain = 256  # makes the gradient as large as the loss, beside which it would pass for noise
    logits, lengths = draw.normal(rows, frames, scale=1 / gain), draw.lengths(rows, frames)
    cover = draw.ids(rows, below=frames + 1).minimum(lengths) - 1

    def call() -> Tensor:
        masked = (gain * logits.float()).where(length_mask(lengths, frames), -torch.inf)
        return cover_loss(masked, cover, margin=0.1 if hinge else None)

    return call


_KERNEL = Kernel("cover loss kernel", _trial)
