"""The pointer-generator's loss, its vocabulary split across programs. See `fastdims.ops.pointer.loss`."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    LOG2_E,
    PROGRAMS_TO_FILL_GPU,
    launcher,
    load_tile,
    store_tile,
)
from fastdims_kernels.pointer.mixture import FLOOR, NEVER, log_sigmoid, mix
from fastdims_kernels.pointer.rows import choose_tiles, pack

_MOST_SPLITS = 64


@launcher
def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    loss: Tensor,
    normalizer: Tensor,
    share: Tensor,
    slope: Tensor,
    expected: Tensor,
    ignore_index: int,
    impossible_loss: float,
    largest_slope: float,
) -> None:
    total, vocabulary, tiles = target.numel(), len(weight), choose_tiles(hidden)
    if not total:
        return
    slots, rows, count = pack(target, ignore_index)
    row_tiles, word_tiles = triton.cdiv(total, tiles["KEPT"]), triton.cdiv(vocabulary, tiles["STREAMED"])
    # About half of a batch's rows are padding, and their programs end at once.
    span = triton.cdiv(word_tiles, min(triton.cdiv(2 * PROGRAMS_TO_FILL_GPU, row_tiles), _MOST_SPLITS))
    splits = triton.cdiv(word_tiles, span)
    peaks, totals = loss.new_empty(total, splits), loss.new_empty(total, splits)
    means = loss.new_empty(total, splits, hidden.shape[2]) if expected.numel() else None
    partial = (peaks, totals, means)
    _scan_words[(row_tiles, splits)](
        hidden, weight, bias, rows, count, *partial, vocabulary, span * tiles["STREAMED"], **tiles
    )
    _finish_rows[(total,)](
        *(hidden, weight, bias, gate_logit, attention, source_ids, target, slots, *partial),
        *(loss, normalizer, share, slope, expected, target.shape[1], source_ids.shape[1], vocabulary, splits),
        *(impossible_loss, largest_slope, tiles["WIDTH"], tiles["BLOCK_WIDTH"], _MOST_SPLITS),
    )


@triton.jit
def _scan_words(
    hidden, weight, bias, rows, count, peaks, totals, means, vocabulary, span,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, KEPT: tl.constexpr, STREAMED: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0) * KEPT + tl.arange(0, KEPT)
    counted = slot < tl.load(count)
    if tl.program_id(0) * KEPT < tl.load(count):
        dims = tl.arange(0, BLOCK_WIDTH)
        kept = load_tile(hidden, tl.load(rows + slot, counted, other=0), counted, dims, WIDTH)
        peak = tl.full([KEPT], FLOOR, tl.float32)
        total = tl.zeros([KEPT], tl.float32)
        mean = tl.zeros([KEPT, BLOCK_WIDTH], tl.float32)
        first = tl.program_id(1) * span
        for start in range(first, tl.minimum(first + span, vocabulary), STREAMED):
            words = start + tl.arange(0, STREAMED)
            tile = load_tile(weight, words, words < vocabulary, dims, WIDTH)
            offset = tl.where(words < vocabulary, 0.0, NEVER)
            if bias is not None:
                offset += tl.load(bias + words, words < vocabulary, other=0.0).to(tl.float32) * LOG2_E
            logits = tl.dot(kept, tl.trans(tile), input_precision=PRECISION) * LOG2_E + offset[None, :]
            higher = tl.maximum(peak, tl.max(logits, 1))
            decay, odds = tl.exp2(peak - higher), tl.exp2(logits - higher[:, None])
            total = total * decay + tl.sum(odds, 1)
            peak = higher
            if means is not None:
                mean = tl.dot(odds.to(tile.dtype), tile, mean * decay[:, None], input_precision=PRECISION)
        part = slot.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        tl.store(peaks + part, peak, counted)
        tl.store(totals + part, total, counted)
        if means is not None:
            store_tile(means, part, counted, dims, WIDTH, mean)


@triton.jit(do_not_specialize=["steps", "length", "splits"])
def _finish_rows(
    hidden, weight, bias, gate_logit, attention, source_ids, target, slots, peaks, totals, means, loss,
    normalizer, share, slope, expected, steps, length, vocabulary, splits, impossible_loss, largest_slope,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    counted = slot >= 0
    parts, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_WIDTH)
    part_peaks = tl.load(peaks + slot * splits + parts, counted & (parts < splits), other=FLOOR)
    peak = tl.max(part_peaks)
    part_totals = tl.load(totals + slot * splits + parts, counted & (parts < splits), other=0.0)
    log2_total = tl.where(counted, peak + tl.log2(tl.sum(part_totals * tl.exp2(part_peaks - peak))), 0.0)
    if means is not None:
        mean = tl.zeros([BLOCK_WIDTH], tl.float32)
        for start in range(0, splits, 16):
            some = start + tl.arange(0, 16)
            used = counted & (some < splits)
            scale = tl.exp2(tl.load(peaks + slot * splits + some, used, other=NEVER) - log2_total)
            mean += tl.sum(load_tile(means, slot * splits + some, used, dims, WIDTH) * scale[:, None], 0)
        tl.store(expected + row * WIDTH + dims, mean, dims < WIDTH)

    word = tl.load(target + row).to(tl.int64)
    known = (word >= 0) & (word < vocabulary)
    weights = tl.load(weight + word * WIDTH + dims, known & (dims < WIDTH), other=0.0).to(tl.float32)
    logit = tl.sum(weights * tl.load(hidden + row * WIDTH + dims, dims < WIDTH, other=0.0).to(tl.float32))
    if bias is not None:
        logit += tl.load(bias + word, known, other=0.0).to(tl.float32)
    mass = 0.0
    for start in range(0, length, 128):
        places = start + tl.arange(0, 128)
        same = tl.load(source_ids + row // steps * length + places, places < length, other=-1) == word
        mass += tl.sum(
            tl.load(attention + row * length + places, same & (word >= 0), other=0.0).to(tl.float32)
        )

    gate = tl.load(gate_logit + row).to(tl.float32)
    generated = tl.where(known, log_sigmoid(gate) + logit - log2_total / LOG2_E, NEVER)
    log_probability = mix(generated, gate, mass)
    possible = counted & (log_probability != NEVER)
    tl.store(loss + row, tl.where(possible, -log_probability, tl.where(counted, impossible_loss, 0.0)))
    tl.store(normalizer + row, log2_total / LOG2_E)
    tl.store(share + row, tl.where(possible, tl.exp(generated - log_probability), 0.0))
    steepness = tl.minimum(tl.exp(log_sigmoid(-gate) - log_probability), largest_slope)
    tl.store(slope + row, tl.where(possible, steepness, 0.0))
