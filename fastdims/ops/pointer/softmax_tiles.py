"""The pointer loss's two passes over the vocabulary in PyTorch, a tile of logits at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.products import project

_LOG2_E = math.log2(math.e)


def _tile_shape(tensor: Tensor) -> tuple[int, int]:
    """Rows and words of a tile of logits: a CPU keeps it in cache, and a GPU wants few launches."""
    return (512, 2048) if tensor.is_cpu else (4096, 8192)


def row_tiles(counted: Tensor) -> Iterator[Tensor | slice]:
    """Only the CPU skips ignored rows: a GPU would have to be waited for to count them."""
    height = _tile_shape(counted)[0]
    if not counted.is_cpu:
        yield from (slice(start, start + height) for start in range(0, counted.numel(), height))
    elif len(index := counted.flatten().nonzero()[:, 0]):
        yield from index.tensor_split(math.ceil(len(index) / height))


def _word_tiles(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's words, weights, and biases in base 2, where the exponential is three times as fast."""
    width = math.prod(_tile_shape(weight)) // max(len(rows), 64) // 256 * 256
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    bias = bias.to(accumulator_type(weight)) * _LOG2_E
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        yield words, weight[words], bias[words]


def _base2_logits(left: Tensor, right: Tensor, column_bias: Tensor, row_bias: Tensor | None = None) -> Tensor:
    """Full-precision `left` comes scaled by log2(e) already; half types would round twice."""
    if left.dtype == column_bias.dtype:
        logits = project(left, right, column_bias)
    else:
        logits = column_bias.add(project(left, right), alpha=_LOG2_E)
    return logits if row_bias is None else logits.add_(row_bias[:, None])


def _in_base2(rows: Tensor) -> Tensor:
    return rows * _LOG2_E if rows.dtype == accumulator_type(rows) else rows


def log_sum_exp(rows: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> tuple[Tensor, Tensor]:
    """logsumexp(z) and softmax(z) W, with a running maximum."""
    dtype, rows = accumulator_type(rows), _in_base2(rows)
    running_max = rows.new_full((len(rows), 1), torch.finfo(dtype).min, dtype=dtype)
    total, mean_weight = torch.zeros_like(running_max), rows.new_zeros(rows.shape, dtype=dtype)
    for _, tile, tile_bias in _word_tiles(weight, bias, rows):
        logits = _base2_logits(rows, tile, tile_bias)
        earlier, running_max = running_max, running_max.maximum(logits.amax(1, keepdim=True))
        rescale, exponentials = (earlier - running_max).exp2_(), logits.sub_(running_max).exp2_()
        total = exponentials.sum(1, keepdim=True).addcmul_(total, rescale)
        if training:
            mean_weight.mul_(rescale).add_(project(exponentials.to(tile.dtype), tile.T))
    return (running_max / _LOG2_E + total.log())[:, 0], mean_weight.div_(total)


def sum_softmax(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lse: Tensor,
    scale: Tensor,
    counted: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
) -> None:
    """Fill d_weight and d_bias with the sums over rows of scale * softmax(z) times h and times 1."""
    d_bias.zero_()
    first = True
    for index in row_tiles(counted):
        # The rows are this product's columns, which it wants in whole vectors.
        spare = -len(scale[index]) % 16
        tile_rows, tile_scale = F.pad(rows[index], (0, 0, 0, spare)), F.pad(scale[index], (0, spare))
        offset = F.pad(-_LOG2_E * lse[index], (0, spare), value=-math.inf)
        scaled, tile_rows = (tile_rows * tile_scale[:, None]).to(rows.dtype), _in_base2(tile_rows)
        for words, tile, tile_bias in _word_tiles(weight, bias, tile_rows):
            softmax = _base2_logits(tile, tile_rows, offset, tile_bias).exp2_()
            d_bias[words].addmv_(softmax, tile_scale)
            d_tile = project(softmax.to(rows.dtype), scaled.T)
            (d_weight[words].copy_ if first else d_weight[words].add_)(d_tile)
        first = False
    if first:
        d_weight.zero_()
