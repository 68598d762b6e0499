"""An article's and a summary's embeddings, with both kinds of dropout. See `fastdims.ops.embedding`.

A token is a position in [B, S + T]. A word's gradient is summed at its first token, by atomic adds in
float64: their order changes from run to run, but by far less than the result's own rounding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, load_tile, store_tile


@launcher
def forward(
    *,
    weight: Tensor,
    source: Tensor,
    source_length: Tensor,
    target: Tensor | None,
    word_noise: Tensor | None,
    kept: Tensor | None,
    article: Tensor,
    previous: Tensor,
    mean: Tensor,
    ids: Tensor,
    first_tokens: Tensor,
    bos: int,
    unknown: int,
    word_dropout: float,
    scale: float,
) -> None:
    """Fills the embeddings and each token's id, and lowers each word's `first_tokens` to its first token."""
    _embed[len(source), triton.cdiv(weight.shape[1], 32)](
        weight=weight, source=source, source_length=source_length, target=target, word_noise=word_noise,
        kept=kept, article=article, previous=previous, mean=mean, ids=ids, first_tokens=first_tokens,
        words=source.shape[1], steps=previous.shape[1], vocabulary=len(weight), bos=bos, unknown=unknown,
        word_dropout=word_dropout, scale=scale, WIDTH=weight.shape[1], BLOCK_M=128, BLOCK_N=32,
    )  # fmt: skip


@launcher
def backward(
    *,
    source_length: Tensor,
    kept: Tensor | None,
    ids: Tensor,
    first_tokens: Tensor,
    d_article: Tensor,
    d_previous: Tensor | None,
    d_mean: Tensor | None,
    d_weight: Tensor,
    scale: float,
) -> None:
    """Fills `d_weight`."""
    (batch, tokens), (vocabulary, width) = ids.shape, d_weight.shape
    sums = d_weight.new_zeros(ids.numel(), width, dtype=torch.float64)
    tiles: dict[str, Any] = {"WIDTH": width, "BLOCK_M": 16, "BLOCK_N": 128}
    column_tiles = triton.cdiv(width, tiles["BLOCK_N"])
    _sum_by_word[batch, triton.cdiv(tokens, tiles["BLOCK_M"]), column_tiles](
        source_length=source_length, kept=kept, ids=ids, first_tokens=first_tokens, d_article=d_article,
        d_previous=d_previous, d_mean=d_mean, sums=sums, words=d_article.shape[1], tokens=tokens, **tiles,
    )  # fmt: skip
    _store_rows[triton.cdiv(vocabulary, tiles["BLOCK_M"]), column_tiles](
        sums=sums, first_tokens=first_tokens, d_weight=d_weight, vocabulary=vocabulary,
        token_count=ids.numel(), scale=scale, **tiles,
    )  # fmt: skip


@triton.jit(do_not_specialize=["words", "steps", "vocabulary", "bos", "unknown"])
def _embed(
    weight, source, source_length, target, word_noise, kept, article, previous, mean, ids, first_tokens,
    words, steps, vocabulary, bos, unknown, word_dropout, scale,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one row's tokens."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    length = tl.load(source_length + row)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, words + steps, BLOCK_M):
        positions = start + tl.arange(0, BLOCK_M)
        step, tokens = positions - words, row * (words + steps) + positions
        in_article, inside = step < 0, step < steps
        word = tl.load(source + row * words + positions, in_article, other=bos).to(tl.int64)
        if target is not None:
            earlier = tl.load(target + row * steps + step - 1, inside & (step > 0), other=bos)
            word = tl.where(in_article, word, earlier.to(tl.int64))
        is_unknown = (word < 0) | (word >= vocabulary)
        if word_noise is not None:
            is_unknown |= tl.load(word_noise + tokens, inside, other=1.0) < word_dropout
        word = tl.where(is_unknown, unknown, word)
        if tl.program_id(1) == 0:
            tl.store(ids + tokens, word, inside)
            tl.atomic_min(first_tokens + word, tokens.to(tl.int32), inside, sem="relaxed")

        values = load_tile(weight, word, inside, columns, WIDTH).to(tl.float32)
        if kept is not None:
            values *= load_tile(kept, tokens, inside, columns, WIDTH).to(tl.float32) * scale
        store_tile(article, row * words + positions, in_article, columns, WIDTH, values)
        if target is not None:
            store_tile(previous, row * steps + step, inside & (step >= 0), columns, WIDTH, values)
        total += tl.sum(tl.where((in_article & (positions < length))[:, None], values, 0.0), 0)
    tl.store(mean + row * WIDTH + columns, total / tl.maximum(length, 1).to(tl.float32), columns < WIDTH)


@triton.jit(do_not_specialize=["words", "tokens"])
def _sum_by_word(
    source_length, kept, ids, first_tokens, d_article, d_previous, d_mean, sums, words, tokens,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row, positions = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_article, inside = positions < words, positions < tokens
    gradient = load_tile(d_article, row * words + positions, in_article, columns, WIDTH).to(tl.float32)
    if d_previous is not None:
        steps = row * (tokens - words) + positions - words
        gradient += load_tile(d_previous, steps, inside & (positions >= words), columns, WIDTH).to(tl.float32)
    if d_mean is not None:
        length = tl.load(source_length + row)
        of_mean = tl.load(d_mean + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
        of_mean /= tl.maximum(length, 1).to(tl.float32)
        gradient += tl.where((in_article & (positions < length))[:, None], of_mean[None, :], 0.0)
    if kept is not None:
        gradient *= load_tile(kept, row * tokens + positions, inside, columns, WIDTH).to(tl.float32)
    word = tl.load(ids + row * tokens + positions, inside, other=0)
    first = tl.load(first_tokens + word, inside, other=0).to(tl.int64)
    # Padding's gradient is zero, so its many tokens do not queue at one address.
    adds = inside[:, None] & (columns < WIDTH)[None, :] & (gradient != 0)
    tl.atomic_add(
        sums + first[:, None] * WIDTH + columns[None, :], gradient.to(tl.float64), adds, sem="relaxed"
    )


@triton.jit(do_not_specialize=["vocabulary", "token_count"])
def _store_rows(
    sums, first_tokens, d_weight, vocabulary, token_count, scale,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    words = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = tl.load(first_tokens + words, words < vocabulary, other=token_count)
    total = load_tile(sums, first, first < token_count, columns, WIDTH).to(tl.float32)
    store_tile(d_weight, words, words < vocabulary, columns, WIDTH, total * scale)
