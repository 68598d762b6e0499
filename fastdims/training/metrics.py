"""ROUGE for Chinese and English, ranking scores for covers, and bootstrap intervals."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Literal

import numpy as np

from fastdims.text.words import clean, split_words

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
RECALL_AT = (1, 2, 5)


def rouge_words(text: str) -> list[str]:
    return [word for word in split_words(clean(text).lower()) if any(map(str.isalnum, word))]


def rouge_characters(text: str) -> list[str]:
    return [character for character in clean(text).lower() if character.isalnum()]


def rouge(
    references: Sequence[str], summaries: Sequence[str], level: Literal["word", "character"] = "word"
) -> np.ndarray:
    """[pairs, 3, 3]: ROUGE-1, -2 and -L, each as precision, recall and F1, from 0 to 1.

    Letter case and punctuation do not count, and nothing is stemmed.
    """
    from rouge_score.rouge_scorer import RougeScorer

    # The scorer's own tokenizer drops every Chinese character.
    tokenizer = SimpleNamespace(tokenize=rouge_words if level == "word" else rouge_characters)
    scorer = RougeScorer(ROUGE_TYPES, tokenizer=tokenizer)
    scores = (scorer.score(*pair) for pair in zip(references, summaries, strict=True))
    return np.array([[score[name] for name in ROUGE_TYPES] for score in scores], float).reshape(-1, 3, 3)


def ranking(scores: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """[rows, 4]: average precision, then recall at 1, 2 and 5, of `scores` [rows, N] with -inf on padding.

    Frames that tie with the cover count as if in a random order, so equal scores measure chance.
    """
    scores = np.where(np.isnan(scores), np.finfo(scores.dtype).min, scores)
    of_cover = np.take_along_axis(scores, covers[:, None], axis=1)
    better = (scores > of_cover).sum(axis=1, keepdims=True)
    tied = (scores == of_cover).sum(axis=1, keepdims=True)
    ranks = np.arange(1, scores.shape[1] + 1)
    chance_of_rank = ((ranks > better) & (ranks <= better + tied)) / tied
    return chance_of_rank @ np.stack([1 / ranks, *(ranks <= k for k in RECALL_AT)], axis=1)


def bootstrap_interval(values: np.ndarray, resamples: int = 1000) -> np.ndarray:
    """[2, columns]: the 95% percentile interval of the mean of each column of `values` [rows, columns]."""
    random, rows = np.random.default_rng(0), len(values)
    means = [np.bincount(random.integers(rows, size=rows), minlength=rows) @ values for _ in range(resamples)]
    return np.percentile(means, [2.5, 97.5], axis=0) / rows
