"""Beam search over any step function, batched over articles and wholly in tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.beam_select import BEAM_SELECT, beam_select
from fastdims.settings import SearchSettings

_STEPS_A_STAGE = 6  # a GPU is asked whether all articles are done only this often


class Beams(NamedTuple):
    """What a step function is given."""

    words: Tensor
    """[B, K]: each beam's last word."""
    parents: Tensor
    """[B, K]: the row of the last step, out of B * K, that each beam continues. Reorder your state by it."""
    banned: Tensor
    """[B, K, N]: words that may not come next, padded with -1."""
    k: int
    """How many candidates a beam needs."""


StepFunction = Callable[[Beams], Tensor | tuple[Tensor, Tensor]]
"""Returns log-probabilities [B, K, V]; or the best `k` that are not banned with their ids, each [B, K, k]."""


class Hypotheses(NamedTuple):
    words: Tensor
    """[B, n_best, max_length], without the end mark, padded."""
    scores: Tensor
    """[B, n_best]; -inf where fewer hypotheses are possible."""


class Progress(NamedTuple):
    unordered: Hypotheses
    done: Tensor


def beam_search(
    step: StepFunction,
    articles: int,
    settings: SearchSettings,
    *,
    bos: int,
    eos: int,
    pad: int,
    never: Sequence[int] = (),
    device: torch.device | str = "cpu",
) -> Hypotheses:
    """Each article's best hypotheses, best first. The ids `never` are not produced.

    An article stops when no beam could better its hypotheses, so its result does not depend on its batch.
    """
    with torch.no_grad():
        return finish(search_stages(step, articles, settings, bos, eos, pad, never, torch.device(device)))


def finish(stages: Iterable[Progress]) -> Hypotheses:
    """Run stages until every article is done."""
    for progress in stages:
        if progress.done.all():
            break
    scores, order = progress.unordered.scores.sort(dim=1, descending=True, stable=True)
    return Hypotheses(progress.unordered.words.take_along_dim(order[..., None], 1), scores)


def search_stages(
    step: StepFunction,
    articles: int,
    settings: SearchSettings,
    bos: int,
    eos: int,
    pad: int,
    never: Sequence[int],
    device: torch.device,
    *,
    present: Tensor | None = None,
    keep: Callable[[Tensor], None] | None = None,
) -> Iterator[Progress]:
    """The search, paused every few steps. No stage reads anything back, so each can be a CUDA graph.

    Articles that are not `present` [B] are done from the start. Given `keep`, the search drops the articles
    that are done after every step, which does read back, and tells `keep` which of the last step's go on.
    """
    beams, longest = settings.beams, settings.max_length

    def filled(value: float, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.full((articles, *shape), value, dtype=dtype, device=device)

    totals, history = filled(-math.inf, beams, dtype=torch.float32), filled(pad, beams, longest)
    totals[:, 0].copy_(filled(0.0, dtype=torch.float32) if present is None else present.float().log())
    words, parents = filled(bos, beams), torch.arange(articles * beams, device=device).view(articles, beams)
    banned = filled(-1, beams, longest + 1 + len(never))
    for place, word in enumerate([eos if settings.min_length else -1, *never], longest):
        banned[..., place].fill_(word)
    result = Hypotheses(
        filled(pad, settings.n_best, longest), filled(-math.inf, settings.n_best, dtype=torch.float32)
    )
    finished, done, running = result, filled(False, dtype=torch.bool), None
    widths = {
        "beams": beams,
        "longest": longest,
        "n_best": settings.n_best,
        "no_repeat_ngram": settings.no_repeat_ngram,
    }
    rules = (
        eos,
        pad,
        settings.min_length,
        settings.length_penalty,
        settings.no_repeat_ngram,
        BEAM_SELECT.runs(totals, widths),
    )

    for index in range(longest):
        log_probs, ids = _candidates(step(Beams(words, parents, banned, beams + 1)), banned, beams + 1)
        state = (totals, history, banned, finished.scores, finished.words, done)
        totals, history, words, parents = beam_select(log_probs.float(), ids, *state, index, *rules)
        if running is not None:
            result.words[running], result.scores[running] = finished
        if keep or (index + 1) % _STEPS_A_STAGE == 0 or index + 1 == longest:
            yield Progress(result, done)
        if keep and done.any():
            kept = (~done).nonzero()[:, 0]
            running, finished = (
                kept if running is None else running[kept],
                Hypotheses._make(t[kept] for t in finished),
            )
            totals, history, words, parents, banned, done = (
                tensor[kept] for tensor in (totals, history, words, parents, banned, done)
            )
            keep(kept)


def _candidates(output: Tensor | tuple[Tensor, Tensor], banned: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if not isinstance(output, Tensor):
        if any(part.shape != (*banned.shape[:2], k) for part in output):
            raise ValueError(f"step must return two tensors of the shape {[*banned.shape[:2], k]}")
        return output
    if output.shape[:-1] != banned.shape[:2]:
        raise ValueError(
            f"step must return the shape [B={len(banned)}, K={k - 1}, V], not {list(output.shape)}"
        )
    vocabulary = output.shape[2]
    padded = F.pad(output, (0, k), value=-math.inf)
    padded.scatter_(2, banned.where((banned >= 0) & (banned < vocabulary), vocabulary), -math.inf)
    return padded.topk(k)[:2]
