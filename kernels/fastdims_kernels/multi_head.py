"""Multi-head self-attention with lengths, over packed queries, keys and values. Scores stay on chip."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import LOG2_E, dot_precision, tile_size


def attend(qkv: Tensor, lengths: Tensor | None, output: Tensor, log_sums: Tensor) -> None:
    """qkv [B * G, 3 D] fills output [B * G, D] and the base-2 log_sums [B, heads, G]."""
    grid, options = _plan(output, log_sums)
    _attend[grid](qkv, lengths, output, log_sums, log_sums.shape[2], **options)


def attend_backward(
    d_output: Tensor, qkv: Tensor, lengths: Tensor | None, output: Tensor, log_sums: Tensor
) -> Tensor:
    d_qkv = torch.empty_like(qkv)
    grid, options = _plan(output, log_sums)
    _attend_backward[grid](d_output, qkv, lengths, output, log_sums, d_qkv, log_sums.shape[2], **options)
    return d_qkv


def _plan(output: Tensor, log_sums: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    batch, heads, count = log_sums.shape
    head = output.shape[1] // heads
    # The most rows that stay in registers. fp32 products, which have no tensor cores, need more of them.
    most = (4096 if output.element_size() == 2 else 1024) // tile_size(head)
    tile = tile_size(count, min(64, max(16, most)))
    return (batch * heads, triton.cdiv(count, tile)), {
        "HEADS": heads,
        "HEAD": head,
        "SCALE": head**-0.5,
        "WIDTH": tile_size(head),
        "TILE": tile,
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
def _load(head, rows, length, STRIDE: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (rows < length)[:, None] & (columns < HEAD)
    return tl.load(head + rows[:, None].to(tl.int64) * STRIDE + columns, mask, 0.0)


@triton.jit
def _store(head, rows, count, values, STRIDE: tl.constexpr, HEAD: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    mask = (rows < count)[:, None] & (columns < HEAD)
    tl.store(head + rows[:, None].to(tl.int64) * STRIDE + columns, values, mask)


@triton.jit(do_not_specialize=["count"])
def _attend(
    qkv, lengths, output, log_sums, count,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = HEADS * HEAD
    length, start, packed_start = _locate(lengths, count, HEADS, HEAD)
    qkv += packed_start
    own = tl.program_id(1) * TILE + tl.arange(0, TILE)
    query = _load(qkv, own, length, 3 * SIZE, HEAD, WIDTH)

    peak = tl.full((TILE,), -1e30, tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, tl.where(tl.program_id(1) * TILE < length, length, 0), TILE):
        others = first + tl.arange(0, TILE)
        key = _load(qkv + SIZE, others, length, 3 * SIZE, HEAD, WIDTH)
        value = _load(qkv + 2 * SIZE, others, length, 3 * SIZE, HEAD, WIDTH)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (SCALE * LOG2_E)
        scores = tl.where((others < length)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision=PRECISION)
        peak = new_peak
    mass = tl.maximum(mass, 1e-30)
    _store(output + start, own, count, total * (1.0 / mass)[:, None], SIZE, HEAD)
    tl.store(log_sums + tl.program_id(0).to(tl.int64) * count + own, peak + tl.log2(mass), own < count)


@triton.jit
def _query_side(
    d_output, qkv, output, log_sums, rows, length, SIZE: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr
):
    upstream = _load(d_output, rows, length, SIZE, HEAD, WIDTH)
    result = _load(output, rows, length, SIZE, HEAD, WIDTH)
    expected = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    log_sum = tl.load(log_sums + rows, rows < length, float("inf"))  # so that padding has no weight
    return _load(qkv, rows, length, 3 * SIZE, HEAD, WIDTH), upstream, expected, log_sum


@triton.jit(do_not_specialize=["count"])
def _attend_backward(
    d_output, qkv, lengths, output, log_sums, d_qkv, count,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows, first as keys and values and then as queries, so it needs no atomics."""
    SIZE: tl.constexpr = HEADS * HEAD
    length, start, packed_start = _locate(lengths, count, HEADS, HEAD)
    d_output, output = d_output + start, output + start
    qkv, d_qkv = qkv + packed_start, d_qkv + packed_start
    log_sums += tl.program_id(0).to(tl.int64) * count
    own = tl.program_id(1) * TILE + tl.arange(0, TILE)
    end = tl.where(tl.program_id(1) * TILE < length, length, 0)

    key = _load(qkv + SIZE, own, length, 3 * SIZE, HEAD, WIDTH)
    value = _load(qkv + 2 * SIZE, own, length, 3 * SIZE, HEAD, WIDTH)
    d_key = tl.zeros((TILE, WIDTH), tl.float32)
    d_value = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, end, TILE):
        query, upstream, expected, log_sum = _query_side(
            d_output, qkv, output, log_sums, first + tl.arange(0, TILE), length, SIZE, HEAD, WIDTH
        )
        scores = tl.dot(key, tl.trans(query), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.where((own < length)[:, None], tl.exp2(scores - log_sum[None, :]), 0.0)
        d_value = tl.dot(weights.to(key.dtype), upstream, d_value, input_precision=PRECISION)
        d_weights = tl.dot(value, tl.trans(upstream), input_precision=PRECISION)
        d_scores = weights * (d_weights - expected[None, :])
        d_key = tl.dot(d_scores.to(key.dtype), query, d_key, input_precision=PRECISION)
    _store(d_qkv + SIZE, own, count, d_key * SCALE, 3 * SIZE, HEAD)
    _store(d_qkv + 2 * SIZE, own, count, d_value, 3 * SIZE, HEAD)

    query, upstream, expected, log_sum = _query_side(
        d_output, qkv, output, log_sums, own, length, SIZE, HEAD, WIDTH
    )
    d_query = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, end, TILE):
        others = first + tl.arange(0, TILE)
        key = _load(qkv + SIZE, others, length, 3 * SIZE, HEAD, WIDTH)
        value = _load(qkv + 2 * SIZE, others, length, 3 * SIZE, HEAD, WIDTH)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (SCALE * LOG2_E)
        weights = tl.where((others < length)[None, :], tl.exp2(scores - log_sum[:, None]), 0.0)
        d_weights = tl.dot(upstream, tl.trans(value), input_precision=PRECISION)
        d_scores = weights * (d_weights - expected[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query, input_precision=PRECISION)
    _store(d_qkv, own, count, d_query * SCALE, 3 * SIZE, HEAD)
