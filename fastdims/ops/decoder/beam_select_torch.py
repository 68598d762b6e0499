"""One round of beam search in PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder.bundles import Rules, Selection, Standing


def select(
    *,
    log_probs: Tensor,
    ids: Tensor,
    totals: Tensor,
    history: Tensor,
    repeatable: Tensor | None,
    standing: Standing,
    rules: Rules,
) -> Selection:
    """As `beam_select`."""
    (articles, beams, longest), written = history.shape, rules.step + 1
    totals, candidates = (totals[..., None] + log_probs).flatten(1).topk(2 * beams)
    words = ids.flatten(1).gather(1, candidates).masked_fill_(totals == -math.inf, rules.pad)
    parents = candidates // ids.shape[2] + beams * torch.arange(articles, device=ids.device)[:, None]
    ends = (words == rules.eos) & (totals != -math.inf)
    history = history.flatten(0, 1)[parents]
    history[:, :, rules.step] = words.masked_fill(ends, rules.pad)

    scores = totals[:, :beams] * written**-rules.length_penalty
    scores = scores if written == longest else scores.where(ends[:, :beams], -math.inf)
    best, chosen = torch.cat([standing.finished_scores, scores], 1).sort(dim=1, descending=True, stable=True)
    n_best = standing.finished_scores.shape[1]
    hypotheses = torch.cat([standing.finished_words, history[:, :beams]], 1)
    standing.finished_scores.copy_(best[:, :n_best])
    standing.finished_words.copy_(hypotheses.take_along_dim(chosen[:, :n_best, None], 1))

    alive = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beams]
    selection = Selection(
        totals=totals.gather(1, alive),
        history=history.take_along_dim(alive[..., None], 1),
        words=words.gather(1, alive),
        parents=parents.gather(1, alive),
    )
    _ban(standing.banned, selection, repeatable, rules)
    best_possible = selection.totals[:, 0] * longest**-rules.length_penalty
    torch.le(best_possible, standing.finished_scores[:, -1], out=standing.done)
    return selection


def _ban(banned: Tensor, selection: Selection, repeatable: Tensor | None, rules: Rules) -> None:
    longest, written, size = selection.history.shape[2], rules.step + 1, rules.no_repeat_ngram
    if 0 < size <= written:
        ngrams = selection.history[..., :written].unfold(2, size, 1)
        repeats = (ngrams[..., :-1] == ngrams[:, :, -1:, 1:]).all(3)
        banned[..., :written] = F.pad(ngrams[..., -1].where(repeats, -1), (size - 1, 0), value=-1)
    banned[..., longest].fill_(rules.eos if written < rules.min_length else -1)
    if repeatable is not None:
        may_repeat = (selection.words[..., None] == repeatable[:, None]).any(2)
        banned[..., longest + 1] = selection.words.masked_fill(may_repeat, -1)
