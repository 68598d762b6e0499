"""The pointer-generator's loss (See et al., 2017), with no [B, T, V] tensor.

With z = W h + b, p = sigmoid(gate) and c the attention on the target's places in the source,

    -log P(y) = -logaddexp(log p + z_y - logsumexp(z), log(1 - p) + log c).

One pass over the vocabulary finds logsumexp(z) and softmax(z) W, as flash attention would with W for keys and
values. With r the share of P(y) that is generated, the gradients are r (softmax(z) - onehot(y)) for z, p - r
for the gate and -(1 - p) / P(y) for c. A second pass gives that of W.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.masks import length_mask
from fastdims.ops.pointer.arguments import (
    check_pointer_arguments,
    draw_pointer,
    largest_slope,
    pointer_widths,
)
from fastdims.ops.pointer.softmax_tiles import normalize, row_tiles, sum_softmax
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

IMPOSSIBLE_LOSS = 100.0
"""The loss of a target that can be neither generated nor copied."""

_WIDEST_KERNEL_ROW_BYTES = 1024  # wider tiles do not fit in shared memory, and cuBLAS takes over


def pointer_generator_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of `target`, in fp32 or wider.

    hidden [B, T, D], weight [V, D], bias [V], gate_logit [B, T], attention [B, T, S] (zero on padding),
    source_ids [B, S], target [B, T]. Ids from V up are source-only words. A target of probability 0 costs
    `IMPOSSIBLE_LOSS` and gives no gradient. `label_smoothing` moves that share of the loss to the mean of
    -log softmax(z) over the vocabulary, as in `F.cross_entropy`. The mean of no targets is 0.
    """
    check = check_pointer_arguments(hidden, weight, bias, gate_logit, attention, source_ids)
    check.integer("target", target, "B T")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")

    hidden, weight = autocast_inputs(hidden, weight)
    fits_on_chip = hidden.shape[2] * hidden.element_size() <= _WIDEST_KERNEL_ROW_BYTES
    counts = {"rows": target.shape[0], "steps": target.shape[1]}
    kernel = fits_on_chip and _KERNEL.runs(hidden, pointer_widths(weight, bias), counts)
    training = torch.is_grad_enabled() and hidden.requires_grad
    inputs = (hidden, weight, bias, gate_logit, attention, source_ids, target)
    loss, normalizer, *_ = _pointer_loss(*inputs, ignore_index, training, kernel)
    if label_smoothing:
        mean_logit = (hidden * weight.mean(0, dtype=loss.dtype)).sum(2)
        mean_logit = mean_logit if bias is None else mean_logit + bias.mean(dtype=loss.dtype)
        loss = loss.lerp((normalizer - mean_logit).where(target != ignore_index, 0), label_smoothing)
    if reduction == "mean":
        return loss.sum() / (target != ignore_index).sum().clamp(min=1)
    return loss.sum() if reduction == "sum" else loss


def coverage_loss(attention: Tensor) -> Tensor:
    """[B, T] from attention [B, T, S]: how much of each step's attention falls where earlier steps looked."""
    Arguments().floating("attention", attention, "B T S")
    coverage = F.pad(attention.cumsum(1), (0, 0, 1, 0))[:, :-1]
    return attention.minimum(coverage).sum(2)


