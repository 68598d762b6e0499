"""Splits a text that a model cannot read at once, losing none of it."""

import math
from collections.abc import Callable, Iterator

from fastdims.text.words import split_sentences


def passages(text: str, count: Callable[[str], int], limit: int) -> list[str]:
    """Consecutive parts of `text`, of about equal size, each of at most `limit` tokens by `count`.

    They end between sentences, or inside one that is itself too long.
    """
    sentences = (" ".join(sentence.split()) for sentence in split_sentences(text))
    pieces = [piece for sentence in sentences for piece in _halved(sentence, count, limit)]
    sizes = [count(" " + piece) for piece in pieces]
    parts, start, size, left = [], 0, 0, sum(sizes)
    for end, added in enumerate(sizes):
        even_share = left / max(1, math.ceil(left / limit))
        if size and (size + added > limit or size >= even_share):
            parts.append(" ".join(pieces[start:end]))
            start, size, left = end, 0, left - size
        size += added
    if pieces:
        parts.append(" ".join(pieces[start:]))
    # Joined pieces can tokenize to more than their sum.
    return [fitting for part in parts for fitting in _halved(part, count, limit)]


def _halved(text: str, count: Callable[[str], int], limit: int) -> Iterator[str]:
    if len(text) < 2 or count(text) <= limit:
        yield text
        return
    middle = len(text) // 2
    cut = max(text.rfind(" ", middle // 2, middle + 1), 0) or middle
    yield from _halved(text[:cut].strip(), count, limit)
    yield from _halved(text[cut:].strip(), count, limit)
