"""One round of beam search: choose, finish, reorder and block, in one launch and with nothing read back.

An article's candidates are ranked by total log-probability. The best K that do not end go on. One that ends
within the first K ranks replaces the worst finished hypothesis, if it scores higher.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder import beam_select_torch
from fastdims.ops.decoder.bundles import Rules, Selection, Standing
from fastdims.ops.dispatch import custom_op
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def beam_select(
    *,
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    repeatable: Tensor | None,
    standing: Standing,
    rules: Rules,
) -> Selection:
    """Chooses the beams that go on, and updates `standing`.

    Args:
        log_probs: float32 [B, K, K + 1], of each beam's best next words.
        ids: [B, K, K + 1]. Those words.
        totals: float32 [B, K]. Each beam's log-probability so far.
        history: [B, K, L]. Each beam's words so far.
        repeatable: [B, R], padded with -1. The only words that may follow themselves; None allows all.
        standing: The bans and the finished hypotheses.
        rules: The step, the special ids and the limits.
    """
    widths = {
        "beams": history.shape[1],
        "longest": history.shape[2],
        "n_best": standing.finished_scores.shape[1],
        "no_repeat_ngram": rules.no_repeat_ngram,
        "no_stutter": repeatable is not None,
    }
    outputs = _beam_select(
        log_probs=log_probs,
        ids=ids,
        totals=totals,
        history=history,
        repeatable=repeatable,
        standing=list(standing),
        **rules._asdict(),
        kernel=_KERNEL.runs(totals, widths),
    )
    return Selection(*outputs)


def _empty_selection(totals: Tensor, history: Tensor) -> Selection:
    return Selection(
        totals=totals.new_empty(totals.shape),
        history=history.new_empty(history.shape),
        words=history.new_empty(totals.shape),
        parents=history.new_empty(totals.shape),
    )


@custom_op(_empty_selection, mutates=("standing",))
def _beam_select(
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    repeatable: Tensor | None,
    standing: list[Tensor],
    step: int,
    eos: int,
    pad: int,
    min_length: int,
    length_penalty: float,
    no_repeat_ngram: int,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    select = beam_select_torch.select
    if kernel:
        from fastdims_kernels.decoder import beam_select

        select = partial(beam_select.select, selection=_empty_selection(totals, history))
    return select(
        log_probs=log_probs,
        ids=ids,
        totals=totals,
        history=history,
        repeatable=repeatable,
        standing=Standing(*standing),
        rules=Rules(step, eos, pad, min_length, length_penalty, no_repeat_ngram),
    )


def _trial(
    draw: Draw, *, beams: int, longest: int, n_best: int, no_repeat_ngram: int, no_stutter: bool
) -> Callable[[], Any]:
    articles, step, eos = 4, longest // 2, 3
    log_probs = (draw.normal(articles, beams, beams + 1).detach() - 5).sort(descending=True).values
    # A beam's candidates are distinct, and the few ids make n-grams repeat.
    ids = draw.ids(articles, beams, 1, below=3) + torch.arange(2, beams + 3, device=draw.device)
    totals = draw.normal(articles, beams).detach()
    history = F.pad(draw.ids(articles, beams, step, below=2) + 4, (0, longest - step))
    repeatable = None
    if no_stutter:  # in more than one of the kernel's tiles
        repeatable = F.pad(draw.ids(articles, 4, below=beams + 4), (126, 0), value=-1)
    standing = Standing(
        banned=history.new_full((articles, beams, longest + 2), -1),
        finished_scores=totals.new_full((articles, n_best), -math.inf),
        finished_words=history.new_zeros(articles, n_best, longest),
        done=history.new_zeros(articles, dtype=torch.bool),
    )
    rules = Rules(step, eos, pad=0, min_length=0, length_penalty=1.0, no_repeat_ngram=no_repeat_ngram)

    def select() -> tuple[Selection, Standing]:
        selection = beam_select(
            log_probs=log_probs,
            ids=ids,
            totals=totals,
            history=history,
            repeatable=repeatable,
            standing=standing,
            rules=rules,
        )
        return selection, standing._replace(  # the finished hypotheses are in no order
            finished_scores=standing.finished_scores.sort().values,
            finished_words=standing.finished_words.sum(1),
        )

    return select


_KERNEL = Kernel("beam selection kernel", _trial)
