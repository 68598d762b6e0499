"""One round of beam search, a program an article. The rules: `fastdims.ops.beam_select`."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher
from fastdims_kernels.pointer.mixture import NEVER


@launcher
def select(
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    banned: Tensor,
    finished_scores: Tensor,
    *outputs_and_rules: Tensor | float,
) -> None:
    (articles, beams, longest), kept = history.shape, finished_scores.shape[1]
    blocks = map(triton.next_power_of_2, (beams * ids.shape[2], longest, kept))
    _select[(articles,)](
        *(log_probs, ids, totals, history, banned, finished_scores, *outputs_and_rules),
        *(beams, ids.shape[2], longest, kept, banned.shape[2], *blocks),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["step", "eos", "pad", "early_end"])
def _select(
    log_probs, ids, totals, history, banned, finished_scores, finished_words, done, next_totals, next_history,
    words, parents, step, eos, pad, early_end, scale, best_scale, NGRAM: tl.constexpr, BEAMS: tl.constexpr,
    CHOICES: tl.constexpr, LONGEST: tl.constexpr, KEPT: tl.constexpr, BANS: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr, BLOCK_LENGTH: tl.constexpr, BLOCK_KEPT: tl.constexpr,
):  # fmt: skip
    article = tl.program_id(0).to(tl.int64)
    first_row = article * BEAMS
    candidates, places, slots = (
        tl.arange(0, BLOCK_CANDIDATES),
        tl.arange(0, BLOCK_LENGTH),
        tl.arange(0, BLOCK_KEPT),
    )
    real = candidates < BEAMS * CHOICES
    scores = tl.load(log_probs + first_row * CHOICES + candidates, real, other=NEVER)
    scores += tl.load(totals + first_row + candidates // CHOICES, real, other=0.0)
    finished = tl.load(finished_scores + article * KEPT + slots, slots < KEPT, other=-NEVER)

    alive, rank, best_alive = 0, 0, tl.full([], NEVER, tl.float32)
    while alive < BEAMS:
        total, choice = tl.max(scores, 0, return_indices=True)
        scores = tl.where(candidates == choice, NEVER, scores)
        choice = tl.where(total > NEVER, choice, 0)  # nothing is left, or the model gave NaN
        word = tl.where(total > NEVER, tl.load(ids + first_row * CHOICES + choice), pad)
        parent = first_row + choice // CHOICES
        ends = (word == eos) & (total > NEVER)
        earlier = history + parent * LONGEST
        sentence = tl.where(
            places == step, tl.where(ends, pad, word), tl.load(earlier + places, places < LONGEST)
        )

        worst, slot = tl.min(finished, 0, return_indices=True)
        if (rank < BEAMS) & (ends | (step + 1 == LONGEST)) & (total * scale > worst):
            finished = tl.where(slots == slot, total * scale, finished)
            tl.store(finished_words + (article * KEPT + slot) * LONGEST + places, sentence, places < LONGEST)
        if not ends:
            row = first_row + alive
            tl.store(next_totals + row, total)
            tl.store(words + row, word)
            tl.store(parents + row, parent)
            tl.store(next_history + row * LONGEST + places, sentence, places < LONGEST)
            if NGRAM > 0:  # a word is banned where the n - 1 before it are the sentence's last n - 1
                repeats = (places >= NGRAM - 1) & (places <= step)
                for back in tl.static_range(1, NGRAM):
                    recent = tl.load(earlier + step + 1 - back, step + 1 >= back, other=-1)
                    repeats &= tl.load(earlier + places - back, repeats, other=-1) == (
                        word if back == 1 else recent
                    )
                tl.store(banned + row * BANS + places, tl.where(repeats, sentence, -1), places < LONGEST)
            tl.store(banned + row * BANS + LONGEST, early_end)
            best_alive = tl.maximum(best_alive, total)
            alive += 1
        rank += 1
    tl.store(finished_scores + article * KEPT + slots, finished, slots < KEPT)
    tl.store(done + article, best_alive * best_scale <= tl.min(finished))
