"""The pointer-generator's loss (See et al., 2017), with no [B, T, V] tensor.

With z = W h + b, p = sigmoid(gate) and c the attention on the target's positions in the source,

    -log P(y) = -logaddexp(log p + z_y - logsumexp(z), log(1 - p) + log c).

One pass over the vocabulary finds logsumexp(z) and softmax(z) W, as flash attention would with W for keys and
values. With r the share of P(y) that is generated, the gradients are r (softmax(z) - onehot(y)) for z, p - r
for the gate and -(1 - p) / P(y) for c. A second pass gives that of W. Rows too wide to stay on
chip leave softmax(z) W to that second pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastdims.ops import plain
from fastdims.ops.dispatch import (
    accumulator_type,
    autocast_inputs,
    custom_op,
    is_exporting,
    register_gradient,
    runs_natively,
)
from fastdims.ops.masks import length_mask
from fastdims.ops.pointer import loss_torch
from fastdims.ops.pointer.arguments import (
    check_pointer_arguments,
    draw_pointer,
    largest_slope,
    pointer_widths,
)
from fastdims.ops.pointer.loss_native import native_pointer_loss
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

IMPOSSIBLE_LOSS = 100.0
"""The loss of a target that can be neither generated nor copied."""

_WIDEST_RESIDENT_ROW_BYTES = 1024  # a tile of wider rows does not fit in shared memory
_WIDEST_KERNEL_ROW = 8192  # a program holds one row in registers


class _Terms(NamedTuple):
    """The loss [B, T], and what its gradient needs. All are 0 on ignored rows."""

    loss: Tensor
    lse: Tensor
    """logsumexp(z)."""
    generated_share: Tensor
    """r."""
    copy_factor: Tensor
    """(1 - p) / P(y)."""
    mean_weight: Tensor
    """softmax(z) W [B, T, D], or empty."""
    slots: Tensor
    """With `row_count`, how the kernels pack the rows. Empty on the PyTorch path."""
    row_count: Tensor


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
    """The negative log-likelihood of `target` under a mixture of generating and copying.

    A target of probability 0 costs `IMPOSSIBLE_LOSS` and gives no gradient. The mean of no targets is 0.

    Args:
        hidden: [B, T, D], the decoder's output.
        weight: [V, D], the projection onto the vocabulary.
        bias: [V], or None.
        gate_logit: [B, T]. Its sigmoid is the probability of generating.
        attention: [B, T, S], zero on padding.
        source_ids: [B, S]. Ids from V up are words that only the source has.
        target: [B, T], in the same ids.
        ignore_index: Targets of this id count for nothing, and cost no arithmetic.
        reduction: "mean" over the targets that count, "sum", or "none".
        label_smoothing: The share of the loss that goes to the mean of -log softmax(z) over the vocabulary,
            as in `F.cross_entropy`. The copied part is not smoothed.

    Returns:
        A scalar, or [B, T] with "none", in fp32 or wider.

    Example:
        >>> hidden, weight, ids = torch.randn(2, 4, 16), torch.randn(100, 16), torch.randint(100, (2, 9))
        >>> gate_logit, attention = torch.randn(2, 4), torch.randn(2, 4, 9).softmax(2)
        >>> loss = pointer_generator_loss(hidden, weight, None, gate_logit, attention, ids, target=ids[:, :4])
    """
    check = check_pointer_arguments(hidden, weight, bias, gate_logit, attention, source_ids)
    check.integer("target", target, "B T")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")

    if is_exporting():
        return plain.pointer_generator_loss(
            hidden=hidden,
            weight=weight,
            bias=bias,
            gate_logit=gate_logit,
            attention=attention,
            source_ids=source_ids,
            target=target,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            impossible_loss=IMPOSSIBLE_LOSS,
        )
    hidden, weight = autocast_inputs(hidden, weight)
    arguments: dict[str, Any] = {
        "hidden": hidden,
        "weight": weight,
        "bias": bias,
        "gate_logit": gate_logit,
        "attention": attention,
        "source_ids": source_ids,
        "target": target,
        "ignore_index": ignore_index,
        "row_gradient": torch.is_grad_enabled() and hidden.requires_grad,
    }
    if runs_natively(hidden):
        loss, lse = native_pointer_loss(
            **arguments,
            impossible_loss=IMPOSSIBLE_LOSS,
            is_summed=reduction != "none",
            label_smoothing=label_smoothing,
        )
    else:
        switches = {"row_gradient": arguments["row_gradient"], "smoothed": label_smoothing > 0}
        counts = {"rows": target.shape[0], "steps": target.shape[1]}
        fits_on_chip = hidden.shape[2] <= _WIDEST_KERNEL_ROW
        kernel = fits_on_chip and _KERNEL.runs(hidden, pointer_widths(weight, bias) | switches, counts)
        loss, lse, *_ = _pointer_loss(**arguments, kernel=kernel)
    if label_smoothing:
        mean_logit = (hidden * weight.mean(0, dtype=loss.dtype)).sum(2)
        mean_logit = mean_logit if bias is None else mean_logit + bias.mean(dtype=loss.dtype)
        loss = loss.lerp((lse - mean_logit).where(target != ignore_index, 0), label_smoothing)
    if reduction == "mean":
        return loss.sum() / (target != ignore_index).sum().clamp(min=1)
    return loss.sum() if reduction == "sum" else loss


def _is_wide(hidden: Tensor) -> bool:
    return hidden.shape[2] * hidden.element_size() > _WIDEST_RESIDENT_ROW_BYTES


def _allocate_forward(hidden: Tensor, row_gradient: bool, kernel: bool) -> _Terms:
    targets, dtype = hidden.shape[:2], accumulator_type(hidden)
    has_mean = row_gradient and not (kernel and _is_wide(hidden))
    return _Terms(
        loss=hidden.new_empty(targets, dtype=dtype),
        lse=hidden.new_empty(targets, dtype=dtype),
        generated_share=hidden.new_empty(targets, dtype=dtype),
        copy_factor=hidden.new_empty(targets, dtype=dtype),
        mean_weight=hidden.new_empty(hidden.shape if has_mean else (0,), dtype=dtype),
        slots=hidden.new_empty(targets if kernel else (0,), dtype=torch.int32),
        row_count=hidden.new_empty(1 if kernel else 0, dtype=torch.int32),
    )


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
    row_gradient: bool,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the `_Terms`."""
    terms = _allocate_forward(hidden, row_gradient, kernel)
    fill: Callable[..., None] = loss_torch.forward
    if kernel:
        from fastdims_kernels.pointer.loss import forward

        fill = partial(forward, slots=terms.slots, count=terms.row_count, is_wide=_is_wide(hidden))
    fill(
        hidden=hidden,
        weight=weight,
        bias=bias,
        gate_logit=gate_logit,
        attention=attention,
        source_ids=source_ids,
        target=target,
        loss=terms.loss,
        lse=terms.lse,
        generated_share=terms.generated_share,
        copy_factor=terms.copy_factor,
        mean_weight=terms.mean_weight if terms.mean_weight.numel() else None,
        ignore_index=ignore_index,
        impossible_loss=IMPOSSIBLE_LOSS,
        largest_copy_factor=largest_slope(attention),
    )
    return terms


