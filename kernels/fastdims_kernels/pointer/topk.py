"""The pointer-generator's exact top k, in two launches.

The first is a matrix product whose programs keep their rows on chip while tiles of words pass. It keeps the
softmax's normalizer, and the maximum of each group of words. A group is one column of a program's tiles, so
its maximum needs no exchange between threads. The second, a program a row, scores the source words and then
recomputes the best groups until none can hold a better word.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    LOG2_E,
    dot_precision,
    launcher,
    load_tile,
    row_products,
    tile_size,
)
from fastdims_kernels.pointer.mixture import FLOOR, NEVER, load_ids, log_sigmoid, mix

COLUMNS = tl.constexpr(64)
"""Words in a tile, and so groups for a program of the first launch."""
CANDIDATES = tl.constexpr(128)
"""Words that the second launch scores at once."""

BANS = tl.constexpr(64)
"""Of a row's bans, those that the second launch keeps in registers."""

PARTS = tl.constexpr(4)
"""With only a few rows, this many programs share the groups of one."""
FEW_ROWS = tl.constexpr(16)
MOST_GROUPS = tl.constexpr(4096)
"""Whose maxima the second launch holds in registers."""

_WIDEST_RESIDENT_ROW_BYTES = 512  # wider rows would not fit in shared memory beside the tiles
_REGISTERS_FOR_THREE = 168  # programs on a multiprocessor, whose products then overlap the others' softmax


class _Summary(NamedTuple):
    """Of the logits of R rows, from the first launch's P programs a row."""

    group_maxima: Tensor  # [R, P * COLUMNS]
    lse: Tensor  # [R, P * PARTS]


