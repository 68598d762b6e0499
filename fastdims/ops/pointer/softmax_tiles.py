"""The pointer loss's two passes over the vocabulary in PyTorch, a tile of logits z = W h + b at a time.

Rows that do not count are computed too: a GPU would have to be waited for to leave them out.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_TILE_ROWS = 4096
_TILE_LOGITS_ON_CPU, _TILE_LOGITS_ON_GPU = 1 << 20, 1 << 25  # one has a cache, the other wants few launches


def log_sum_exp(
    *,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counted: Tensor,
    lse: Tensor,
    mean_weight: Tensor | None,
) -> None:
    """Fills lse [N] with logsumexp(z) and mean_weight [N, D] with softmax(z) W; 0 where not `counted` [N]."""
    for index in _slices(len(rows), _TILE_ROWS):
        running_max = torch.full_like(lse[index, None], torch.finfo(lse.dtype).min)
        total, weighted = torch.zeros_like(running_max), torch.zeros_like(rows[index], dtype=lse.dtype)
        for words, logits in _logit_tiles(rows[index], weight, bias, lse.dtype):
            earlier, running_max = running_max, running_max.maximum(logits.amax(1, keepdim=True))
            rescale, exponentials = (earlier - running_max).exp_(), logits.sub_(running_max).exp_()
            total = exponentials.sum(1, keepdim=True).addcmul_(total, rescale)
            if mean_weight is not None:
                weighted.mul_(rescale).add_(exponentials.to(weight.dtype) @ weight[words])
        lse[index] = (running_max + total.log())[:, 0].where(counted[index], 0)
        if mean_weight is not None:
            mean_weight[index] = weighted.div_(total).where(counted[index, None], 0)


def sum_softmax(
    *,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counted: Tensor,
    lse: Tensor,
    scale: Tensor,
    weight_sums: Tensor,
    bias_sums: Tensor,
) -> None:
    """Fills the sums over rows of scale * softmax(z), times h and times 1. Uncounted rows must be finite."""
    weight_sums.zero_()
    bias_sums.zero_()
    lse = lse.where(counted, math.inf)
    for index in _slices(len(rows), _TILE_ROWS):
        scaled = (rows[index] * scale[index, None]).to(rows.dtype)
        for words, logits in _logit_tiles(rows[index], weight, bias, lse.dtype):
            softmax = logits.sub_(lse[index, None]).exp_()
            bias_sums[words].addmv_(softmax.T, scale[index])
            weight_sums[words].add_(softmax.to(rows.dtype).T @ scaled)


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _logit_tiles(
    rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor]]:
    logits_at_once = _TILE_LOGITS_ON_CPU if rows.is_cpu else _TILE_LOGITS_ON_GPU
    for words in _slices(len(weight), logits_at_once // max(len(rows), 64) // 256 * 256):
        products = rows @ weight[words].T
        yield words, products.to(dtype) if bias is None else products + bias[words].to(dtype)
