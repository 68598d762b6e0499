"""The pointer-generator's exact top k, in two launches.

The first is a matrix product that keeps only the maximum and the sum of each group of words. The second, one
program a row, scores the source words and then recomputes the best groups until none can hold a better word.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, dot_precision, launcher, load_tile, tile_size
from fastdims_kernels.pointer.mixture import (
    FLOOR,
    NEVER,
    load_ids,
    log_sigmoid,
    mix,
    summed_attention,
    word_logits,
)

GROUP = tl.constexpr(64)


@launcher
def topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    banned: Tensor | None,
    log_probs: Tensor,
    ids: Tensor,
) -> None:
    rows, (vocabulary, width), k = gate_logit.numel(), weight.shape, ids.shape[2]
    if not rows:
        return
    groups, bans = triton.cdiv(vocabulary, GROUP.value), 0 if banned is None else banned.shape[2]
    peaks, totals = log_probs.new_empty(rows, groups), log_probs.new_empty(rows, groups)
    exact = hidden.dtype == torch.float32
    height = tile_size(rows, 32 if exact else 128)
    _summarize_groups[(triton.cdiv(rows, height), groups)](
        *(hidden, weight, bias, peaks, totals, rows, vocabulary),
        *(width, tile_size(width, 32 if exact else 64), height, dot_precision(hidden)),
    )
    _choose_words[(rows,)](
        hidden, weight, bias, gate_logit, attention, source_ids, banned if bans else None, peaks, totals,
        log_probs, ids, hidden.shape[1], source_ids.shape[1], vocabulary, bans, k,
        WIDTH=width, BLOCK_WIDTH=tile_size(width, 64), BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK_K=triton.next_power_of_2(k), maxnreg=ALL_REGISTERS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["total_rows"])
def _summarize_groups(
    hidden, weight, bias, peaks, totals, total_rows, vocabulary,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    words = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    logits = tl.zeros([BLOCK_ROWS, GROUP], tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        dims = start + tl.arange(0, BLOCK_WIDTH)
        left = load_tile(hidden, rows, rows < total_rows, dims, WIDTH)
        right = load_tile(weight, words, words < vocabulary, dims, WIDTH)
        logits = tl.dot(left, tl.trans(right), logits, input_precision=PRECISION)
    offset = tl.where(words < vocabulary, 0.0, NEVER)
    if bias is not None:
        offset += tl.load(bias + words, words < vocabulary, other=0.0).to(tl.float32)
    logits += offset[None, :]
    peak = tl.maximum(tl.max(logits, 1), FLOOR)
    places = rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + places, peak, rows < total_rows)
    tl.store(totals + places, tl.sum(tl.exp(logits - peak[:, None]), 1), rows < total_rows)


@triton.jit
def _merge(best, best_words, scores, words, banned, bans):
    """Let the words that are not banned, and not among the best yet, displace the worst of the best."""
    passed_over = tl.max((words[:, None] == best_words[None, :]).to(tl.int32), 1)
    if banned is not None:
        for start in range(0, bans, 16):
            places = start + tl.arange(0, 16)
            same = words[:, None] == load_ids(banned, places, bans)[None, :]
            passed_over |= tl.max(same.to(tl.int32), 1)
    scores = tl.where(passed_over == 0, scores, NEVER)
    score, place = tl.max(scores, 0, return_indices=True)
    worst, slot = tl.min(best, 0, return_indices=True)
    while score > worst:
        chosen, displaced = tl.arange(0, GROUP) == place, tl.arange(0, best.shape[0]) == slot
        best = tl.where(displaced, score, best)
        best_words = tl.where(displaced, tl.sum(tl.where(chosen, words, 0)), best_words)
        scores = tl.where(chosen, NEVER, scores)
        score, place = tl.max(scores, 0, return_indices=True)
        worst, slot = tl.min(best, 0, return_indices=True)
    return best, best_words


@triton.jit(do_not_specialize=["steps", "length", "bans", "k"])
def _choose_words(
    hidden, weight, bias, gate_logit, attention, source_ids, banned, peaks, totals, log_probs, ids,
    steps, length, vocabulary, bans, k,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    hidden += row * WIDTH
    attention += row * length
    source_ids += row // steps * length
    if banned is not None:
        banned += row * bans
    groups, group_count = tl.arange(0, BLOCK_GROUPS), tl.cdiv(vocabulary, GROUP)
    group_peaks = tl.load(peaks + row * group_count + groups, groups < group_count, other=NEVER)
    group_totals = tl.load(totals + row * group_count + groups, groups < group_count, other=0.0)
    peak, group = tl.max(group_peaks, 0, return_indices=True)
    gate = tl.load(gate_logit + row).to(tl.float32)
    shift = log_sigmoid(gate) - peak - tl.log(tl.sum(group_totals * tl.exp(group_peaks - peak)))

    slots = tl.arange(0, BLOCK_K)
    best, best_words = tl.where(slots < k, NEVER, -NEVER), tl.full([BLOCK_K], -1, tl.int32)
    for start in range(0, length, GROUP):
        places = start + tl.arange(0, GROUP)
        words = load_ids(source_ids, places, length)
        known = (words >= 0) & (words < vocabulary)
        mass, first = summed_attention(words, places, source_ids, attention, length, 32)
        generated = word_logits(hidden, weight, bias, words, known, WIDTH, BLOCK_WIDTH) + shift
        scores = tl.where(first & (words >= 0), mix(tl.where(known, generated, NEVER), gate, mass), NEVER)
        best, best_words = _merge(best, best_words, scores, words, banned, bans)

    while (peak > FLOOR) & (peak + shift > tl.min(best)):
        members = group * GROUP + tl.arange(0, GROUP)
        logits = word_logits(hidden, weight, bias, members, members < vocabulary, WIDTH, BLOCK_WIDTH)
        best, best_words = _merge(
            best, best_words, tl.where(members < vocabulary, logits + shift, NEVER), members, banned, bans
        )
        group_peaks = tl.where(groups == group, NEVER, group_peaks)
        peak, group = tl.max(group_peaks, 0, return_indices=True)

    ahead = (best[None, :] > best[:, None]) | (
        (best[None, :] == best[:, None]) & (slots[None, :] < slots[:, None])
    )
    rank = tl.sum((ahead & (slots < k)[None, :]).to(tl.int32), 1)
    tl.store(log_probs + row * k + rank, best, slots < k)
    tl.store(ids + row * k + rank, tl.maximum(best_words, 0), slots < k)
