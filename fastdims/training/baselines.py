"""What needs no training, to set a model's scores beside."""

import numpy as np

from fastdims.text.sentences import split_sentences
from fastdims.training.metrics import rouge_words

_MAX_SENTENCES = 500


def lead(article: str) -> str:
    """The article's first sentence."""
    return split_sentences(article)[0]


def text_rank(article: str, damping: float = 0.85) -> str:
    """The sentence of highest PageRank, where shared words are links (Mihalcea and Tarau, 2004)."""
    sentences = split_sentences(article)[:_MAX_SENTENCES]
    words = [rouge_words(sentence) for sentence in sentences]
    sets = [set(own) for own in words]
    shared = np.array([[len(one & other) for other in sets] for one in sets], float)
    np.fill_diagonal(shared, 0)
    sizes = np.log([max(len(own), 2) for own in words])
    links = shared / (sizes[:, None] + sizes)
    links /= np.maximum(links.sum(axis=1, keepdims=True), 1e-12)
    ranks = np.linalg.solve(np.eye(len(links)) - damping * links.T, np.full(len(links), 1 - damping))
    return sentences[ranks.round(9).argmax()]


EXTRACTS = {"Lead": lead, "TextRank": text_rank}
"""By their names in a report."""


def chance(frame_count: np.ndarray) -> np.ndarray:
    """A score for each position [N], all equal. `frame_count` [rows] has each row's number of candidates."""
    return np.zeros(frame_count.max())


def best_position(frame_count: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """A score for each position [N]: how often it is among `covers` [rows], the very ones that are scored."""
    return np.bincount(covers, minlength=frame_count.max()).astype(float)
