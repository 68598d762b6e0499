"""Summaries from a trained DIMS model."""

from collections.abc import Sequence
from typing import Self

from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.inference.trained import Reading, TrainedModel
from fastdims.writers.writer import Draft, Writer


class DIMSWriter(Writer):
    """Writes with a DIMS model, which also sees the video if it was trained to.

    Args:
        model: If a `DIMSChooser` has the same one, it runs once for both.

    Example:
        >>> Summarizer.from_pretrained("model", writer="dims").writer
    """

    uses = frozenset({"model"})

    def __init__(self, model: TrainedModel) -> None:
        self.model, self.window = model, model.window

    @classmethod
    def load(cls, options: Options) -> Self:
        return cls(options.trained)

    @property
    def identity(self) -> object:
        return self.model.identity

    def write(self, stories: Sequence[Story]) -> list[Draft | InputError]:
        if not self.model.settings.model.summary:
            for story in stories:
                story.note("The model was trained only to choose covers, so there is no summary.")
            return [Draft("")] * len(stories)
        readings = self.model.read(stories)
        return [reading if isinstance(reading, InputError) else _draft(reading) for reading in readings]


def _draft(reading: Reading) -> Draft:
    best, *others = ("".join(words) for words in reading.summaries)
    return Draft(best, alternatives=[other for other in others if other], copied=reading.copied)
