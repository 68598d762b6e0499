"""The pointer-generator's loss, its vocabulary split across programs. See `fastdims.ops.pointer.loss`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    LOG2_E,
    PROGRAMS_TO_FILL_GPU,
    launcher,
    load_tile,
    minimum,
    row_products,
    store_tile,
    tile_size,
)
from fastdims_kernels.pointer import wide
from fastdims_kernels.pointer.mixture import FLOOR, NEVER, log_sigmoid, mix
from fastdims_kernels.pointer.rows import log2_bias, pack, resident_tiles

_MOST_SPLITS = 64


class _Splits(NamedTuple):
    """[slots, splits]: each part of the vocabulary's largest base-2 logit, and its sum of exponentials."""

    maxima: Tensor
    sums: Tensor


@launcher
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
    slots: Tensor,
    count: Tensor,
    is_wide: bool,
    ignore_index: int,
    impossible_loss: float,
    largest_copy_factor: float,
) -> None:
    """Fills the tensors from `loss` to `count`. Wide rows do not stay on chip, and have no `mean_weight`."""
    total, (vocabulary, width) = target.numel(), weight.shape
    if not total:
        count.zero_()
        return
    rows = pack(target=target, ignore_index=ignore_index, slots=slots, count=count)
    tiles = wide.tiles(hidden) if is_wide else resident_tiles(hidden)
    row_tiles, word_tiles = triton.cdiv(total, tiles["BLOCK_M"]), triton.cdiv(vocabulary, tiles["BLOCK_N"])
    # About half of a batch's rows are padding, and their programs end at once.
    span = triton.cdiv(word_tiles, min(triton.cdiv(2 * PROGRAMS_TO_FILL_GPU, row_tiles), _MOST_SPLITS))
    split_count = triton.cdiv(word_tiles, span)
    splits = _Splits(maxima=loss.new_empty(total, split_count), sums=loss.new_empty(total, split_count))
    weight_sums = None if mean_weight is None else loss.new_empty(total, split_count, width)
    _scan_words[row_tiles, split_count](
        hidden=hidden, weight=weight, bias=bias, rows=rows, count=count, splits=splits,
        weight_sums=weight_sums, vocabulary=vocabulary, span=span * tiles["BLOCK_N"], **tiles,
    )  # fmt: skip
    _finish_rows[(total,)](
        hidden=hidden, weight=weight, bias=bias, gate_logit=gate_logit, attention=attention,
        source_ids=source_ids, target=target, slots=slots, splits=splits, weight_sums=weight_sums,
        loss=loss, lse=lse, generated_share=generated_share, copy_factor=copy_factor, mean_weight=mean_weight,
        steps=target.shape[1], length=source_ids.shape[1], vocabulary=vocabulary, split_count=split_count,
        impossible_loss=impossible_loss, largest_copy_factor=largest_copy_factor,
        WIDTH=width, BLOCK_K=tile_size(width), MOST_SPLITS=_MOST_SPLITS,
    )  # fmt: skip


