"""Beam search over any step function, batched over articles and wholly in tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder.beam_select import beam_select
from fastdims.ops.decoder.bundles import Rules, Selection, Standing
from fastdims.settings import SearchSettings

_STEPS_A_STAGE = 6  # a GPU is asked whether all articles are done only this often


class Beams(NamedTuple):
    """What a step function is given, for B articles with K beams each.

    Example:
        >>> def step(beams: Beams) -> Tensor:
        ...     return bigram_log_probs[beams.words]
    """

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
    """What `beam_search` finds.

    Example:
        >>> words, scores = beam_search(step, 2, SearchSettings(), bos=2, eos=3, pad=0)
    """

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
    """Finds each article's best hypotheses.

    An article stops when no beam could better its hypotheses, so its result does not depend on its batch.

    Args:
        step: Called once a step with `Beams`. Returns log-probabilities [B, K, V]; or the best `beams.k`
            words that are not banned, as log-probabilities and ids [B, K, k].
        articles: B.
        settings: The number of beams K, the limits on length and the blocking of repeats.
        bos: The word before the first.
        eos: The end mark.
        pad: Fills a hypothesis after its last word.
        never: Ids that are not produced.
        device: Where `step` takes and returns its tensors.

    Returns:
        Words [B, n_best, max_length] and scores [B, n_best], best first.

    Example:
        >>> bigrams = torch.randn(50, 50).log_softmax(1)
        >>> step = lambda beams: bigrams[beams.words]
        >>> words, scores = beam_search(step, 2, SearchSettings(), bos=2, eos=3, pad=0)
    """
    with torch.no_grad():
        return finish(
            search_stages(step, articles, settings, bos=bos, eos=eos, pad=pad, never=never, device=device)
        )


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
    *,
    bos: int,
    eos: int,
    pad: int,
    never: Sequence[int],
    device: torch.device | str,
    present: Tensor | None = None,
    repeatable: Tensor | None = None,
) -> Iterator[Progress]:
    """The search, paused every few steps. No stage reads anything back, so each can be a CUDA graph.

    Articles that are not `present` [B] are done from the start. Given `repeatable` [B, R], no other word
    follows itself.
    """
    beams, longest = settings.beams, settings.max_length

    def filled(value: float, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.full((articles, *shape), value, dtype=dtype, device=device)

    selection = Selection(
        totals=filled(-math.inf, beams, dtype=torch.float32),
        history=filled(pad, beams, longest),
        words=filled(bos, beams),
        parents=torch.arange(articles * beams, device=device).view(articles, beams),
    )
    selection.totals[:, 0].copy_(
        filled(0.0, dtype=torch.float32) if present is None else present.float().log()
    )
    standing = Standing(
        banned=filled(-1, beams, longest + 2 + len(never)),
        finished_scores=filled(-math.inf, settings.n_best, dtype=torch.float32),
        finished_words=filled(pad, settings.n_best, longest),
        done=filled(False, dtype=torch.bool),
    )
    if settings.min_length:
        standing.banned[..., longest].fill_(eos)
    for column, word in enumerate(never, longest + 2):
        standing.banned[..., column].fill_(word)
    result = Hypotheses(words=standing.finished_words, scores=standing.finished_scores)

    for index in range(longest):
        output = step(Beams(selection.words, selection.parents, standing.banned, k=beams + 1))
        log_probs, ids = _candidates(output, standing.banned, k=beams + 1)
        selection = beam_select(
            log_probs=log_probs.float(),
            ids=ids,
            totals=selection.totals,
            history=selection.history,
            repeatable=repeatable,
            standing=standing,
            rules=Rules(
                step=index,
                eos=eos,
                pad=pad,
                min_length=settings.min_length,
                length_penalty=settings.length_penalty,
                no_repeat_ngram=settings.no_repeat_ngram,
            ),
        )
        if (index + 1) % _STEPS_A_STAGE == 0 or index + 1 == longest:
            yield Progress(result, standing.done)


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
    best = padded.topk(k)
    return best.values, best.indices
