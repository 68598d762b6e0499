"""Each frame's logit as a cover (eq. 19-22), in one launch each way.

logit = F_c(g1 S^c + g2 S' + (1 - g1 - g2) M) + MATCH_SCALE cos(M, query),    g = sigmoid(fusion_logits)
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type, custom_op, register_gradient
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
    query: Tensor | None,
) -> Tensor:
    """[B, G * L] in fp32 or wider, and -inf on padding.

    frames [B, G, L, D]; conditional and aware [B, G, D]; fusion_logits [B, 2]; weight [1, D]; query [B, D].
    """
    widths = {
        "width": frames.shape[3],
        "segment_length": frames.shape[2],
        "aware": aware is not None,
        "matching": query is not None,
    }
    if _KERNEL.runs(frames, widths):
        return _cover_logits(frames, frame_count, conditional, aware, fusion_logits, weight, bias, query)
    return _in_pytorch(frames, frame_count, conditional, aware, fusion_logits, weight, bias, query)


def _in_pytorch(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    bias: Tensor,
    query: Tensor | None,
) -> Tensor:
    conditional_gate, aware_gate = fusion_logits.sigmoid()[:, None, None].split(1, 3)
    own = F.linear(frames, weight)
    logits = own + bias + conditional_gate * (F.linear(conditional, weight)[:, :, None] - own)
    if aware is not None:
        logits = logits + aware_gate * (F.linear(aware, weight)[:, :, None] - own)
    logits = logits.flatten(1).to(accumulator_type(frames))
    if query is not None:
        logits = logits + MATCH_SCALE * F.cosine_similarity(frames.flatten(1, 2), query[:, None], 2)
    return logits.where(length_mask(frame_count, logits.shape[1]), -torch.inf)


def _allocate_forward(frames: Tensor) -> Tensor:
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
    query: Tensor | None,
) -> Tensor:
    from fastdims_kernels import cover_logits as kernels

    logits = _allocate_forward(frames)
    kernels.forward(
        frames=frames, frame_count=frame_count, conditional=conditional, aware=aware,
        fusion_logits=fusion_logits, weight=weight, bias=bias, query=query, match_scale=MATCH_SCALE,
        logits=logits,
    )  # fmt: skip
    return logits


class _Gradients(NamedTuple):
    """That of a missing input is empty."""

    frames: Tensor
    conditional: Tensor
    aware: Tensor
    fusion_logits: Tensor
    query: Tensor
    weight_and_bias: Tensor
    """[B, D + 1]: each article's share."""


def _allocate_backward(
    frames: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    query: Tensor | None,
) -> _Gradients:
    def like(tensor: Tensor | None) -> Tensor:
        return frames.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape)

    by_row = weight.new_empty(frames.shape[0], frames.shape[3] + 1)
    return _Gradients(like(frames), like(conditional), like(aware), like(fusion_logits), like(query), by_row)


@custom_op(_allocate_backward)
def _cover_logits_backward(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    query: Tensor | None,
    d_logits: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from fastdims_kernels import cover_logits as kernels

    d = _allocate_backward(frames, conditional, aware, fusion_logits, weight, query)
    kernels.backward(
        frames=frames, frame_count=frame_count, conditional=conditional, aware=aware,
        fusion_logits=fusion_logits, weight=weight, query=query, match_scale=MATCH_SCALE, d_logits=d_logits,
        d_frames=d.frames, d_conditional=d.conditional, d_aware=d.aware, d_fusion_logits=d.fusion_logits,
        d_query=d.query, d_weight_and_bias=d.weight_and_bias,
    )  # fmt: skip
    return d


def _gradients(
    frames: Tensor,
    frame_count: Tensor,
    conditional: Tensor,
    aware: Tensor | None,
    fusion_logits: Tensor,
    weight: Tensor,
    query: Tensor | None,
    d_logits: Tensor,
) -> dict[str, Tensor]:
    gradients = _Gradients._make(
        _cover_logits_backward(
            frames, frame_count, conditional, aware, fusion_logits, weight, query, d_logits
        )
    )
    d_weight, d_bias = gradients.weight_and_bias.sum(0).split([frames.shape[3], 1])
    return gradients._asdict() | {"weight": d_weight[None], "bias": d_bias}


register_gradient(_cover_logits, _gradients, outputs=("logits",))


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
        query=draw.normal(rows, width) if matching else None,
    )


_KERNEL = Kernel("cover score kernel", _trial)
