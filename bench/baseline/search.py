"""The usual batched beam search, for the textbook model and the strong one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bench.baseline.model import Article, State, TextbookDIMS
from fastdims.model.batch import Batch
from fastdims.model.config import BOS, EOS, PAD, UNK
from fastdims.settings import SearchSettings


class Search(NamedTuple):
    """Every shape is the same at each step, so one compiled step serves them all."""

    index: Tensor
    state: State
    history: Tensor  # [B * K, 1 + L], from BOS
    totals: Tensor  # [B, K]
    best_words: Tensor  # [B, n, L]
    best_scores: Tensor  # [B, n]


def banned_words(history: Tensor, index: Tensor, source: Tensor, settings: SearchSettings) -> Tensor:
    """[B * K, N]: what may not come next, padded with UNK. `source` has a row for each beam."""
    never = torch.arange(BOS + 1, device=index.device).expand(len(history), -1)
    banned = [never, torch.where(index < settings.min_length, EOS, UNK).expand(len(history), 1)]
    if settings.no_repeat_ngram:  # a word follows itself only where it does in the article
        last = history.index_select(1, index[None])
        doubled = ((source[:, 1:] == last) & (source[:, :-1] == last)).any(1, keepdim=True)
        banned.append(last.masked_fill(doubled, UNK))
    if 0 < (size := settings.no_repeat_ngram) <= settings.max_length:
        positions = torch.arange(history.shape[1], device=index.device)
        grams = history[:, 1:].unfold(1, size, 1)
        recent = history.index_select(1, (index - size + 2 + positions[: size - 1]).clamp(min=0))
        repeats = (grams[..., :-1] == recent[:, None]).all(2) & (positions[size:] <= index)
        banned.append(grams[..., -1].where(repeats, UNK))
    return torch.cat(banned, 1)


def advance(
    model: TextbookDIMS,
    article: Article,
    source: Tensor,
    search: Search,
    settings: SearchSettings,
    one_beam: bool = False,
) -> Search:
    """With `one_beam`, as at the start, only each article's first beam is alive and reads the vocabulary."""
    index, state, history, totals, best_words, best_scores = search
    (articles, beams), longest, decoder = totals.shape, settings.max_length, model.decoder
    positions = torch.arange(1 + longest, device=index.device)

    embedded = model.embed(history.index_select(1, index[None])[:, 0])
    state, attention = decoder.step(decoder.inputs(embedded), state, article)
    hidden, gate_logit = decoder.output(torch.cat([state.hidden, state.context], 1), embedded)
    banned = banned_words(history, index, source.repeat_interleave(beams, 0), settings)
    if one_beam:
        hidden, gate_logit, attention, banned = (t[::beams] for t in (hidden, gate_logit, attention, banned))
    log_probs, ids = model.next_words(hidden, gate_logit, attention, source, banned, k=beams + 1)
    if one_beam:
        ids = ids.expand(-1, beams, -1).contiguous()

    totals, picks = (log_probs.view(articles, -1, beams + 1) + totals[..., None]).flatten(1).topk(2 * beams)
    words = ids.view(articles, -1).gather(1, picks)
    rows = picks // (beams + 1) + beams * torch.arange(articles, device=index.device)[:, None]
    history = torch.where(positions == index + 1, words.where(words != EOS, PAD)[..., None], history[rows])

    ending = (words[:, :beams] == EOS) | (index + 1 == longest)
    ended = (totals[:, :beams] / (index + 1) ** settings.length_penalty).where(ending, -torch.inf)
    best_scores, kept = torch.cat([best_scores, ended], 1).topk(settings.n_best)
    best_words = torch.cat([best_words, history[:, :beams, 1:]], 1).take_along_dim(kept[..., None], 1)

    totals, alive = totals.where(words != EOS, -torch.inf).topk(beams)
    rows = rows.gather(1, alive).flatten()
    history = history.take_along_dim(alive[..., None], 1).flatten(0, 1)
    return Search(
        index + 1, State._make(field[rows] for field in state), history, totals, best_words, best_scores
    )


@torch.no_grad()
def predict(
    model: TextbookDIMS,
    batch: Batch,
    settings: SearchSettings,
    step: Callable = advance,
    early_exit: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Words, their scores and the covers' scores, as `fastdims.model.predictor.Predictor` gives them."""
    article, state, covers = model.encode(batch)
    articles, beams, device = len(batch.source), settings.beams, batch.source.device

    article, source = model.for_beams(article, beams), batch.source
    state = State._make(field.repeat_interleave(beams, 0) for field in state)
    history = torch.full((articles * beams, 1 + settings.max_length), PAD, device=device)
    history[:, 0].fill_(BOS)
    totals = torch.full(
        (articles, beams),
        -torch.inf,
        dtype=torch.promote_types(state.cell.dtype, torch.float32),
        device=device,
    )
    totals[:, 0].zero_()
    best_words = history.new_zeros(articles, settings.n_best, settings.max_length)
    search = Search(
        history.new_zeros(()),
        state,
        history,
        totals,
        best_words,
        totals.new_full(best_words.shape[:2], -torch.inf),
    )
    for index in range(settings.max_length):
        one_beam = index == 0 and device.type == "cpu"  # a GPU gains more from having one compiled step
        search = step(model, article, source, search, settings, one_beam)
        if early_exit and (device.type == "cpu" or index % 6 == 5):
            reachable = search.totals[:, 0] / settings.max_length**settings.length_penalty
            if (reachable <= search.best_scores[:, -1]).all():
                break
    return search.best_words, search.best_scores, covers
