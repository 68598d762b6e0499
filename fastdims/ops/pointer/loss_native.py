"""The pointer loss by the CPU kernels. See `fastdims.ops.pointer.loss` for the algebra.

The gradient of a sum or a mean is known beforehand but for one factor. For those, the forward pass takes the
vocabulary's gradient too, a few rows at a time, and each logit is computed once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdims import native
from fastdims.ops.dispatch import custom_op, register_gradient
from fastdims.ops.pointer.arguments import largest_slope


class _Terms(NamedTuple):
    """The loss and logsumexp(z) [B, T], and what the gradient needs. What is not needed is empty."""

    loss: Tensor
    lse: Tensor
    generated_share: Tensor
    copy_factor: Tensor
    mean_weight: Tensor
    early_d_weight: Tensor
    early_d_bias: Tensor


class _Gradients(NamedTuple):
    hidden: Tensor
    gate_logit: Tensor
    attention: Tensor
    weight: Tensor
    bias: Tensor
    upstream: Tensor
    """The factor that the early gradients lack."""


def native_pointer_loss(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    row_gradient: bool,
    impossible_loss: float,
    is_summed: bool,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    """The loss and logsumexp(z) [B, T]. `is_summed` promises that all rows get the same gradient."""
    is_early = is_summed and torch.is_grad_enabled() and weight.requires_grad
    loss, lse, *_ = _native_pointer_loss(
        hidden=hidden,
        weight=weight,
        bias=bias,
        gate_logit=gate_logit,
        attention=attention,
        source_ids=source_ids,
        target=target,
        ignore_index=ignore_index,
        impossible_loss=impossible_loss,
        row_gradient=row_gradient,
        early_smoothing=float(label_smoothing) if is_early else None,
    )
    return loss, lse


def _empty_terms(hidden: Tensor, weight: Tensor, row_gradient: bool, early_smoothing: float | None) -> _Terms:
    targets, words = hidden.shape[:2], 0 if early_smoothing is None else weight.shape[0]
    return _Terms(
        loss=hidden.new_empty(targets),
        lse=hidden.new_empty(targets),
        generated_share=hidden.new_empty(targets),
        copy_factor=hidden.new_empty(targets),
        mean_weight=hidden.new_empty(hidden.shape if row_gradient else (0,)),
        early_d_weight=weight.new_empty(words, weight.shape[1]),
        early_d_bias=weight.new_empty(words),
    )


@custom_op(_empty_terms)
def _native_pointer_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    impossible_loss: float,
    row_gradient: bool,
    early_smoothing: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the `_Terms`. `early_smoothing` asks for the early gradients, with that label smoothing."""
    terms = _empty_terms(hidden, weight, row_gradient, early_smoothing)
    native.call(
        "pointer_loss_forward",
        hidden=hidden, weight=weight, bias=bias, gate_logit=gate_logit, attention=attention,
        source_ids=source_ids, target=target, ignore_index=ignore_index, impossible_loss=impossible_loss,
        largest_copy_factor=largest_slope(attention), smoothing=early_smoothing or 0.0,
        loss=terms.loss, lse=terms.lse, generated_share=terms.generated_share, copy_factor=terms.copy_factor,
        mean_weight=terms.mean_weight if row_gradient else None,
        d_weight=None if early_smoothing is None else terms.early_d_weight, d_bias=terms.early_d_bias,
    )  # fmt: skip
    return terms


def _empty_gradients(
    hidden: Tensor, weight: Tensor, source_ids: Tensor, row_gradient: bool, vocabulary_gradient: bool
) -> _Gradients:
    targets, words = hidden.shape[:2], weight.shape[0] if vocabulary_gradient else 0
    return _Gradients(
        hidden=hidden.new_empty(hidden.shape if row_gradient else (0,)),
        gate_logit=hidden.new_empty(targets),
        attention=hidden.new_empty(*targets, source_ids.shape[1]),
        weight=weight.new_empty(words, weight.shape[1]),
        bias=weight.new_empty(words),
        upstream=hidden.new_empty(()),
    )


@custom_op(_empty_gradients)
def _native_pointer_loss_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor,
    d_loss: Tensor | None,
    d_lse: Tensor | None,
    row_gradient: bool,
    vocabulary_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    d = _empty_gradients(hidden, weight, source_ids, row_gradient, vocabulary_gradient)
    native.call(
        "pointer_loss_backward",
        hidden=hidden, weight=weight, bias=bias, gate_logit=gate_logit, source_ids=source_ids, target=target,
        ignore_index=ignore_index, generated_share=generated_share, copy_factor=copy_factor,
        mean_weight=mean_weight if row_gradient else None, d_loss=d_loss, d_lse=d_lse,
        d_hidden=d.hidden, d_gate_logit=d.gate_logit, d_attention=d.attention,
        d_weight=d.weight if vocabulary_gradient else None, d_bias=d.bias, upstream=d.upstream,
    )  # fmt: skip
    return d


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    row_gradient: bool,
    early_smoothing: float | None,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor,
    early_d_weight: Tensor,
    early_d_bias: Tensor,
    d_loss: Tensor | None,
    d_lse: Tensor | None,
    needs_weight: bool,
    needs_bias: bool,
) -> dict[str, Tensor]:
    outputs = _native_pointer_loss_backward(
        hidden=hidden, weight=weight, bias=bias, gate_logit=gate_logit, source_ids=source_ids, target=target,
        ignore_index=ignore_index, generated_share=generated_share, copy_factor=copy_factor,
        mean_weight=mean_weight, d_loss=d_loss, d_lse=d_lse, row_gradient=row_gradient,
        vocabulary_gradient=early_smoothing is None and (needs_weight or needs_bias),
    )  # fmt: skip
    d = _Gradients._make(outputs)
    if early_smoothing is None:
        return d._asdict()
    has_value = type(d.upstream) is Tensor  # a compiler traces with subclasses, which have none
    d_weight = early_d_weight if has_value and d.upstream.item() == 1 else early_d_weight * d.upstream
    return d._replace(weight=d_weight, bias=early_d_bias * d.upstream)._asdict()


register_gradient(_native_pointer_loss, _gradients, outputs=_Terms._fields)
