"""Cuts what Whisper wrote for a window into cues of a sentence each."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from fastdims.backbones.loading import optional
from fastdims.io.transcripts import Cue
from fastdims.speech.windows import Window
from fastdims.text.sentences import split_sentences
from fastdims.text.words import HAN

_LONGEST_CUE = 12.0  # seconds
_FULL_WIDTH = str.maketrans(",?!:;.", "，？！：；。")
_CHINESE_PUNCTUATION = re.compile(rf"(?<=[{HAN}])[,?!:;.] *|[,?!;] *(?=[{HAN}])")


class Piece(NamedTuple):
    """The text of a token or a few, and its times in seconds from the start of its window."""

    text: str
    start: float
    end: float


def cues_of(pieces: list[Piece], window: Window, language: str) -> Iterator[Cue]:
    """One cue for each sentence, or for each part of a long one.

    Args:
        pieces: All of the window's text.
        window: It gives their times in the track.
        language: Their language's code. Mandarin is put into simplified characters.

    Yields:
        The cues, in order.
    """
    for sentence in _sentences(pieces):
        for part in _short_parts(sentence, window):
            text = " ".join("".join(piece.text for piece in part).split())
            if any(map(str.isalnum, text)):
                yield Cue(_simplified(text) if language == "zh" else text, *_span(part, window))


def _sentences(pieces: list[Piece]) -> Iterator[list[Piece]]:
    text = "".join(piece.text for piece in pieces)
    piece_ends = list(accumulate(len(piece.text) for piece in pieces))
    first = offset = 0
    for sentence in split_sentences(text):
        offset = text.index(sentence, offset) + len(sentence)
        stop = next(count for count, end in enumerate(piece_ends, 1) if end >= offset)
        if stop > first:
            yield pieces[first:stop]
        first = stop


def _short_parts(pieces: list[Piece], window: Window) -> Iterator[list[Piece]]:
    start, end = _span(pieces, window)
    cuts = [cut for cut in range(1, len(pieces)) if _may_cut(pieces[cut - 1].text, pieces[cut].text)]
    if end - start <= _LONGEST_CUE or not cuts:
        yield pieces
        return

    def merit(cut: int) -> float:
        """In seconds of pause. A comma counts for one, and lying in the middle for up to half."""
        pause = _span(pieces[cut:], window)[0] - _span(pieces[:cut], window)[1]
        comma = 0 if pieces[cut - 1].text[-1].isalnum() else 1
        return pause + comma + min(cut, len(pieces) - cut) / len(pieces)

    best = max(cuts, key=merit)
    yield from _short_parts(pieces[:best], window)
    yield from _short_parts(pieces[best:], window)


def _may_cut(before: str, after: str) -> bool:
    return bool(before) and bool(re.match(rf" \w|[{HAN}]", after))


def _span(pieces: list[Piece], window: Window) -> tuple[float, float]:
    """Punctuation is left out, since it takes up the pauses."""
    spoken = [piece for piece in pieces if any(map(str.isalnum, piece.text))] or pieces
    return window.span(spoken[0].start, spoken[-1].end)


def _simplified(text: str) -> str:
    text = _CHINESE_PUNCTUATION.sub(lambda found: found[0].strip().translate(_FULL_WIDTH), text)
    return _converter().convert(text)


@cache
def _converter() -> Any:
    return optional("opencc").OpenCC("t2s")
