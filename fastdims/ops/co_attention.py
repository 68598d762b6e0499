"""Co-attention (eq. 8-10): words attend to segments and segments to words, over one set of scores."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import autocast_inputs, custom_op
from fastdims.ops.linear import bmm, linear
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

Normalize = Literal["softmax", "none"]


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
    """`(E @ video, E^T @ text)` for the scores `E = linear(text) @ linear(video)^T`, zero on padding.

    With "softmax", each product takes the softmax of `E / sqrt(D)` over the side that it sums.
    text is [B, S, D], video [B, G, D], the weights [D, D], the biases [D] and the lengths [B].

    Only the shorter side is projected, twice: `(W x + b) . p = x . (W^T p) + b . p`.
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

    text_side = (*autocast_inputs(text, text_weight, text_bias), text_lengths)
    video_side = (*autocast_inputs(video, video_weight, video_bias), video_lengths)
    if text.shape[1] >= video.shape[1]:
        return _long_and_short(*text_side, *video_side, normalize == "softmax")
    return _long_and_short(*video_side, *text_side, normalize == "softmax")[::-1]


def check_normalize(normalize: str) -> None:
    if normalize not in ("softmax", "none"):
        raise ValueError(f"normalize must be 'softmax' or 'none', not {normalize!r}")


def _long_and_short(*sides_and_softmax: Any) -> tuple[Tensor, Tensor]:
    long, long_weight, long_bias, long_lengths = sides_and_softmax[:4]
    short, short_weight, short_bias, short_lengths, softmax = sides_and_softmax[4:]
    (_, many, size), few = long.shape, short.shape[1]
    associative = not softmax and 3 * many * few > 2 * (many + few) * size
    # The kernels compute a score once for every 256 columns. Where that is dear and the scores
    # are no larger than the input, library products do better.
    wide = size > 256 and 64 < few <= size
    widths, counts = {"width": size, "softmax": softmax}, {"long": many, "short": few}
    if short.numel() and not (associative or wide) and _KERNEL.runs(long, widths, counts):
        long_output, short_output, *_ = _co_attention(*sides_and_softmax)
        return long_output, short_output

    projected = linear(short.flatten(0, 1), short_weight, short_bias)
    if softmax:
        projected = projected * size**-0.5
    keys = linear(projected, long_weight.T).view(short.shape)
    offset = (projected @ long_bias).view(*short.shape[:2], 1)
    long_mask, short_mask = _mask(long, long_lengths), _mask(short, short_lengths)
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


def _results_like(long: Tensor, *others: Any) -> list[Tensor]:
    from fastdims_kernels import co_attention as kernels

    short = others[3]
    rows, size = short.shape[0] * short.shape[1], short.shape[2]
    return kernels.new_results(long, short) + [short.new_empty(rows, width) for width in (size, size, 1)]


@custom_op(_results_like)
def _co_attention(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
) -> list[Tensor]:  # fmt: skip
    """Both outputs, then what else the backward pass needs."""
    from fastdims_kernels import co_attention as kernels

    short_side = (short, short_weight, short_bias, short_lengths)
    return kernels.forward(long, long_weight, long_bias, long_lengths, *short_side, softmax)


def _gradients_like(d_long_output: Tensor, d_short_output: Tensor, *_: Any) -> list[Tensor]:
    size = d_long_output.shape[2]
    sides = (d_long_output, d_short_output)
    return [side.new_empty(shape) for side in sides for shape in (side.shape, (size, size), (size,))]


@custom_op(_gradients_like)
def _co_attention_backward(
    d_long_output: Tensor, d_short_output: Tensor,
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_lengths: Tensor | None, results: list[Tensor], softmax: bool,
) -> list[Tensor]:  # fmt: skip
    from fastdims_kernels import co_attention as kernels

    sides = (long, long_weight, long_bias, long_lengths, short, short_weight, short_lengths)
    return kernels.backward(d_long_output, d_short_output, *sides, results, softmax)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, _, short_lengths, ctx.softmax = inputs
    ctx.save_for_backward(*tensors, short_lengths, *output)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    inputs, results = saved[:7], list(saved[7:])
    d_outputs = [torch.zeros_like(results[i]) if upstream[i] is None else upstream[i] for i in range(2)]
    gradients = _co_attention_backward(*d_outputs, *inputs, results, ctx.softmax)  # type: ignore[call-arg, arg-type]
    return *gradients[:3], None, *gradients[3:], None, None


torch.library.register_autograd(_co_attention, _backward, setup_context=_save)  # type: ignore[arg-type]


def _trial(draw: Draw, *, width: int, softmax: bool, long: int = 64, short: int = 2) -> Callable[[], Any]:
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
        text_lengths=draw.lengths(rows, words),
        video_lengths=draw.lengths(rows, segments),
        normalize="softmax" if softmax else "none",
    )


_KERNEL = Kernel("co-attention kernel", _trial)
