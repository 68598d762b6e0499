"""One round of beam search: choose, finish, reorder and block, in one launch and with nothing read back.

An article's candidates are ranked by total log-probability. The best K that do not end go on. One that ends
within the first K ranks replaces the worst finished hypothesis, if it scores higher.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import custom_op
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def _allocate(log_probs: Tensor, ids: Tensor, totals: Tensor, history: Tensor, *_: Any) -> tuple[Tensor, ...]:
    words, parents = history.new_empty(totals.shape), history.new_empty(totals.shape)
    return totals.new_empty(totals.shape), history.new_empty(history.shape), words, parents


@custom_op(_allocate, mutates=("banned", "finished_scores", "finished_words", "done"))
def beam_select(
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    banned: Tensor,
    finished_scores: Tensor,
    finished_words: Tensor,
    done: Tensor,
    step: int,
    eos: int,
    pad: int,
    min_length: int,
    length_penalty: float,
    no_repeat_ngram: int,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The beams' next totals [B, K], history [B, K, L], last words [B, K] and parent rows [B, K].

    log_probs and ids [B, K, K + 1] are each beam's best next words. The first L + 1 places of banned [B, K,
    N] become the words that would repeat an n-gram, and the end mark while it is too early. finished_scores
    [B, n] and finished_words [B, n, L] are in no order. done [B] says that no beam can better them any more.
    """
    articles, beams, longest = history.shape
    scale, best_scale = (step + 1) ** -length_penalty, longest**-length_penalty
    early_end = eos if step + 1 < min_length else -1
    if kernel:
        from fastdims_kernels import beam_select

        outputs: Any = _allocate(log_probs, ids, totals, history)
        state = (totals, history, banned, finished_scores, finished_words, done)
        beam_select.select(
            log_probs, ids, *state, *outputs, step, eos, pad, early_end, scale, best_scale, no_repeat_ngram
        )
        return outputs

    totals, places = (totals[..., None] + log_probs).flatten(1).topk(2 * beams)
    words = ids.flatten(1).gather(1, places).masked_fill_(totals == -math.inf, pad)
    parents = places // ids.shape[2] + beams * torch.arange(articles, device=ids.device)[:, None]
    ends = (words == eos) & (totals != -math.inf)
    history = history.flatten(0, 1)[parents]
    history[:, :, step] = words.masked_fill(ends, pad)

    scores = totals[:, :beams] * scale
    scores = scores if step + 1 == longest else scores.where(ends[:, :beams], -math.inf)
    best, chosen = torch.cat([finished_scores, scores], 1).sort(dim=1, descending=True, stable=True)
    count = finished_scores.shape[1]
    finished_scores.copy_(best[:, :count])
    finished_words.copy_(
        torch.cat([finished_words, history[:, :beams]], 1).take_along_dim(chosen[:, :count, None], 1)
    )

    alive = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beams]
    totals, history = totals.gather(1, alive), history.take_along_dim(alive[..., None], 1)
    if 0 < no_repeat_ngram <= step + 1:
        grams = history[..., : step + 1].unfold(2, no_repeat_ngram, 1)
        repeats = (grams[..., :-1] == grams[:, :, -1:, 1:]).all(3)
        banned[..., : step + 1] = F.pad(grams[..., -1].where(repeats, -1), (no_repeat_ngram - 1, 0), value=-1)
    banned[..., longest].fill_(early_end)
    torch.le(totals[:, 0] * best_scale, finished_scores[:, -1], out=done)
    return totals, history, words.gather(1, alive), parents.gather(1, alive)


def _trial(draw: Draw, *, beams: int, longest: int, n_best: int, no_repeat_ngram: int) -> Callable[[], Any]:
    articles, step, eos = 4, longest // 2, 3
    log_probs = (draw.normal(articles, beams, beams + 1).detach() - 5).sort(descending=True).values
    # A beam's candidates are distinct, and the few ids make n-grams repeat.
    ids = draw.ids(articles, beams, 1, below=3) + torch.arange(2, beams + 3, device=draw.device)
    totals = draw.normal(articles, beams).detach()
    history = F.pad(draw.ids(articles, beams, step, below=2) + 4, (0, longest - step))
    banned = history.new_full((articles, beams, longest + 1), -1)
    scores, words = (
        totals.new_full((articles, n_best), -math.inf),
        history.new_zeros(articles, n_best, longest),
    )
    done = history.new_zeros(articles, dtype=torch.bool)

    def select() -> tuple[Tensor, ...]:
        outputs = beam_select(
            log_probs,
            ids,
            totals,
            history,
            banned,
            finished_scores=scores,
            finished_words=words,
            done=done,
            step=step,
            eos=eos,
            pad=0,
            min_length=0,
            length_penalty=1.0,
            no_repeat_ngram=no_repeat_ngram,
            kernel=BEAM_SELECT.runs(totals, widths={}),
        )
        return *outputs, banned, scores.sort().values, words.sum(1), done

    return select


BEAM_SELECT = Kernel("beam selection kernel", _trial)
