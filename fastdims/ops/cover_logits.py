"""Each frame's logit as a cover (eq. 19-22), in one launch each way.

logit = F_c(g1 S^c + g2 S' + (1 - g1 - g2) M) + MATCH_SCALE cos(M, wanted),    g = sigmoid(fusion_logits)
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type, custom_op
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

MATCH_SCALE = 5.0  # a bounded term cannot learn a small corpus by heart


def cover_logits(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    bias: Tensor,
    wanted: Tensor | None,
) -> Tensor:
    """[B, G * L] in fp32 or wider, and -inf on padding.

    frames [B, G, L, D]; conditional and aware [B, G, D]; fusion_logits [B, 2]; weight [1, D]; wanted [B, D].
    """
    widths = {
        "width": frames.shape[3],
        "segment_length": frames.shape[2],
        "aware": aware is not None,
        "matching": wanted is not None,
    }
    if _KERNEL.runs(frames, widths):
        return _cover_logits(frames, frame_count, conditional, aware, fusion_logits, weight, bias, wanted)
    first, second = fusion_logits.sigmoid()[:, None, None].split(1, 3)
    own = F.linear(frames, weight)
    logits = own + bias + first * (F.linear(conditional, weight)[:, :, None] - own)
    if aware is not None:
        logits = logits + second * (F.linear(aware, weight)[:, :, None] - own)
    logits = logits.flatten(1).to(accumulator_type(frames))
    if wanted is not None:
        logits = logits + MATCH_SCALE * F.cosine_similarity(frames.flatten(1, 2), wanted[:, None], 2)
    return logits.where(length_mask(frame_count, logits.shape[1]), -torch.inf)


def _allocate_forward(frames: Tensor, *_: Any) -> Tensor:
    return frames.new_empty(frames.shape[0], frames.shape[1] * frames.shape[2], dtype=torch.float32)


@custom_op(_allocate_forward)
def _cover_logits(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    bias: Tensor,
    wanted: Tensor | None,
) -> Tensor:
    from fastdims_kernels import cover_logits

    logits = _allocate_forward(frames)
    cover_logits.forward(
        frames, frame_count, conditional, aware, fusion_logits, weight, wanted, bias, logits, MATCH_SCALE
    )
    return logits


def _allocate_backward(frames: Tensor, *arguments: Any) -> list[Tensor]:
    _, conditional, aware, fusion_logits, weight, wanted, _ = arguments
    like = (frames, conditional, aware, fusion_logits, wanted)
    by_row = weight.new_empty(frames.shape[0], frames.shape[3] + 1)
    return [
        *(frames.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in like),
        by_row,
    ]


@custom_op(_allocate_backward)
def _cover_logits_backward(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    wanted: Tensor | None,
    d_logits: Tensor,
) -> list[Tensor]:
    """The last is each row's gradient of [weight, bias]."""
    from fastdims_kernels import cover_logits

    inputs = (frames, frame_count, conditional, aware, fusion_logits, weight, wanted, d_logits)
    gradients = _allocate_backward(*inputs)
    cover_logits.backward(*inputs, *gradients, MATCH_SCALE)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6], inputs[7])


def _backward(ctx: Any, d_logits: Tensor) -> tuple[Any, ...]:
    d_frames, d_conditional, d_aware, d_fusion, d_wanted, by_row = _cover_logits_backward(
        *ctx.saved_tensors, d_logits
    )
    d_score = by_row.sum(0)
    gradients = (d_frames, None, d_conditional, d_aware, d_fusion, d_score[None, :-1], d_score[-1:], d_wanted)
    return tuple(d if needed else None for d, needed in zip(gradients, ctx.needs_input_grad, strict=True))


torch.library.register_autograd(_cover_logits, _backward, setup_context=_save)


def _trial(draw: Draw, *, width: int, segment_length: int, aware: bool, matching: bool) -> Callable[[], Any]:
    rows, segments = 8, 2
    return partial(
        cover_logits,
        frames=draw.normal(rows, segments, segment_length, width),
        frame_count=draw.lengths(rows, segments * segment_length),
        conditional=draw.normal(rows, segments, width),
        aware=draw.normal(rows, segments, width) if aware else None,
        fusion_logits=draw.normal(rows, 2),
        weight=draw.weight(1, width),
        bias=draw.normal(1),
        wanted=draw.normal(rows, width) if matching else None,
    )


_KERNEL = Kernel("cover score kernel", _trial)