@launcher
def topk(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    sorted_ids: Tensor,
    source_order: Tensor,
    banned: Tensor | None,
    log_probs: Tensor,
    ids: Tensor,
) -> None:
    """Fill `log_probs` and `ids`. `sorted_ids` and `source_order` are from sorting each row of source ids."""
    rows, (vocabulary, width), k = gate_logit.numel(), weight.shape, ids.shape[2]
    if not rows:
        return
    group = max(16, triton.next_power_of_2(triton.cdiv(vocabulary, MOST_GROUPS.value)))
    programs, bans = triton.cdiv(vocabulary, group * COLUMNS.value), 0 if banned is None else banned.shape[2]
    summary = _Summary(
        group_maxima=log_probs.new_empty(rows, programs * COLUMNS.value),
        lse=log_probs.new_empty(rows, programs * PARTS.value),
    )
    shared = {"hidden": hidden, "weight": weight, "bias": bias, "summary": summary}
    sizes = {"VOCABULARY": vocabulary, "WIDTH": width, "GROUP": group}
    exact, resident = (
        hidden.dtype == torch.float32,
        width * hidden.element_size() <= _WIDEST_RESIDENT_ROW_BYTES,
    )
    block_m = 32 if exact else 64
    row_tiles = PARTS.value if rows <= FEW_ROWS.value else triton.cdiv(rows, block_m)
    block_k = tile_size(width) if resident and not exact else tile_size(width, 32 if exact else 128)
    _summarize_groups[row_tiles, programs](
        **shared, **sizes, total_rows=rows, BLOCK_M=block_m, BLOCK_K=block_k,
        PRECISION=dot_precision(hidden), num_stages=3 if block_k <= 128 else 2,
        maxnreg=_REGISTERS_FOR_THREE if width <= 128 and not exact else ALL_REGISTERS,
    )  # fmt: skip
    _choose_words[(rows,)](
        **shared, **sizes, gate_logit=gate_logit, attention=attention, sorted_ids=sorted_ids,
        source_order=source_order, banned=banned if bans else None, log_probs=log_probs, ids=ids,
        steps=hidden.shape[1], source=sorted_ids.shape[1], bans=bans, k=k, PROGRAMS=programs,
        BLOCK_PROGRAMS=triton.next_power_of_2(programs), BLOCK_BEST=triton.next_power_of_2(k),
        BLOCK_WIDTH=tile_size(width, 256 // hidden.element_size()), MORE_BANS=bans > BANS.value,
        maxnreg=ALL_REGISTERS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["total_rows"])
def _summarize_groups(
    hidden, weight, bias, summary, total_rows, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    if total_rows <= FEW_ROWS:  # a branch and not a variant, so that a new batch size compiles nothing
        _scan(
            hidden, weight, bias, summary, total_rows, VOCABULARY, WIDTH, GROUP, FEW_ROWS, BLOCK_K, PRECISION
        )
    else:
        _scan(
            hidden, weight, bias, summary, total_rows, VOCABULARY, WIDTH, GROUP, BLOCK_M, BLOCK_K, PRECISION
        )


@triton.jit
def _scan(
    hidden, weight, bias, summary, total_rows, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The softmax is in base 2. Each thread runs its own, so that threads meet only after the last tile."""
    SHARING: tl.constexpr = PARTS if BLOCK_M == FEW_ROWS else 1
    OWN: tl.constexpr = COLUMNS // SHARING  # groups; a tile has SHARING words of each
    # On tensor cores, a thread holds every 8th column of its rows, unless the warps share out the columns.
    SOFTMAXES: tl.constexpr = 32 if BLOCK_M == FEW_ROWS else 8
    part, lanes = tl.program_id(0) % SHARING, tl.arange(0, COLUMNS)
    rows = (tl.program_id(0) // SHARING).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inside, depth = rows < total_rows, tl.arange(0, BLOCK_K)
    if WIDTH <= BLOCK_K:
        resident = load_tile(hidden, rows, inside, depth, WIDTH)
    maxima = tl.full([BLOCK_M, COLUMNS], FLOOR, tl.float32)
    running_max = tl.full([BLOCK_M, SOFTMAXES], FLOOR, tl.float32)
    totals = tl.zeros([BLOCK_M, SOFTMAXES], tl.float32)
    first_word, words = tl.program_id(1) * GROUP * COLUMNS + part * OWN, lanes // OWN * COLUMNS + lanes % OWN
    for member in range(0, GROUP, SHARING):
        first = first_word + member * COLUMNS
        known, tile_weight = words < VOCABULARY - first, weight + first.to(tl.int64) * WIDTH
        offsets = tl.where(known[None, :], 0.0, NEVER)
        if bias is not None:
            offsets = tl.load(bias + first + words[None, :], known[None, :], other=NEVER)
        if WIDTH <= BLOCK_K:
            tile = load_tile(tile_weight, words, known, depth, WIDTH)
            logits = tl.dot(resident, tl.trans(tile), input_precision=PRECISION)
        else:
            logits = row_products(hidden, rows, inside, tile_weight, words, known, WIDTH, BLOCK_K, PRECISION)
        logits = logits * LOG2_E + offsets.to(tl.float32) * LOG2_E
        maxima = tl.maximum(maxima, logits)
        by_thread = tl.reshape(logits, [BLOCK_M, COLUMNS // SOFTMAXES, SOFTMAXES])
        new_max = tl.maximum(running_max, tl.max(by_thread, 1))
        totals = totals * tl.exp2(running_max - new_max) + tl.sum(tl.exp2(by_thread - new_max[:, None, :]), 1)
        running_max = new_max
    row_max, slots = tl.max(running_max, 1), rows * tl.num_programs(1) + tl.program_id(1)
    total = tl.sum(totals * tl.exp2(running_max - row_max[:, None]), 1)
    parts = tl.arange(0, PARTS // SHARING)[None, :]
    lse = tl.where(parts == 0, ((row_max + tl.log2(total)) / LOG2_E)[:, None], NEVER)
    tl.store(summary.lse + slots[:, None] * PARTS + part + parts, lse, inside[:, None])
    maxima = tl.max(tl.reshape(maxima, [BLOCK_M, SHARING, OWN]), 1)
    groups = slots[:, None] * COLUMNS + part * OWN + tl.arange(0, OWN)[None, :]
    tl.store(
        summary.group_maxima + groups, tl.where(maxima > FLOOR, maxima * (1 / LOG2_E), NEVER), inside[:, None]
    )


@triton.jit
def _materialized(vector):
    """The same values. Triton passes them between threads, where it would have each work them out again."""
    return tl.gather(vector, tl.arange(0, vector.shape[0]), 0)


@triton.jit
def _logits(hidden, weight, bias, words, known, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Of a few words for one row."""
    offsets = tl.zeros(words.shape, tl.float32)
    if bias is not None:
        offsets = tl.load(bias + words, known, other=0.0)
    # In strips of 64 bytes, only 4 threads share a word, and they add up their parts once.
    STRIP: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth
    parts = tl.zeros([words.shape[0], 4], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        for offset in tl.static_range(0, BLOCK, STRIP):
            depth = start + offset + tl.arange(0, STRIP)
            row = tl.load(hidden + depth[None, :], depth[None, :] < WIDTH, other=0.0)
            products = load_tile(weight, words, known, depth, WIDTH).to(tl.float32) * row.to(tl.float32)
            parts += tl.sum(tl.reshape(products, [words.shape[0], 4, STRIP // 4]), 2)
    logits = tl.sum(parts, 1)
    # A sum leaves copies in many threads, which would all repeat what follows.
    return _materialized(logits) + offsets.to(tl.float32)


@triton.jit
def _ordered(bits):
    """Makes a float's bits compare as the float does, and back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _entry(scores, words):
    """One integer for a score and its word, so that one maximum finds both. As in torch, a NaN is best."""
    bits = tl.where(scores != scores, 0x7FFFFFFF, _ordered(scores.to(tl.int32, bitcast=True)))
    return (bits.to(tl.int64) << 32) + (0x7FFFFFFF - words.to(tl.int64))


@triton.jit
def _score_of(entry):
    return _ordered((entry >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _word_of(entry):
    return 0x7FFFFFFF - entry.to(tl.int32)


@triton.jit
def _is_among(words, others):
    return tl.max((words[None, :] == _materialized(others)[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _best_entry(entries):
    """`tl.max`. A warp finds the maximum of 32-bit integers in one instruction, so it takes two of those."""
    by_warp = tl.reshape(entries, [entries.shape[0] // 32, 32])
    high, low = (by_warp >> 32).to(tl.int32), by_warp.to(tl.uint32)
    best_high = tl.max(high, 1)
    best_low = tl.max(tl.where(high == best_high[:, None], low, 0), 1)
    return tl.max(best_high.to(tl.int64) << 32 | best_low.to(tl.int64))


@triton.jit
def _merge(best, scores, words, first_bans, banned, bans, MORE_BANS: tl.constexpr):
    """Let the words that are not banned, and not among the best yet, displace the worst of the best."""
    nothing: tl.constexpr = -(1 << 63)
    refused = (scores == NEVER) | _is_among(words, _word_of(best))
    if banned is not None:
        refused |= _is_among(words, first_bans)
        if MORE_BANS:
            for start in range(BANS, bans, BANS):
                refused |= _is_among(words, load_ids(banned, start + tl.arange(0, BANS), bans))
    entries = tl.where(refused, nothing, _entry(scores, words))
    entry, worst = _best_entry(entries), tl.min(best)
    while entry > worst:
        best = tl.where(best == worst, entry, best)
        entries = tl.where(entries == entry, nothing, entries)
        entry, worst = _best_entry(entries), tl.min(best)
    return best


@triton.jit
def _may_enter(group, shift, best):
    """Whether a group can hold a better word than the worst of the best. Its maximum is rounded up."""
    bound = _ordered(group | (MOST_GROUPS - 1)).to(tl.float32, bitcast=True)
    return (bound > FLOOR) & (bound + shift > _score_of(tl.min(best)))


@triton.jit
def _load_source(sorted_ids, source_order, start, source):
    """For a tile of the sorted source: each word's position, the word, and the one after it."""
    indices = start + tl.arange(0, CANDIDATES)
    positions = tl.load(source_order + indices, indices < source, other=0)
    return positions, load_ids(sorted_ids, indices, source), load_ids(sorted_ids, indices + 1, source)


@triton.jit
def _add_within_run(left_word, left_mass, right_word, right_mass):
    return right_word, tl.where(left_word == right_word, left_mass + right_mass, right_mass)


@triton.jit(do_not_specialize=["steps", "source", "bans", "k"])
def _choose_words(
    hidden, weight, bias, summary, gate_logit, attention, sorted_ids, source_order, banned, log_probs, ids,
    steps, source, bans, k, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr, BLOCK_PROGRAMS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_BEST: tl.constexpr,
    MORE_BANS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    hidden += row * WIDTH
    attention += row * source
    first_position = (tl.program_id(0) // steps).to(tl.int64) * source
    sorted_ids += first_position
    source_order += first_position
    if banned is not None:
        banned += row * bans
        first_bans = load_ids(banned, tl.arange(0, BANS), bans)
    else:
        first_bans = None
    upcoming = _load_source(sorted_ids, source_order, 0, source)
    parts = tl.arange(0, BLOCK_PROGRAMS * PARTS)
    lse = tl.load(summary.lse + row * PROGRAMS * PARTS + parts, parts < PROGRAMS * PARTS, other=NEVER)
    gate = tl.load(gate_logit + row).to(tl.float32)
    # The groups are dealt into as many piles as fill a tile of candidates. A round opens the best of each.
    PILES: tl.constexpr = max(1, CANDIDATES // GROUP)
    groups = tl.arange(0, BLOCK_PROGRAMS * COLUMNS // PILES)[:, None] * PILES + tl.arange(0, PILES)[None, :]
    maxima = tl.load(
        summary.group_maxima + row * PROGRAMS * COLUMNS + groups, groups < PROGRAMS * COLUMNS, other=NEVER
    )
    largest = tl.maximum(tl.max(lse), FLOOR)
    shift = log_sigmoid(gate) - largest - tl.log(tl.sum(tl.exp(lse - largest)))

    # Each empty slot has a word of its own that no id equals. The slots past k are never the worst.
    slots = tl.arange(0, BLOCK_BEST)
    best = _entry(tl.where(slots < k, NEVER, -NEVER), -1 - slots)
    carried_word, carried_mass = tl.full([], -1, tl.int32), tl.zeros([], tl.float32)
    for start in tl.range(0, source, CANDIDATES, num_stages=1):
        offsets = tl.arange(0, CANDIDATES)
        positions, words, following = upcoming
        mass = tl.load(attention + positions, start + offsets < source, other=0.0).to(tl.float32)
        known = (words >= 0) & (words < VOCABULARY)
        is_last = (words >= 0) & (words != following)  # of a run of one word, which has the run's whole mass
        generated = _logits(hidden, weight, bias, words, known & is_last, WIDTH, BLOCK_WIDTH) + shift
        _, mass = tl.associative_scan((words, mass), 0, _add_within_run)
        mass += tl.where(words == carried_word, carried_mass, 0.0)
        if start + CANDIDATES < source:
            upcoming = _load_source(sorted_ids, source_order, start + CANDIDATES, source)
            carried_word = tl.sum(tl.where(offsets == CANDIDATES - 1, words, 0))
            carried_mass = tl.sum(tl.where(offsets == CANDIDATES - 1, mass, 0.0))
        scores = tl.where(is_last, mix(tl.where(known, generated, NEVER), gate, mass), NEVER)
        best = _merge(best, scores, words, first_bans, banned, bans, MORE_BANS)

    # A group's index replaces the last bits of its maximum, so that an integer maximum finds both.
    closed = _ordered(maxima.to(tl.int32, bitcast=True)) & -MOST_GROUPS | groups
    tops, candidates = tl.max(closed, 0), tl.arange(0, PILES * GROUP)
    while _may_enter(tl.max(tops), shift, best):
        top = tl.gather(tops, candidates // GROUP, 0)
        group = top & (MOST_GROUPS - 1)
        members = (group // COLUMNS * GROUP + candidates % GROUP) * COLUMNS + group % COLUMNS
        opened = (members < VOCABULARY) & _may_enter(top, shift, best)
        logits = _logits(hidden, weight, bias, members, opened, WIDTH, BLOCK_WIDTH)
        best = _merge(
            best, tl.where(opened, logits + shift, NEVER), members, first_bans, banned, bans, MORE_BANS
        )
        closed = tl.where(closed == tops[None, :], -(1 << 31), closed)
        tops = tl.max(closed, 0)

    rank = tl.sum(((best[None, :] > best[:, None]) & (slots < k)[None, :]).to(tl.int32), 1)
    tl.store(log_probs + row * k + rank, tl.where(shift != shift, shift, _score_of(best)), slots < k)
    tl.store(ids + row * k + rank, tl.maximum(_word_of(best), 0), slots < k)
