"""ROUGE for Chinese and English, ranking scores for covers, and bootstrap intervals."""

import unicodedata
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Literal

import numpy as np

from fastdims.text.words import clean, split_words

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
RECALL_AT = (1, 2, 5)


def rouge_words(text: str) -> list[str]:
    """Splits a text for word-level ROUGE.

    Args:
        text: A summary or its reference.

    Returns:
        Its words in lower case, without punctuation.

    Example:
        >>> rouge_words("Rain, again!")
        ['rain', 'again']
    """
    return [word for word in split_words(clean(text).lower()) if any(map(_spells_a_word, word))]


def _rouge_characters(text: str) -> list[str]:
    return [character for character in clean(text).lower() if _spells_a_word(character)]


def _spells_a_word(character: str) -> bool:
    """True of letters, digits, and the vowel signs and tone marks of scripts such as Hindi and Thai."""
    if character.isalnum():
        return True
    styles_an_emoji = "\ufe00" <= character <= "\ufe0f"
    return unicodedata.category(character) in ("Mn", "Mc") and not styles_an_emoji


def rouge(
    references: Sequence[str], summaries: Sequence[str], level: Literal["word", "character"] = "word"
) -> np.ndarray:
    """Scores summaries by ROUGE. Letter case and punctuation do not count, and nothing is stemmed.

    Args:
        references: The true summaries.
        summaries: One summary for each reference.
        level: Whether words or characters are compared.

    Returns:
        [pairs, 3, 3]: ROUGE-1, -2 and -L, each as precision, recall and F1, from 0 to 1.

    Example:
        >>> rouge(["heavy rain"], ["Rain!"])[0, 0].round(2).tolist()
        [1.0, 0.5, 0.67]
    """
    from rouge_score.rouge_scorer import RougeScorer

    # The scorer's own tokenizer drops every Chinese character.
    tokenizer = SimpleNamespace(tokenize=rouge_words if level == "word" else _rouge_characters)
    scorer = RougeScorer(ROUGE_TYPES, tokenizer=tokenizer)
    scores = (scorer.score(*pair) for pair in zip(references, summaries, strict=True))
    return np.array([[score[name] for name in ROUGE_TYPES] for score in scores], float).reshape(-1, 3, 3)


def ranking(scores: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """Scores how highly each true cover is ranked.

    Frames that tie with the cover count as if in a random order, so equal scores measure chance.

    Args:
        scores: [rows, frames], with -inf on padding.
        covers: [rows]: the index of each true cover.

    Returns:
        [rows, 4]: average precision, then recall at 1, 2 and 5.

    Example:
        >>> ranking(np.array([[0.9, 0.5, 0.1]]), covers=np.array([1])).tolist()
        [[0.5, 0.0, 1.0, 1.0]]
    """
    scores = np.where(np.isnan(scores), np.finfo(scores.dtype).min, scores)
    cover_score = np.take_along_axis(scores, covers[:, None], axis=1)
    better = (scores > cover_score).sum(axis=1, keepdims=True)
    tied = (scores == cover_score).sum(axis=1, keepdims=True)
    ranks = np.arange(1, scores.shape[1] + 1)
    chance_of_rank = ((ranks > better) & (ranks <= better + tied)) / tied
    return chance_of_rank @ np.stack([1 / ranks, *(ranks <= k for k in RECALL_AT)], axis=1)


def bootstrap_interval(values: np.ndarray, resamples: int = 1000) -> np.ndarray:
    """Gives the 95% percentile interval of each column's mean. The same values give the same interval.

    Args:
        values: [rows, columns].
        resamples: How many times the rows are drawn again.

    Returns:
        [2, columns]: the lower and upper bounds.

    Example:
        >>> bootstrap_interval(np.ones((10, 1))).tolist()
        [[1.0], [1.0]]
    """
    random, rows = np.random.default_rng(0), len(values)
    means = [np.bincount(random.integers(rows, size=rows), minlength=rows) @ values for _ in range(resamples)]
    return np.percentile(means, [2.5, 97.5], axis=0) / rows
