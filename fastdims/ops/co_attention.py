"""Co-attention (eq. 8-10): words attend to segments and segments to words, over one set of scores."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastdims.ops import plain
from fastdims.ops.checks import Arguments
from fastdims.ops.co_attention_native import (
    Gradients,
    empty_gradients,
    native_co_attention,
    suits_cpu_kernels,
)
from fastdims.ops.dispatch import autocast_inputs, custom_op, is_exporting, register_gradient
from fastdims.ops.linear import bmm, linear
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

Normalize = Literal["softmax", "none"]


class _Side(NamedTuple):
    states: Tensor
    weight: Tensor
    bias: Tensor
    lengths: Tensor | None


def co_attention(
    text: Tensor,
    video: Tensor,
    text_weight: Tensor,
    text_bias: Tensor,
    video_weight: Tensor,
    video_bias: Tensor,
    text_lengths: Tensor | None = None,
    video_lengths: Tensor | None = None,
    *,
    normalize: Normalize = "softmax",
) -> tuple[Tensor, Tensor]:
    """`(E @ video, E^T @ text)` for the scores `E = linear(text) @ linear(video)^T`.

    Only the shorter side is projected, twice: `(W x + b) . p = x . (W^T p) + b . p`.

    Args:
        text: [B, S, D].
        video: [B, G, D].
        text_weight: [D, D].
        text_bias: [D].
        video_weight: [D, D].
        video_bias: [D].
        text_lengths: [B], or None for whole rows.
        video_lengths: [B], or None.
        normalize: With "softmax", each product takes the softmax of `E / sqrt(D)` over the side that it
            sums. "none" is the paper's form.

    Returns:
        What each word reads of the video [B, S, D], and each segment of the text [B, G, D]. Zero on padding.

    Example:
        >>> text, video, layer = torch.randn(2, 9, 16), torch.randn(2, 3, 16), torch.nn.Linear(16, 16)
        >>> words, segments = co_attention(text, video, layer.weight, layer.bias, layer.weight, layer.bias)
    """
    arguments = Arguments()
    arguments.floating("text", text, "B S D")
    arguments.floating("video", video, "B G D")
    arguments.floating("text_weight", text_weight, "D D")
    arguments.floating("text_bias", text_bias, "D")
    arguments.floating("video_weight", video_weight, "D D")
    arguments.floating("video_bias", video_bias, "D")
    arguments.integer("text_lengths", text_lengths, "B")
    arguments.integer("video_lengths", video_lengths, "B")
    check_normalize(normalize)
    if is_exporting():
        return plain.co_attention(
            text=text, video=video, text_weight=text_weight, text_bias=text_bias, video_weight=video_weight,
            video_bias=video_bias, text_lengths=text_lengths, video_lengths=video_lengths,
            softmax=normalize == "softmax",
        )  # fmt: skip

    text, text_weight, text_bias, video, video_weight, video_bias = autocast_inputs(
        text, text_weight, text_bias, video, video_weight, video_bias
    )
    text_side = _Side(text, text_weight, text_bias, text_lengths)
    video_side = _Side(video, video_weight, video_bias, video_lengths)
    if text.shape[1] >= video.shape[1]:
        words, segments = _long_and_short(long=text_side, short=video_side, softmax=normalize == "softmax")
    else:
        segments, words = _long_and_short(long=video_side, short=text_side, softmax=normalize == "softmax")
    return words, segments


def check_normalize(normalize: str) -> None:
    if normalize not in ("softmax", "none"):
        raise ValueError(f"normalize must be 'softmax' or 'none', not {normalize!r}")


def _long_and_short(long: _Side, short: _Side, softmax: bool) -> tuple[Tensor, Tensor]:
    (_, many, size), few = long.states.shape, short.states.shape[1]
    associative = not softmax and 3 * many * few > 2 * (many + few) * size
    # The kernels compute a score once for every 256 columns. Where that is dear and the scores
    # are no larger than the input, library products do better.
    wide = size > 256 and 64 < few <= size
    ragged = {"long_ragged": long.lengths is not None, "short_ragged": short.lengths is not None}
    widths, counts = {"width": size, "softmax": softmax} | ragged, {"long": many, "short": few}
    if suits_cpu_kernels(long.states, short.states):
        fused = native_co_attention
    elif not short.states.numel() or associative or wide or not _KERNEL.runs(long.states, widths, counts):
        return _in_pytorch(long, short, softmax, associative)
    else:
        fused = _co_attention
    long_output, short_output, *_ = fused(
        long=long.states, long_weight=long.weight, long_bias=long.bias, long_lengths=long.lengths,
        short=short.states, short_weight=short.weight, short_bias=short.bias, short_lengths=short.lengths,
        softmax=softmax,
    )  # fmt: skip
    return long_output, short_output


def _in_pytorch(
    long_side: _Side, short_side: _Side, softmax: bool, associative: bool
) -> tuple[Tensor, Tensor]:
    long, short = long_side.states, short_side.states
    projected = linear(short.flatten(0, 1), short_side.weight, short_side.bias)
    if softmax:
        projected = projected * long.shape[2] ** -0.5
    keys = linear(projected, long_side.weight.T).view(short.shape)
    offset = (projected @ long_side.bias).view(*short.shape[:2], 1)
    long_mask, short_mask = _mask(long, long_side.lengths), _mask(short, short_side.lengths)
    if associative:
        return _without_scores(long * long_mask, short, keys * short_mask, offset * short_mask, long_mask)

    scores = bmm(keys, long.mT)
    if not softmax:
        scores = (scores + offset) * (short_mask & long_mask.mT)
        return bmm(scores.mT, short), bmm(scores, long)
    over_short = (scores + (offset + _hiding(short_mask, scores))).softmax(1) * long_mask.mT
    over_long = (scores + _hiding(long_mask, scores).mT).softmax(2)  # which ignores the offset
    return bmm(over_short.mT, short * short_mask), bmm(over_long, long) * (short_mask & long_mask[:, :1])


def _hiding(mask: Tensor, scores: Tensor) -> Tensor:
    """A term that hides padding from a softmax. An empty row is left whole, and zeroed afterwards."""
    return torch.zeros_like(mask, dtype=scores.dtype).masked_fill_(~mask & mask[:, :1], -torch.inf)


def _mask(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return sequence.new_ones(1, sequence.shape[1], 1, dtype=torch.bool)
    return length_mask(lengths, sequence.shape[1]).unsqueeze(2)


def _without_scores(
    long: Tensor, short: Tensor, keys: Tensor, offset: Tensor, long_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """With no softmax the products associate, through [D, D] matrices."""
    return (
        torch.baddbmm(long_mask * (offset.mT @ short), long, keys.mT @ short),
        torch.baddbmm(offset * long.sum(1, keepdim=True, dtype=long.dtype), keys, long.mT @ long),
    )


class _Results(NamedTuple):
    """Both outputs, then what the gradient needs."""

    long_output: Tensor
    short_output: Tensor
    long_lse: Tensor
    short_lse: Tensor
    projected: Tensor
    keys: Tensor
    offset: Tensor


def _allocate_forward(long: Tensor, short: Tensor) -> _Results:
    rows, size = short.shape[0] * short.shape[1], short.shape[2]
    return _Results(
        long_output=long.new_empty(long.shape),
        short_output=short.new_empty(short.shape),
        long_lse=long.new_empty(long.shape[:2], dtype=torch.float32),
        short_lse=short.new_empty(short.shape[:2], dtype=torch.float32),
        projected=short.new_empty(rows, size),
        keys=short.new_empty(rows, size),
        offset=short.new_empty(rows, 1),
    )


@custom_op(_allocate_forward)
def _co_attention(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from fastdims_kernels.co_attention import Side, forward

    results = _allocate_forward(long, short)
    projections = forward(
        long=Side(long, long_weight, long_bias, long_lengths, results.long_output, results.long_lse),
        short=Side(short, short_weight, short_bias, short_lengths, results.short_output, results.short_lse),
        softmax=softmax,
    )
    return results._replace(**projections._asdict())


@custom_op(empty_gradients)
def _co_attention_backward(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
    long_output: Tensor, short_output: Tensor, long_lse: Tensor, short_lse: Tensor,
    projected: Tensor, keys: Tensor, offset: Tensor,
    d_long_output: Tensor | None, d_short_output: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from fastdims_kernels.co_attention import Projections, Side, backward

    d_long, d_short = backward(
        long=Side(long, long_weight, long_bias, long_lengths, long_output, long_lse),
        short=Side(short, short_weight, short_bias, short_lengths, short_output, short_lse),
        projections=Projections(projected=projected, keys=keys, offset=offset),
        d_long_output=torch.zeros_like(long_output) if d_long_output is None else d_long_output,
        d_short_output=torch.zeros_like(short_output) if d_short_output is None else d_short_output,
        softmax=softmax,
    )
    return d_long.states, d_long.weight, d_long.bias, d_short.states, d_short.weight, d_short.bias


register_gradient(
    _co_attention, _co_attention_backward, outputs=_Results._fields, gradients=Gradients._fields
)


def _trial(
    draw: Draw,
    *,
    width: int,
    softmax: bool,
    long_ragged: bool = True,
    short_ragged: bool = True,
    long: int = 64,
    short: int = 2,
) -> Callable[[], Any]:
    # Just above half of a power of two, the tiles are the same, ragged, and within the kernel's range.
    rows, words, segments = 2, long // 2 + 1, short // 2 + 1
    return partial(
        co_attention,
        text=draw.normal(rows, words, width, scale=0.5),
        video=draw.normal(rows, segments, width, scale=0.5),
        text_weight=draw.weight(width, width),
        text_bias=draw.normal(width, scale=0.3),
        video_weight=draw.weight(width, width),
        video_bias=draw.normal(width, scale=0.3),
        text_lengths=draw.lengths(rows, words) if long_ragged else None,
        video_lengths=draw.lengths(rows, segments) if short_ragged else None,
        normalize="softmax" if softmax else "none",
    )


_KERNEL = Kernel("co-attention kernel", _trial)