def _allocate_forward(hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    training, dtype = arguments[-2], accumulator_type(hidden)
    per_target = [hidden.new_empty(hidden.shape[:2], dtype=dtype) for _ in range(4)]
    return *per_target, hidden.new_empty(hidden.shape if training else (0,), dtype=dtype)


@custom_op(_allocate_forward)
def _pointer_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    training: bool,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, logsumexp(z), r, (1 - p) / P(y), and for training softmax(z) W. All are 0 where ignored."""
    outputs: Any = _allocate_forward(hidden, training, kernel)
    if kernel:
        from fastdims_kernels.pointer import loss as pointer_loss

        inputs = (hidden, weight, bias, gate_logit, attention, source_ids, target)
        pointer_loss.forward(*inputs, *outputs, ignore_index, IMPOSSIBLE_LOSS, largest_slope(attention))
        return outputs

    normalizer, expected = outputs[1].zero_(), outputs[4].zero_()
    counted, rows = target != ignore_index, hidden.flatten(0, 1)
    for index in row_tiles(counted):
        normalizer.view(-1)[index], mean_row = normalize(rows[index], weight, bias, training)
        if training:
            expected.flatten(0, 1)[index] = mean_row

    dtype = normalizer.dtype
    word = target.clamp(0, weight.shape[0] - 1)
    logit = (hidden.to(dtype) * weight[word]).sum(2) + (0 if bias is None else bias[word].to(dtype))
    gate = gate_logit.to(dtype)
    generated = (F.logsigmoid(gate) + logit - normalizer).where(word == target, -math.inf)
    mass = attention.where(_matches(source_ids, target), 0).sum(2, dtype=dtype)
    log_probability = generated.logaddexp(F.logsigmoid(-gate) + mass.log())
    possible = counted & (log_probability != -math.inf)
    loss = (-log_probability).where(possible, counted * IMPOSSIBLE_LOSS)
    share = (generated - log_probability).exp().where(possible, 0)
    slope = (
        (F.logsigmoid(-gate) - log_probability).exp().clamp(max=largest_slope(attention)).where(possible, 0)
    )
    return loss.contiguous(), normalizer, share.contiguous(), slope.contiguous(), expected


def _matches(source_ids: Tensor, target: Tensor) -> Tensor:
    return (source_ids[:, None] == target[:, :, None]) & (source_ids >= 0)[:, None]


def _allocate_backward(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, gate_logit, attention = arguments[:5]
    row_gradient, word_gradient = arguments[-3:-1]
    return (
        hidden.new_empty(hidden.shape if row_gradient else (0,)),
        weight.new_empty(weight.shape if word_gradient else (0,)),
        (weight if bias is None else bias).new_empty(weight.shape[0] if word_gradient else 0),
        gate_logit.new_empty(gate_logit.shape),
        attention.new_empty(attention.shape),
    )


@custom_op(_allocate_backward)
def _pointer_loss_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    normalizer: Tensor,
    share: Tensor,
    slope: Tensor,
    expected: Tensor,
    d_loss: Tensor,
    d_normalizer: Tensor | None,
    ignore_index: int,
    row_gradient: bool,
    word_gradient: bool,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = (hidden, weight, bias, gate_logit, attention)
    gradients: Any = _allocate_backward(*inputs, row_gradient, word_gradient, kernel)
    if kernel:
        from fastdims_kernels.pointer import loss_backward as pointer_loss_backward

        saved = (source_ids, target, normalizer, share, slope, expected)
        pointer_loss_backward.backward(*inputs[:4], *saved, d_loss, d_normalizer, *gradients, ignore_index)
        return gradients

    d_hidden, d_weight, d_bias, d_gate, d_attention = gradients
    counted, word = target != ignore_index, target.clamp(0, weight.shape[0] - 1)
    d_loss = d_loss.where(counted, 0)
    on_target = d_loss * share
    on_softmax = on_target if d_normalizer is None else on_target + d_normalizer.where(counted, 0)
    possible = (share != 0) | (slope != 0)
    d_gate.copy_((d_loss * (gate_logit.to(share.dtype).sigmoid() - share)).where(possible, 0))
    d_attention.copy_((-d_loss * slope)[:, :, None].where(_matches(source_ids, target), 0))
    if row_gradient:
        d_rows = on_softmax[:, :, None] * expected - on_target[:, :, None] * weight[word]
        d_hidden.copy_(d_rows.where(counted[:, :, None], 0))
    if word_gradient:
        rows = hidden.where(counted[:, :, None], 0).flatten(0, 1)
        sums = [d.to(share.dtype) for d in (d_weight, d_bias)]
        normalizer = normalizer.where(counted, math.inf).flatten()
        sum_softmax(rows, weight, bias, normalizer, on_softmax.flatten(), counted, *sums)
        sums[0].index_add_(0, word.flatten(), on_target.reshape(-1, 1) * rows, alpha=-1)
        sums[1].index_add_(0, word.flatten(), on_target.flatten(), alpha=-1)
        d_weight.copy_(sums[0])
        d_bias.copy_(sums[1])
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.ignore_index, ctx.training, ctx.kernel = inputs[7:]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_loss: Tensor | None, d_normalizer: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    d_loss = torch.zeros_like(saved[7]) if d_loss is None else d_loss
    options = (ctx.ignore_index, ctx.training, wanted[1] or wanted[2], ctx.kernel)
    gradients = _pointer_loss_backward(*saved, d_loss, d_normalizer, *options)
    return *(d if needed else None for d, needed in zip(gradients, wanted, strict=False)), *[None] * 5


torch.library.register_autograd(_pointer_loss, _backward, setup_context=_save)


def _trial(draw: Draw, *, rows: int = 16, steps: int = 32, **widths: Any) -> Callable[[], Any]:
    arguments = draw_pointer(draw, rows=rows, steps=steps, **widths)
    copied = arguments["source_ids"].gather(1, draw.ids(rows, steps, below=100))
    target = copied.where(
        draw.ids(rows, steps, below=2) == 0, draw.ids(rows, steps, below=widths["vocabulary"])
    )
    target = target.where(length_mask(draw.lengths(rows, steps), steps), -100)
    return partial(pointer_generator_loss, **arguments, target=target, reduction="none")


_KERNEL = Kernel("pointer loss kernel", _trial, timed=True)
