"""The lead sentence as the summary. It needs no model, and works in any language."""

import re
from collections.abc import Sequence
from typing import Self

from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.settings import SearchSettings
from fastdims.text.phrases import HEADLINE_WORDS, as_headline, shorten
from fastdims.text.sentences import split_sentences
from fastdims.text.words import clean
from fastdims.writers.writer import Draft, Writer, refuse_other_settings

_MAX_WORDS = 100
_SOURCE_LINE = re.compile(
    r"[A-Z][A-Z .]{2,20}(?:, [\w .]{2,20})?(?:\(\w+\) ?[-–—]+|—|--) ?(?=[A-Z])"  # LONDON (Reuters) -
    r"|(?:据[^，]{1,15}(?:报道|消息)|记者[^，]{1,25}(?:了解到|获悉))，(?=\S)"
)


class LeadWriter(Writer):
    """Takes the first sentence.

    Args:
        max_length: In words and punctuation marks; by default 100, or 20 for a headline. A longer sentence is
            cut after a whole phrase, and a summary then ends in an ellipsis.
        headline: Whether to leave out the dateline and the full stop.

    Example:
        >>> Summarizer.untrained(writer="lead")("A bridge opened. Crowds came.").summary
        'A bridge opened.'
    """

    def __init__(self, max_length: int | None = None, headline: bool = False) -> None:
        self.max_length = max_length or (HEADLINE_WORDS if headline else _MAX_WORDS)
        self.headline = headline

    @classmethod
    def load(cls, options: Options) -> Self:
        refuse_other_settings(options.search, ["max_length"], "lead")
        max_length = SearchSettings().change(options.search).max_length if options.search else None
        return cls(max_length, options.headline)

    @property
    def identity(self) -> object:
        return self.max_length, self.headline

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        return [Draft(self.lead(story.text or story.seen)) for story in stories]

    def lead(self, text: str) -> str:
        """The summary or headline of one text."""
        sentence = " ".join(next(iter(split_sentences(clean(text))), "").split())
        if self.headline:
            source_line = _SOURCE_LINE.match(sentence)
            return as_headline(sentence[source_line.end() if source_line else 0 :], self.max_length)
        lead = shorten(sentence, self.max_length)
        return lead if lead == sentence else f"{lead}…"