def _allocate_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    row_gradient: bool,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    words = weight.shape[0] if needs_weight or needs_bias else 0
    return (
        hidden.new_empty(hidden.shape if row_gradient else (0,)),
        weight.new_empty(words, weight.shape[1]),
        (weight if bias is None else bias).new_empty(words),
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
    lse: Tensor,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor,
    slots: Tensor,
    row_count: Tensor,
    d_loss: Tensor | None,
    d_lse: Tensor | None,
    ignore_index: int,
    row_gradient: bool,
    needs_weight: bool,
    needs_bias: bool,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    d_hidden, d_weight, d_bias, d_gate, d_attention = _allocate_backward(
        hidden, weight, bias, gate_logit, attention, row_gradient, needs_weight, needs_bias
    )
    fill: Callable[..., None] = partial(loss_torch.backward, ignore_index=ignore_index)
    if kernel:
        from fastdims_kernels.pointer.loss_backward import backward

        fill = partial(backward, slots=slots, count=row_count, is_wide=_is_wide(hidden))
    fill(
        hidden=hidden,
        weight=weight,
        bias=bias,
        gate_logit=gate_logit,
        source_ids=source_ids,
        target=target,
        lse=lse,
        generated_share=generated_share,
        copy_factor=copy_factor,
        mean_weight=mean_weight if mean_weight.numel() else None,
        d_loss=torch.zeros_like(lse) if d_loss is None else d_loss,
        d_lse=d_lse,
        d_hidden=d_hidden if row_gradient else None,
        d_weight=d_weight if needs_weight or needs_bias else None,
        d_bias=d_bias,
        d_gate=d_gate,
        d_attention=d_attention,
    )
    return d_hidden, d_weight, d_bias, d_gate, d_attention


register_gradient(
    _pointer_loss,
    _pointer_loss_backward,
    outputs=_Terms._fields,
    gradients=("hidden", "weight", "bias", "gate_logit", "attention"),
)


def _trial(
    draw: Draw,
    *,
    rows: int = 16,
    steps: int = 32,
    row_gradient: bool = True,
    smoothed: bool = False,
    **widths: Any,
) -> Callable[[], Any]:
    arguments = draw_pointer(draw, rows=rows, steps=steps, **widths)
    if not row_gradient:
        arguments["hidden"] = arguments["hidden"].detach()
    copied = arguments["source_ids"].gather(1, draw.ids(rows, steps, below=100))
    target = copied.where(
        draw.ids(rows, steps, below=2) == 0, draw.ids(rows, steps, below=widths["vocabulary"])
    )
    target = target.where(length_mask(draw.lengths(rows, steps), steps), -100)
    return partial(
        pointer_generator_loss,
        **arguments,
        target=target,
        reduction="none",
        label_smoothing=0.1 if smoothed else 0.0,
    )


_KERNEL = Kernel("pointer loss kernel", _trial, timed=True)
