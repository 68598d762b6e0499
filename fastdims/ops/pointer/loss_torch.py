"""The pointer loss and its gradient in PyTorch. See `fastdims.ops.pointer.loss` for the algebra."""

import math

from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.pointer.softmax_tiles import log_sum_exp, row_tiles, sum_softmax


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
    lse.zero_()
    if mean_weight is not None:
        mean_weight.zero_()
    counted, rows = target != ignore_index, hidden.flatten(0, 1)
    for index in row_tiles(counted):
        lse.view(-1)[index], mean = log_sum_exp(rows[index], weight, bias, training=mean_weight is not None)
        if mean_weight is not None:
            mean_weight.flatten(0, 1)[index] = mean

    dtype = lse.dtype
    word = target.clamp(0, weight.shape[0] - 1)
    logit = (hidden.to(dtype) * weight[word]).sum(2) + (0 if bias is None else bias[word].to(dtype))
    log_generating, log_copying = F.logsigmoid(gate_logit.to(dtype)), F.logsigmoid(-gate_logit.to(dtype))
    generated = (log_generating + logit - lse).where(word == target, -math.inf)
    mass = attention.where(_matches(source_ids, target), 0).sum(2, dtype=dtype)
    log_probability = generated.logaddexp(log_copying + mass.log())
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
        sum_softmax(
            rows=rows,
            weight=weight,
            bias=bias,
            lse=lse.where(counted, math.inf).flatten(),
            scale=on_softmax.flatten(),
            counted=counted,
            d_weight=weight_sums,
            d_bias=bias_sums,
        )
        d_weight.copy_(weight_sums.index_add_(0, word.flatten(), on_target.reshape(-1, 1) * rows, alpha=-1))
        d_bias.copy_(bias_sums.index_add_(0, word.flatten(), on_target.flatten(), alpha=-1))


def _matches(source_ids: Tensor, target: Tensor) -> Tensor:
    return (source_ids[:, None] == target[:, :, None]) & (source_ids >= 0)[:, None]
