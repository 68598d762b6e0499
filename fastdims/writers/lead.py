"""The lead sentence as the summary. It needs no model, and works in any language."""

from collections.abc import Sequence
from typing import Self

from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.settings import SearchSettings
from fastdims.text.sentences import split_sentences
from fastdims.text.spelling import Article
from fastdims.writers.writer import Draft, Writer, refuse_other_settings

_MAX_WORDS = 100


class LeadWriter(Writer):
    """Takes the first sentence.

    Args:
        max_length: In words and punctuation marks. A longer sentence is cut there, and ends in an ellipsis.

    Example:
        >>> Summarizer.untrained(writer="lead")("A bridge opened. Crowds came.").summary
        'A bridge opened.'
    """

    def __init__(self, max_length: int = _MAX_WORDS) -> None:
        self.max_length = max_length

    @classmethod
    def load(cls, options: Options) -> Self:
        refuse_other_settings(options.search, ["max_length"], "lead")
        return cls(SearchSettings(max_length=_MAX_WORDS).change(options.search).max_length)

    @property
    def identity(self) -> object:
        return self.max_length

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        return [Draft(self._lead(story.text or story.seen)) for story in stories]

    def _lead(self, text: str) -> str:
        sentence = Article(next(iter(split_sentences(text)), ""), self.max_length)
        words = zip(sentence.spaced, sentence.words, strict=True)
        lead = "".join(f" {word}" if spaced else word for spaced, word in words)
        return f"{lead}…" if sentence.length > self.max_length else lead
