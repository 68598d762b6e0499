"""The pointer loss's two passes over the vocabulary in PyTorch, a tile of logits z = W h + b at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdims.ops.activations import exp_
from fastdims.ops.linear import linear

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
    lse.zero_()
    if mean_weight is not None:
        mean_weight.zero_()
    for index in _row_tiles(counted):
        tile_rows = rows[index]
        running_max = torch.full_like(lse[index, None], torch.finfo(lse.dtype).min)
        total, weighted = torch.zeros_like(running_max), torch.zeros_like(tile_rows, dtype=lse.dtype)
        for words in _word_tiles(weight, tile_rows):
            logits = linear(tile_rows, weight[words]).to(lse.dtype)
            if bias is not None:
                logits += bias[words]
            earlier, running_max = running_max, running_max.maximum(logits.amax(1, keepdim=True))
            rescale, exponentials = (earlier - running_max).exp_(), exp_(logits.sub_(running_max))
            total = exponentials.sum(1, keepdim=True).addcmul_(total, rescale)
            if mean_weight is not None:
                weighted.mul_(rescale).add_(linear(exponentials.to(weight.dtype), weight[words].T))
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
    lse, tiles = lse.where(counted, math.inf), _row_tiles(counted)
    bias_sums.zero_()
    if not tiles:
        weight_sums.zero_()
    for number, index in enumerate(tiles):
        tile_rows, tile_lse, tile_scale = rows[index], lse[index], scale[index]
        scaled = (tile_rows * tile_scale[:, None]).to(rows.dtype)
        for words in _word_tiles(weight, tile_rows):
            logits = linear(weight[words], tile_rows).to(lse.dtype)  # [words, rows], as the sums need them
            if bias is not None:
                logits += bias[words, None]
            softmax = exp_(logits.sub_(tile_lse))
            bias_sums[words].addmv_(softmax, tile_scale)
            sums = linear(softmax.to(rows.dtype), scaled.T)
            weight_sums[words] = sums if number == 0 else sums + weight_sums[words]


def _row_tiles(counted: Tensor) -> Sequence[Tensor | slice]:
    """Only the CPU leaves out the rows that do not count: a GPU would have to be waited for."""
    tiles = _slices(len(counted), _TILE_ROWS)
    if not counted.is_cpu:
        return tiles
    indices = counted.nonzero().flatten()
    return [indices[tile] for tile in tiles if tile.start < len(indices)]


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _word_tiles(weight: Tensor, rows: Tensor) -> list[slice]:
    logits_at_once = _TILE_LOGITS_ON_CPU if rows.is_cpu else _TILE_LOGITS_ON_GPU
    return _slices(len(weight), logits_at_once // max(len(rows), 64) // 256 * 256)
