"""One round of beam search, a program an article. The rules: `fastdims.ops.decoder.beam_select`.

Every candidate finds its own rank by comparing itself with the others, so nothing is chosen one at a time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher
from fastdims_kernels.decoder.tiles import constants
from fastdims_kernels.pointer.mixture import NEVER

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import Rules, Selection, Standing


@dataclass(frozen=True)
class _Sizes:
    beams: int
    choices: int  # of each beam
    longest: int
    n_best: int
    bans: int
    ngram: int


@launcher
def select(
    *,
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    repeatable: Tensor | None,
    standing: "Standing",
    rules: "Rules",
    selection: "Selection",
) -> "Selection":
    """Fills and returns `selection`."""
    (articles, beams, longest), written = history.shape, rules.step + 1
    sizes = _Sizes(
        beams=beams,
        choices=ids.shape[2],
        longest=longest,
        n_best=standing.finished_scores.shape[1],
        bans=standing.banned.shape[2],
        ngram=rules.no_repeat_ngram if rules.no_repeat_ngram <= longest else 0,
    )
    candidates = triton.next_power_of_2(beams * sizes.choices)
    _select[(articles,)](
        log_probs=log_probs, ids=ids, totals=totals, history=history, repeatable=repeatable,
        standing=standing, selection=selection,
        step=rules.step, eos=rules.eos, pad=rules.pad,
        early_end=rules.eos if written < rules.min_length else -1,
        scale=written**-rules.length_penalty, best_scale=longest**-rules.length_penalty,
        repeatable_size=0 if repeatable is None else repeatable.shape[1],
        SIZES=constants(sizes), BLOCK_CANDIDATES=candidates,
        BLOCK_RIVALS=min(candidates, 4096 // candidates, 32),
        BLOCK_BEAMS=triton.next_power_of_2(beams), BLOCK_BEST=triton.next_power_of_2(sizes.n_best),
        BLOCK_LENGTH=32, num_warps=4 if beams <= 8 else 8,
    )  # fmt: skip
    return selection


@triton.jit
def _nan_as_best(scores):
    """As in torch, a NaN ranks first. No log-probability is +inf, so that stands for it."""
    return tl.where(scores != scores, -NEVER, scores)


@triton.jit
def _best_as_nan(scores):
    return tl.where(scores == -NEVER, scores - scores, scores)


@triton.jit
def _load_candidates(log_probs, ids, totals, candidates, eos, SIZES: tl.constexpr):
    """Their total log-probabilities, and whether they end the summary."""
    real = candidates < SIZES.beams * SIZES.choices
    scores = tl.load(log_probs + candidates, real, other=NEVER)
    scores = _nan_as_best(scores + tl.load(totals + candidates // SIZES.choices, real, other=0.0))
    return scores, (tl.load(ids + candidates, real, other=-1) == eos) & (scores > NEVER)


@triton.jit(do_not_specialize=["step", "eos", "pad", "early_end", "repeatable_size"])
def _select(
    log_probs, ids, totals, history, repeatable, standing, selection,
    step, eos, pad, early_end, scale, best_scale, repeatable_size,
    SIZES: tl.constexpr, BLOCK_CANDIDATES: tl.constexpr, BLOCK_RIVALS: tl.constexpr,
    BLOCK_BEAMS: tl.constexpr, BLOCK_BEST: tl.constexpr, BLOCK_LENGTH: tl.constexpr,
):  # fmt: skip
    article = tl.program_id(0).to(tl.int64)
    first_row = article * SIZES.beams
    log_probs += first_row * SIZES.choices
    ids += first_row * SIZES.choices
    totals += first_row
    history += first_row * SIZES.longest
    candidates, slots = tl.arange(0, BLOCK_CANDIDATES), tl.arange(0, BLOCK_BEST)
    finished_scores = standing.finished_scores + article * SIZES.n_best + slots
    finished = _nan_as_best(tl.load(finished_scores, slots < SIZES.n_best, other=-NEVER))
    if repeatable is not None:
        repeatable += article * repeatable_size
        offsets = tl.arange(0, 128)[None, :]
        allowed = tl.load(repeatable + offsets, offsets < repeatable_size, other=-1)
    scores, ends = _load_candidates(log_probs, ids, totals, candidates, eos, SIZES)

    rank, alive_rank = tl.zeros_like(candidates), tl.zeros_like(candidates)
    for start in range(0, SIZES.beams * SIZES.choices, BLOCK_RIVALS):
        rivals = start + tl.arange(0, BLOCK_RIVALS)[None, :]
        rival_scores, rival_ends = _load_candidates(log_probs, ids, totals, rivals, eos, SIZES)
        wins_tie = (rival_scores == scores[:, None]) & (rivals < candidates[:, None])
        ahead = (rival_scores > scores[:, None]) | wins_tie
        rank += tl.sum(ahead.to(tl.int32), 1)
        alive_rank += tl.sum((ahead & ~rival_ends).to(tl.int32), 1)

    # The beams that go on.
    beams = tl.arange(0, BLOCK_BEAMS)[:, None]
    real, rows = beams < SIZES.beams, first_row + beams
    chosen = (tl.where(ends, -1, alive_rank)[None, :] == beams) & real
    total = tl.max(tl.where(chosen, scores[None, :], NEVER), 1, keep_dims=True)
    choice = tl.max(tl.where(chosen, candidates[None, :], 0), 1, keep_dims=True)
    word, parent = tl.load(ids + choice, total > NEVER, other=pad), choice // SIZES.choices
    banned = standing.banned + rows * SIZES.bans
    for start in range(0, SIZES.longest, BLOCK_LENGTH):
        positions = start + tl.arange(0, BLOCK_LENGTH)[None, :]
        inside, earlier = real & (positions < SIZES.longest), history + parent * SIZES.longest
        summary = tl.where(positions == step, word, tl.load(earlier + positions, inside))
        if SIZES.ngram > 0:  # a word is banned where the n - 1 before it are the summary's last n - 1
            possible = real & (positions >= SIZES.ngram - 1) & (positions <= step)
            repeats = possible
            for back in tl.static_range(1, SIZES.ngram):
                recent = tl.load(earlier + step + 1 - back, real & (step + 1 >= back) & (back > 1), other=-1)
                before = tl.load(earlier + positions - back, possible, other=-1)
                repeats &= before == tl.where(back == 1, word, recent)
            tl.store(banned + positions, tl.where(repeats, summary, -1), inside)
        tl.store(selection.history + rows * SIZES.longest + positions, summary, inside)
    if repeatable is not None:
        doubled = allowed == word
        for start in range(128, repeatable_size, 128):
            more = tl.load(repeatable + start + offsets, start + offsets < repeatable_size, other=-1)
            doubled |= more == word
            tl.debug_barrier()  # only so that ptxas does not unroll a loop that seldom runs twice
        tl.store(
            banned + SIZES.longest + 1,
            tl.where(tl.max(doubled.to(tl.int32), 1, keep_dims=True) > 0, -1, word),
            real,
        )
    tl.store(banned + SIZES.longest, early_end, real)
    tl.store(selection.totals + rows, _best_as_nan(total), real)
    tl.store(selection.words + rows, word, real)
    tl.store(selection.parents + rows, first_row + parent, real)

    # The hypotheses that finish. They come best first, so no slot is written twice.
    finishing = tl.where((rank < SIZES.beams) & (ends | (step + 1 == SIZES.longest)), scores * scale, NEVER)
    while tl.max(finishing) > tl.min(finished):
        score, candidate = tl.max(finishing, 0, return_indices=True)
        slot = tl.argmin(finished, 0)
        finished = tl.where(slots == slot, score, finished)
        finishing = tl.where(candidates == candidate, NEVER, finishing)
        last_word = tl.load(ids + candidate)
        last_word = tl.where(last_word == eos, pad, last_word)
        for start in range(0, SIZES.longest, BLOCK_LENGTH):
            columns = start + tl.arange(0, BLOCK_LENGTH)
            words = tl.load(
                history + candidate // SIZES.choices * SIZES.longest + columns, columns < SIZES.longest
            )
            tl.store(
                standing.finished_words + (article * SIZES.n_best + slot) * SIZES.longest + columns,
                tl.where(columns == step, last_word, words),
                columns < SIZES.longest,
            )
    best_possible = _best_as_nan(tl.max(tl.where(ends, NEVER, scores))) * best_scale
    tl.debug_barrier()  # every warp has read the old scores
    tl.store(finished_scores, _best_as_nan(finished), slots < SIZES.n_best)
    tl.store(standing.done + article, best_possible <= _best_as_nan(tl.min(finished)))
