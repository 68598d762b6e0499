"""Summaries from a trained DIMS model."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.inference.trained import Reading, TrainedModel
from fastdims.text.phrases import HEADLINE_WORDS, as_headline, without_unfinished_end
from fastdims.writers.writer import Draft, Writer


class DIMSWriter(Writer):
    """Writes with a DIMS model, which also sees the video if it was trained to.

    Args:
        model: If a `DIMSChooser` has the same one, it runs once for both.
        headline: Whether to keep only the first sentence, with no full stop.
        is_limited: Whether the user chose the search's `max_length`. A summary that runs into that ends on a
            whole phrase, and a headline has no other limit.

    Example:
        >>> Summarizer.from_pretrained("model", writer="dims").writer
    """

    uses = frozenset({"model"})

    def __init__(self, model: TrainedModel, headline: bool = False, is_limited: bool = False) -> None:
        self.model, self.window = model, model.window
        self.headline, self.is_limited = headline, is_limited

    @classmethod
    def load(cls, options: Options) -> Self:
        return cls(options.trained, options.headline, is_limited="max_length" in options.search)

    @property
    def identity(self) -> object:
        return self.model.identity, self.headline, self.is_limited

    def write(self, stories: Sequence[Story]) -> list[Draft | InputError]:
        if not self.model.settings.model.summary:
            for story in stories:
                story.note("The model was trained only to choose covers, so there is no summary.")
            return [Draft("")] * len(stories)
        readings = self.model.read(stories)
        return [reading if isinstance(reading, InputError) else self._draft(reading) for reading in readings]

    def _draft(self, reading: Reading) -> Draft:
        best, *others = map(self._finished, reading.summaries)
        alternatives = [other for other in dict.fromkeys(others) if other and other != best]
        copied = reading.copied
        if copied is not None:  # the words that were cut off leave it too
            ends = accumulate(len(word) for word, _ in copied)
            copied = [pair for pair, end in zip(copied, ends, strict=True) if end <= len(best)]
        return Draft(best, alternatives=alternatives, copied=copied)

    def _finished(self, words: list[str]) -> str:
        summary = "".join(words)
        is_broken_off = len(words) >= self.model.settings.search.max_length
        if is_broken_off and (self.headline or self.is_limited):
            summary = without_unfinished_end(summary)
        return as_headline(summary, None if self.is_limited else HEADLINE_WORDS) if self.headline else summary
