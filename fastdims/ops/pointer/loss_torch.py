"""The pointer loss and its gradient in PyTorch, around the passes over the vocabulary.

See `fastdims.ops.pointer.loss` for the algebra.
"""

import math

from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.pointer import softmax_tiles


def forward(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    loss: Tensor,
    lse: Tensor,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor | None,
    ignore_index: int,
    impossible_loss: float,
    largest_copy_factor: float,
) -> None:
    """Fills the tensors from `loss` to `mean_weight`."""
    dtype, counted, word = lse.dtype, target != ignore_index, target.clamp(0, weight.shape[0] - 1)
    logit = (hidden.to(dtype) * weight[word]).sum(2) + (0 if bias is None else bias[word].to(dtype))
    log_generating, log_copying = F.logsigmoid(gate_logit.to(dtype)), F.logsigmoid(-gate_logit.to(dtype))
    unnormalized = (log_generating + logit).where(word == target, -math.inf)
    copied = log_copying + attention.where(_matches(source_ids, target), 0).sum(2, dtype=dtype).log()

    softmax_tiles.log_sum_exp(
        rows=hidden.flatten(0, 1),
        weight=weight,
        bias=bias,
        counted=counted.flatten(),
        lse=lse.view(-1),
        mean_weight=None if mean_weight is None else mean_weight.flatten(0, 1),
    )
    generated = unnormalized - lse
    log_probability = generated.logaddexp(copied)
    possible = counted & (log_probability != -math.inf)
    loss.copy_((-log_probability).where(possible, counted * impossible_loss))
    generated_share.copy_((generated - log_probability).exp().where(possible, 0))
    copy_factor.copy_((log_copying - log_probability).exp().clamp(max=largest_copy_factor).where(possible, 0))


def backward(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    source_ids: Tensor,
    target: Tensor,
    lse: Tensor,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor | None,
    d_loss: Tensor,
    d_lse: Tensor | None,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor,
    d_gate: Tensor,
    d_attention: Tensor,
    ignore_index: int,
) -> None:
    """Fills the tensors from `d_hidden` to `d_attention`; `d_bias` only with `d_weight`."""
    counted, word = target != ignore_index, target.clamp(0, weight.shape[0] - 1)
    d_loss = d_loss.where(counted, 0)
    on_target = d_loss * generated_share
    on_softmax = on_target if d_lse is None else on_target + d_lse.where(counted, 0)
    possible = (generated_share != 0) | (copy_factor != 0)
    d_gate.copy_((d_loss * (gate_logit.to(lse.dtype).sigmoid() - generated_share)).where(possible, 0))
    d_attention.copy_((-d_loss * copy_factor)[:, :, None].where(_matches(source_ids, target), 0))
    if d_hidden is not None and mean_weight is not None:
        d_rows = on_softmax[:, :, None] * mean_weight - on_target[:, :, None] * weight[word]
        d_hidden.copy_(d_rows.where(counted[:, :, None], 0))
    if d_weight is not None:
        rows = hidden.where(counted[:, :, None], 0).flatten(0, 1)
        weight_sums, bias_sums = d_weight.to(lse.dtype), d_bias.to(lse.dtype)
        softmax_tiles.sum_softmax(
            rows=rows,
            weight=weight,
            bias=bias,
            counted=counted.flatten(),
            lse=lse.flatten(),
            scale=on_softmax.flatten(),
            weight_sums=weight_sums,
            bias_sums=bias_sums,
        )
        d_weight.copy_(weight_sums.index_add_(0, word.flatten(), on_target.reshape(-1, 1) * rows, alpha=-1))
        d_bias.copy_(bias_sums.index_add_(0, word.flatten(), on_target.flatten(), alpha=-1))


def _matches(source_ids: Tensor, target: Tensor) -> Tensor:
    return (source_ids[:, None] == target[:, :, None]) & (source_ids >= 0)[:, None]