@triton.jit
def _scan_words(
    hidden, weight, bias, rows, count, splits, weight_sums, vocabulary, span,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of rows over `span` words."""
    slots = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    counted = slots < tl.load(count)
    if tl.program_id(0) * BLOCK_M < tl.load(count):
        own_rows, dims = tl.load(rows + slots, counted, other=0), tl.arange(0, BLOCK_K)
        if WIDTH <= BLOCK_K:
            resident = load_tile(hidden, own_rows, counted, dims, WIDTH)
        running_max = tl.full([BLOCK_M], FLOOR, tl.float32)
        running_sum = tl.zeros([BLOCK_M], tl.float32)
        weight_sum = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
        first = tl.program_id(1) * span
        stop = tl.minimum(first + span, vocabulary)
        tl.assume(stop > first)  # for a loop that may not run, ptxas waits after every wgmma
        for start in range(first, stop, BLOCK_N):
            words = start + tl.arange(0, BLOCK_N)
            if WIDTH <= BLOCK_K:
                tile = load_tile(weight, words, words < vocabulary, dims, WIDTH)
                logits = tl.dot(resident, tl.trans(tile), input_precision=PRECISION)
            else:
                logits = row_products(
                    hidden, own_rows, counted, weight, words, words < vocabulary, WIDTH, BLOCK_K, PRECISION
                )
            logits = logits * LOG2_E + log2_bias(bias, words, vocabulary)[None, :]
            new_max = tl.maximum(running_max, tl.max(logits, 1))
            rescale, exponentials = tl.exp2(running_max - new_max), tl.exp2(logits - new_max[:, None])
            running_max, running_sum = new_max, running_sum * rescale + tl.sum(exponentials, 1)
            if weight_sums is not None:
                weight_sum *= rescale[:, None]
                weight_sum = tl.dot(exponentials.to(tile.dtype), tile, weight_sum, input_precision=PRECISION)
        index = slots.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        tl.store(splits.maxima + index, running_max, counted)
        tl.store(splits.sums + index, running_sum, counted)
        if weight_sums is not None:
            store_tile(weight_sums, index, counted, dims, WIDTH, weight_sum)


@triton.jit(do_not_specialize=["steps", "length", "split_count"])
def _finish_rows(
    hidden, weight, bias, gate_logit, attention, source_ids, target, slots, splits, weight_sums,
    loss, lse, generated_share, copy_factor, mean_weight,
    steps, length, vocabulary, split_count, impossible_loss, largest_copy_factor,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """A program joins one row's splits, and mixes generating with copying."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    counted, first_split = slot >= 0, slot * split_count
    parts, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_K)
    maxima = tl.load(splits.maxima + first_split + parts, counted & (parts < split_count), other=FLOOR)
    sums = tl.load(splits.sums + first_split + parts, counted & (parts < split_count), other=0.0)
    largest = tl.max(maxima)
    log2_sum = tl.where(counted, largest + tl.log2(tl.sum(sums * tl.exp2(maxima - largest))), 0.0)
    if weight_sums is not None:
        mean = tl.zeros([BLOCK_K], tl.float32)
        for start in range(0, split_count, 16):
            some = start + tl.arange(0, 16)
            used = counted & (some < split_count)
            scale = tl.exp2(tl.load(splits.maxima + first_split + some, used, other=NEVER) - log2_sum)
            mean += tl.sum(load_tile(weight_sums, first_split + some, used, dims, WIDTH) * scale[:, None], 0)
        tl.store(mean_weight + row * WIDTH + dims, mean, dims < WIDTH)

    word = tl.load(target + row).to(tl.int64)
    known = (word >= 0) & (word < vocabulary)
    weights = tl.load(weight + word * WIDTH + dims, known & (dims < WIDTH), other=0.0).to(tl.float32)
    logit = tl.sum(weights * tl.load(hidden + row * WIDTH + dims, dims < WIDTH, other=0.0).to(tl.float32))
    if bias is not None:
        logit += tl.load(bias + word, known, other=0.0).to(tl.float32)
    mass = 0.0
    for start in range(0, length, 128):
        positions = start + tl.arange(0, 128)
        same = tl.load(source_ids + row // steps * length + positions, positions < length, other=-1) == word
        on_word = tl.load(attention + row * length + positions, same & (word >= 0), other=0.0)
        mass += tl.sum(on_word.to(tl.float32))

    gate = tl.load(gate_logit + row).to(tl.float32)
    generated = tl.where(known, log_sigmoid(gate) + logit - log2_sum / LOG2_E, NEVER)
    log_probability = mix(generated, gate, mass)
    possible = counted & (log_probability != NEVER)
    tl.store(loss + row, tl.where(possible, -log_probability, tl.where(counted, impossible_loss, 0.0)))
    tl.store(lse + row, log2_sum / LOG2_E)
    tl.store(generated_share + row, tl.where(possible, tl.exp(generated - log_probability), 0.0))
    factor = minimum(tl.exp(log_sigmoid(-gate) - log_probability), largest_copy_factor)
    tl.store(copy_factor + row, tl.where(possible, factor, 0.0))
