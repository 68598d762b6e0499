"""Multi-head self-attention with lengths, over packed queries, keys and values. Scores stay on chip."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import LOG2_E, dot_precision, maximum, tile_size


def attend(*, qkv: Tensor, lengths: Tensor | None, output: Tensor, lse: Tensor) -> None:
    """qkv [B * G, 3 D] fills output [B * G, D] and the base-2 log-sum-exp [B, heads, G]."""
    grid, plan = _plan(output, lse)
    _attend[grid](qkv=qkv, lengths=lengths, output=output, lse=lse, **plan)


def attend_backward(
    *, d_output: Tensor, qkv: Tensor, lengths: Tensor | None, output: Tensor, lse: Tensor
) -> Tensor:
    d_qkv = torch.empty_like(qkv)
    grid, plan = _plan(output, lse)
    _attend_backward[grid](
        d_output=d_output, qkv=qkv, lengths=lengths, output=output, lse=lse, d_qkv=d_qkv, **plan
    )
    return d_qkv


def _plan(output: Tensor, lse: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    batch, heads, count = lse.shape
    head = output.shape[1] // heads
    # The most rows that stay in registers. fp32 products, which have no tensor cores, need more of them.
    most = (4096 if output.element_size() == 2 else 1024) // tile_size(head)
    tile = tile_size(count, min(64, max(16, most)))
    return (batch * heads, triton.cdiv(count, tile)), {
        "count": count,
        "HEADS": heads,
        "HEAD": head,
        "SCALE": head**-0.5,
        "BLOCK_D": tile_size(head),
        "BLOCK_M": tile,
        "PRECISION": dot_precision(output),
        "num_warps": 1 if tile * tile_size(head) * output.element_size() <= 1024 else 4,
        "num_stages": 2,
    }


@triton.jit
def _locate(lengths, count, HEADS: tl.constexpr, HEAD: tl.constexpr):
    """This program's length, and where its head starts in a [B * G, D] and a [B * G, 3 D] matrix."""
    sample, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    length = count
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + sample), 0), count).to(tl.int32)
    start = sample * count * (HEADS * HEAD)
    return length, start + head * HEAD, 3 * start + head * HEAD


@triton.jit
def _load(head, rows, length, STRIDE: tl.constexpr, HEAD: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < length)[:, None] & (columns < HEAD)
    return tl.load(head + rows[:, None].to(tl.int64) * STRIDE + columns, mask, 0.0)


@triton.jit
def _store(head, rows, count, values, STRIDE: tl.constexpr, HEAD: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    mask = (rows < count)[:, None] & (columns < HEAD)
    tl.store(head + rows[:, None].to(tl.int64) * STRIDE + columns, values, mask)


@triton.jit(do_not_specialize=["count"])
def _attend(
    qkv, lengths, output, lse, count,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = HEADS * HEAD
    length, start, packed_start = _locate(lengths, count, HEADS, HEAD)
    qkv += packed_start
    own = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    query = _load(qkv, own, length, 3 * SIZE, HEAD, BLOCK_D)

    running_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, tl.where(tl.program_id(1) * BLOCK_M < length, length, 0), BLOCK_M):
        others = first + tl.arange(0, BLOCK_M)
        key = _load(qkv + SIZE, others, length, 3 * SIZE, HEAD, BLOCK_D)
        value = _load(qkv + 2 * SIZE, others, length, 3 * SIZE, HEAD, BLOCK_D)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (SCALE * LOG2_E)
        scores = tl.where((others < length)[None, :], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None], input_precision=PRECISION)
        running_max = new_max
    running_sum = maximum(running_sum, 1e-30)
    _store(output + start, own, count, total * (1.0 / running_sum)[:, None], SIZE, HEAD)
    tl.store(
        lse + tl.program_id(0).to(tl.int64) * count + own, running_max + tl.log2(running_sum), own < count
    )


@triton.jit
def _query_side(
    d_output, qkv, output, lse, rows, length, SIZE: tl.constexpr, HEAD: tl.constexpr, BLOCK_D: tl.constexpr
):
    upstream = _load(d_output, rows, length, SIZE, HEAD, BLOCK_D)
    result = _load(output, rows, length, SIZE, HEAD, BLOCK_D)
    # As in flash attention, delta is the mean gradient of a row's weights.
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    row_lse = tl.load(lse + rows, rows < length, float("inf"))  # so that padding has no weight
    return _load(qkv, rows, length, 3 * SIZE, HEAD, BLOCK_D), upstream, delta, row_lse


@triton.jit(do_not_specialize=["count"])
def _attend_backward(
    d_output, qkv, lengths, output, lse, d_qkv, count,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows, first as keys and values and then as queries, so it needs no atomics."""
    SIZE: tl.constexpr = HEADS * HEAD
    length, start, packed_start = _locate(lengths, count, HEADS, HEAD)
    d_output, output = d_output + start, output + start
    qkv, d_qkv = qkv + packed_start, d_qkv + packed_start
    lse += tl.program_id(0).to(tl.int64) * count
    own = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    end = tl.where(tl.program_id(1) * BLOCK_M < length, length, 0)

    key = _load(qkv + SIZE, own, length, 3 * SIZE, HEAD, BLOCK_D)
    value = _load(qkv + 2 * SIZE, own, length, 3 * SIZE, HEAD, BLOCK_D)
    d_key = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    d_value = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, end, BLOCK_M):
        query, upstream, delta, row_lse = _query_side(
            d_output, qkv, output, lse, first + tl.arange(0, BLOCK_M), length, SIZE, HEAD, BLOCK_D
        )
        scores = tl.dot(key, tl.trans(query), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.where((own < length)[:, None], tl.exp2(scores - row_lse[None, :]), 0.0)
        d_value = tl.dot(weights.to(key.dtype), upstream, d_value, input_precision=PRECISION)
        d_weights = tl.dot(value, tl.trans(upstream), input_precision=PRECISION)
        d_scores = weights * (d_weights - delta[None, :])
        d_key = tl.dot(d_scores.to(key.dtype), query, d_key, input_precision=PRECISION)
    _store(d_qkv + SIZE, own, count, d_key * SCALE, 3 * SIZE, HEAD)
    _store(d_qkv + 2 * SIZE, own, count, d_value, 3 * SIZE, HEAD)

    query, upstream, delta, row_lse = _query_side(
        d_output, qkv, output, lse, own, length, SIZE, HEAD, BLOCK_D
    )
    d_query = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, end, BLOCK_M):
        others = first + tl.arange(0, BLOCK_M)
        key = _load(qkv + SIZE, others, length, 3 * SIZE, HEAD, BLOCK_D)
        value = _load(qkv + 2 * SIZE, others, length, 3 * SIZE, HEAD, BLOCK_D)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.where((others < length)[None, :], tl.exp2(scores - row_lse[:, None]), 0.0)
        d_weights = tl.dot(upstream, tl.trans(value), input_precision=PRECISION)
        d_scores = weights * (d_weights - delta[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query, input_precision=PRECISION)
    _store(d_qkv, own, count, d_query * SCALE, 3 * SIZE, HEAD)
