"""The embeddings of an article and of the words before a summary's, with word dropout and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.ops.dispatch import custom_op, register_gradient, runs_natively
from fastdims.ops.dropout import dropout as drop
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


class Embedded(NamedTuple):
    article: Tensor
    """[B, S, E]."""
    previous: Tensor | None
    """[B, T, E]: the word before each target word."""
    mean: Tensor | None
    """[B, E]: over the article's words."""


class _Dropout(NamedTuple):
    """The random draws for [B, S + T] tokens. Each is None where nothing is drawn beforehand."""

    word_rate: float
    word_noise: Tensor | None
    rate: float
    kept: Tensor | None


def embed(
    embedding: nn.Embedding,
    source: Tensor,
    source_length: Tensor,
    target: Tensor | None,
    *,
    bos: int,
    unknown: int,
    with_mean: bool,
    word_dropout: float = 0.0,
    dropout: float = 0.0,
) -> Embedded:
    """Looks up `source` [B, S], and `target` [B, T] shifted after `bos`, at once, for one gradient.

    Ids past the vocabulary, and a share `word_dropout` of all, are read as `unknown`.
    """
    weight = embedding.weight
    tokens = (source.shape[0], source.shape[1] + (0 if target is None else target.shape[1]))
    word_noise = torch.rand(tokens, device=source.device, dtype=torch.float32) if word_dropout else None
    kept = None
    if dropout and not runs_natively(weight):  # the CPU's own kernel draws faster
        kept = weight.new_empty(*tokens, weight.shape[1]).bernoulli_(1 - dropout)
    draws = _Dropout(word_rate=word_dropout, word_noise=word_noise, rate=dropout, kept=kept)
    return _embed(weight, source, source_length, target, draws, bos, unknown, with_mean, embedding.sparse)


def _embed(
    weight: Tensor,
    source: Tensor,
    source_length: Tensor,
    target: Tensor | None,
    draws: _Dropout,
    bos: int,
    unknown: int,
    with_mean: bool,
    sparse: bool,
) -> Embedded:
    widths = {
        "width": weight.shape[1],
        "teaching": target is not None,
        "with_mean": with_mean,
        "word_dropout": draws.word_noise is not None,
        "dropout": draws.kept is not None,
    }
    deterministic = torch.are_deterministic_algorithms_enabled()  # the kernel sums by atomic adds
    if source.numel() and not deterministic and _KERNEL.runs(weight, widths):
        article, previous, mean, _, _ = _embedding(
            weight=weight, source=source, source_length=source_length, target=target,
            word_noise=draws.word_noise, kept=draws.kept, bos=bos, unknown=unknown,
            word_dropout=draws.word_rate, scale=1 / (1 - draws.rate),
        )  # fmt: skip
        return Embedded(article, None if target is None else previous, mean if with_mean else None)

    ids, words = source, source.shape[1]
    if target is not None:
        ids = torch.cat([source, torch.full_like(source[:, :1], bos), target[:, :-1]], 1)
    is_unknown = ids >= weight.shape[0]
    if draws.word_noise is not None:
        is_unknown |= draws.word_noise < draws.word_rate
    article, previous = F.embedding(ids.masked_fill(is_unknown, unknown), weight, sparse=sparse), None
    if draws.kept is not None:
        article = article * (draws.kept / (1 - draws.rate))
    elif draws.rate:
        article = drop(article, draws.rate, training=True)
    if target is not None:
        article, previous = article.split([words, ids.shape[1] - words], 1)
        previous = previous.contiguous()
    if not with_mean:
        return Embedded(article, previous, mean=None)
    total = (article * length_mask(source_length, words)[..., None]).sum(1)
    return Embedded(article, previous, mean=total / source_length.clamp(min=1)[:, None])


def _allocate_forward(
    weight: Tensor, source: Tensor, target: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (batch, words), steps, width = source.shape, 0 if target is None else target.shape[1], weight.shape[1]
    return (
        weight.new_empty(batch, words, width),
        weight.new_empty(batch, steps, width),
        weight.new_empty(batch, width),
        weight.new_empty(batch, words + steps, dtype=torch.int32),
        weight.new_empty(weight.shape[0], dtype=torch.int32),
    )


@custom_op(_allocate_forward)
def _embedding(
    weight: Tensor,
    source: Tensor,
    source_length: Tensor,
    target: Tensor | None,
    word_noise: Tensor | None,
    kept: Tensor | None,
    bos: int,
    unknown: int,
    word_dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also returns, for the gradient, each token's id and each word's first token."""
    from fastdims_kernels import embedding as kernels

    article, previous, mean, ids, first_tokens = _allocate_forward(weight, source, target)
    kernels.forward(
        weight=weight, source=source, source_length=source_length, target=target, word_noise=word_noise,
        kept=kept, article=article, previous=previous, mean=mean, ids=ids,
        first_tokens=first_tokens.fill_(ids.numel()), bos=bos, unknown=unknown, word_dropout=word_dropout,
        scale=scale,
    )  # fmt: skip
    return article, previous, mean, ids, first_tokens


@custom_op(lambda weight: weight.new_empty(weight.shape))
def _embedding_backward(
    weight: Tensor,
    source: Tensor,
    source_length: Tensor,
    kept: Tensor | None,
    scale: float,
    ids: Tensor,
    first_tokens: Tensor,
    d_article: Tensor | None,
    d_previous: Tensor | None,
    d_mean: Tensor | None,
) -> Tensor:
    from fastdims_kernels import embedding as kernels

    d_weight = weight.new_empty(weight.shape)
    kernels.backward(
        source_length=source_length, kept=kept, ids=ids, first_tokens=first_tokens,
        d_article=weight.new_zeros(*source.shape, weight.shape[1]) if d_article is None else d_article,
        d_previous=d_previous, d_mean=d_mean, d_weight=d_weight, scale=scale,
    )  # fmt: skip
    return d_weight


register_gradient(
    _embedding,
    _embedding_backward,
    outputs=("article", "previous", "mean", "ids", "first_tokens"),
    gradients=("weight",),
)


def _trial(
    draw: Draw,
    *,
    width: int = 16,
    teaching: bool = True,
    with_mean: bool = True,
    word_dropout: bool = True,
    dropout: bool = True,
) -> Callable[[], Any]:
    rows, words, steps, vocabulary = 4, 150, 9, 200
    tokens = (rows, words + steps if teaching else words)
    call = partial(
        _embed,
        weight=draw.normal(vocabulary, width),
        source=draw.ids(rows, words, below=vocabulary + 20),
        source_length=draw.lengths(rows, words),
        target=draw.ids(rows, steps, below=vocabulary + 20) if teaching else None,
        draws=_Dropout(
            word_rate=0.25,
            word_noise=draw.ids(*tokens, below=16) / 16 if word_dropout else None,
            rate=0.5 if dropout else 0.0,
            kept=draw.ids(*tokens, width, below=2).to(draw.dtype) if dropout else None,
        ),
        bos=2,
        unknown=1,
        with_mean=with_mean,
        sparse=False,
    )
    return lambda: [tensor for tensor in call() if tensor is not None]


_KERNEL = Kernel("embedding kernel", _trial)
