"""The gradient of the pointer loss for rows too wide to stay on chip, such as a Transformer's.

The vocabulary goes by in chunks. One product makes a chunk's logits again and stores their gradient, and two
more take it to the weights and to the rows. All three skip padding, which cuBLAS could not.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    LOG2_E,
    PROGRAMS_TO_FILL_GPU,
    dot_precision,
    load_tile,
    row_products,
    store_tile,
    tile_size,
)
from fastdims_kernels.pointer.rows import PackedRows, gradient_unit, log2_bias, logit_gradients

_CHUNK = 8192  # words
_MOST_SPLITS = 8


def tiles(hidden: Tensor) -> dict[str, Any]:
    """Those of a plain matrix product. They fit sm_89's 99 KB."""
    side, depth = (128, 64) if hidden.element_size() == 2 else (64, 32)
    sizes = {"WIDTH": hidden.shape[2], "BLOCK_M": side, "BLOCK_N": side, "BLOCK_K": depth}
    return sizes | {"PRECISION": dot_precision(hidden), "num_warps": 8, "num_stages": 3}


def backward(
    *,
    weight: Tensor,
    bias: Tensor | None,
    packed: PackedRows,
    slots: Tensor,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor,
) -> None:
    """Fills `d_hidden`, and `d_weight` with `d_bias`, where they are given."""
    if d_hidden is None and d_weight is None:
        return
    (vocabulary, width), total = weight.shape, slots.numel()
    plan = tiles(packed.hidden) | {"maxnreg": ALL_REGISTERS}
    side = plan["BLOCK_M"]
    row_tiles, dim_tiles = triton.cdiv(total, side), triton.cdiv(width, side)
    chunk = min(_CHUNK, triton.cdiv(vocabulary, side) * side)
    d_logits = weight.new_empty(chunk, row_tiles * side)  # [words, slots], in `gradient_unit`s
    # Few rows would leave most of the GPU idle, so their sum over a chunk's words is split.
    most_splits = min(triton.cdiv(PROGRAMS_TO_FILL_GPU, row_tiles * dim_tiles), _MOST_SPLITS)
    span = side * triton.cdiv(chunk // side, most_splits)
    split_count = triton.cdiv(chunk, span)
    row_sums = weight.new_zeros(0 if d_hidden is None else total, split_count, width, dtype=torch.float32)

    for first_word in range(0, vocabulary, chunk):
        word_count = min(chunk, vocabulary - first_word)
        words = slice(first_word, first_word + word_count)
        word_tiles = triton.cdiv(word_count, side)
        shared = {
            "packed": packed,
            "d_logits": d_logits,
            "stride": d_logits.stride(0),
            "word_count": word_count,
        }
        _store_logit_gradients[row_tiles, word_tiles](
            weight=weight[words], bias=None if bias is None else bias[words], first_word=first_word,
            **shared, **plan,
        )  # fmt: skip
        if d_weight is not None:
            _sum_over_rows[dim_tiles, word_tiles](
                d_weight=d_weight[words], d_bias=d_bias[words], **shared, **plan
            )
        if d_hidden is not None:
            _sum_over_words[row_tiles, dim_tiles, triton.cdiv(word_count, span)](
                weight=weight[words], row_sums=row_sums, span=span, split_count=split_count, **shared, **plan
            )
    if d_hidden is not None:
        _unpack_rows[(total,)](
            row_sums=row_sums, packed=packed, slots=slots, d_hidden=d_hidden, split_count=split_count,
            WIDTH=width, BLOCK_K=tile_size(width),
        )  # fmt: skip


@triton.jit(do_not_specialize=["word_count", "first_word"])
def _store_logit_gradients(
    weight, bias, packed, d_logits, stride, word_count, first_word,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Stores whole tiles, with zeros past the last word and the last slot."""
    count = tl.load(packed.row_count)
    if tl.program_id(0) * BLOCK_N < count:
        slots = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        words = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
        known = words < word_count
        logits = row_products(
            weight, words, known, packed.hidden, slots, slots < count, WIDTH, BLOCK_K, PRECISION
        )
        logits = logits * LOG2_E + log2_bias(bias, words, word_count)[:, None]
        gradients = logit_gradients(logits, first_word + words, packed, slots, count, gradient_unit(packed))
        tl.store(d_logits + words[:, None].to(tl.int64) * stride + slots[None, :], gradients)


@triton.jit(do_not_specialize=["word_count"])
def _sum_over_rows(
    packed, d_logits, stride, word_count, d_weight, d_bias,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    dims = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    words = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    count, unit = tl.load(packed.row_count), gradient_unit(packed)
    d_logits += words[:, None].to(tl.int64) * stride + tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    stop = tl.maximum(count, 1)
    tl.assume(stop > 0)  # for a loop that may not run, ptxas waits after every wgmma
    for start in range(0, stop, BLOCK_K):
        slots = start + tl.arange(0, BLOCK_K)
        rows = load_tile(packed.hidden, slots, slots < count, dims, WIDTH)
        total = tl.dot(tl.load(d_logits + start, count > 0, 0.0), rows, total, input_precision=PRECISION)
    store_tile(d_weight, words, words < word_count, dims, WIDTH, total * unit)
    if tl.program_id(0) == 0:
        sums = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
        for start in range(0, count, BLOCK_K):
            sums += tl.load(d_logits + start).to(tl.float32)
        tl.store(d_bias + words, tl.sum(sums, 1) * unit, words < word_count)


@triton.jit(do_not_specialize=["word_count", "split_count"])
def _sum_over_words(
    weight, packed, d_logits, stride, word_count, row_sums, span, split_count,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds `span` words' share to `row_sums` [slots, splits, WIDTH]."""
    count = tl.load(packed.row_count)
    if tl.program_id(0) * BLOCK_M < count:
        slots = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        dims = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        first = tl.program_id(2) * span
        stop = tl.minimum(first + span, word_count)
        tl.assume(stop > first)
        for start in range(first, stop, BLOCK_K):
            words = start + tl.arange(0, BLOCK_K)
            gradients = tl.load(d_logits + words[None, :].to(tl.int64) * stride + slots[:, None])
            weights = load_tile(weight, words, words < word_count, dims, WIDTH)
            total = tl.dot(gradients, weights, total, input_precision=PRECISION)
        index = slots.to(tl.int64) * split_count + tl.program_id(2)
        total += load_tile(row_sums, index, slots < count, dims, WIDTH)
        store_tile(row_sums, index, slots < count, dims, WIDTH, total)


@triton.jit(do_not_specialize=["split_count"])
def _unpack_rows(row_sums, packed, slots, d_hidden, split_count, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr):
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    slot = tl.load(slots + row).to(tl.int64)
    total = tl.zeros([BLOCK_K], tl.float32)
    for index in range(slot * split_count, (slot + 1) * split_count):
        total += tl.load(row_sums + index * WIDTH + dims, (slot >= 0) & (dims < WIDTH), other=0.0)
    tl.store(d_hidden + row * WIDTH + dims, total * gradient_unit(packed), dims < WIDTH)
