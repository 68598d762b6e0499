"""Splits a text that a model cannot read at once."""

import math
from collections.abc import Callable, Iterator

from fastdims.text.phrases import shorten
from fastdims.text.sentences import split_sentences


def passages(text: str, count: Callable[[str], int], limit: int) -> list[str]:
    """Splits a text into parts of about equal size, between sentences or inside one that is too long.

    Args:
        text: Prose.
        count: Gives the number of tokens in a text.
        limit: The most tokens in a part.

    Returns:
        Consecutive parts that hold all of the text.

    Example:
        >>> passages("It rained. We left.", count=lambda text: len(text.split()), limit=3)
        ['It rained.', 'We left.']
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


def opening(text: str, count: Callable[[str], int], limit: int) -> str:
    """Takes as many of a text's first sentences as fit, on one line.

    Where those fill under a third of the limit, as after a greeting, the next one's first phrases follow.

    Args:
        text: Prose.
        count: Gives the number of tokens in a text.
        limit: The most tokens.

    Returns:
        The start of the text.

    Example:
        >>> opening("It rained. We left early.", count=lambda text: len(text.split()), limit=4)
        'It rained.'
    """
    kept, end = "", 0
    for sentence in split_sentences(text):
        end = text.index(sentence, end) + len(sentence)
        longer = " ".join(text[:end].split())
        if (shorter := shorten(longer, limit, count)) != longer:
            return kept if count(kept) > limit // 3 else shorter
        kept = longer
    return kept


def _halved(text: str, count: Callable[[str], int], limit: int) -> Iterator[str]:
    if len(text) < 2 or count(text) <= limit:
        yield text
        return
    middle = len(text) // 2
    cut = max(text.rfind(" ", middle // 2, middle + 1), 0) or middle
    yield from _halved(text[:cut].strip(), count, limit)
    yield from _halved(text[cut:].strip(), count, limit)
