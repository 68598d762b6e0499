"""Covers from a trained DIMS model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from fastdims.covers.chooser import CANDIDATES_PER_COVER, CoverChooser
from fastdims.covers.clearest import ClearestChooser
from fastdims.covers.cover import Cover
from fastdims.covers.inspection import InspectingDecoder, inspect_files, second_look
from fastdims.covers.shortlist import Shortlist
from fastdims.data.candidates import require, sampler_of
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story, each_or_error
from fastdims.inference.trained import Reading, TrainedModel

if TYPE_CHECKING:
    from fastdims.video import Sampler


class DIMSChooser(CoverChooser):
    """Scores frames with a DIMS model. One that was not trained on covers gives the clearest, with a note.

    Args:
        model: If a `DIMSWriter` has the same one, it runs once for both.

    Example:
        >>> Summarizer.from_pretrained("model", writer="lead", chooser="dims")(article, "clip.mp4").covers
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

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        if not self.model.settings.model.chooses_cover:
            for story in stories:
                story.note("The model was not trained to choose covers: these are only the clearest frames.")
            return ClearestChooser().shortlist(stories, count)
        shortlists = self._scored(stories, sampler_of(self.model.settings.frames))
        return each_or_error(
            lambda story, shortlist: self._with_enough_frames(story, require(shortlist), count),
            stories,
            shortlists,
        )

    def _scored(
        self, stories: Sequence[Story], choice: "Sampler | Sequence[int]"
    ) -> list[Shortlist | InputError]:
        frames = self.model.settings.frames
        decoder = InspectingDecoder(choice, (frames.height, frames.width), self.model.device)

        def scored(story: Story, outcome: Reading | InputError) -> Shortlist:
            reading = require(outcome)
            if story.row.video:
                shortlist = decoder.shortlists[story.row.video]
            elif story.row.frames:
                shortlist = inspect_files(story.row.frames)
            else:
                shortlist = Shortlist(
                    [Cover(None, index, None, None) for index in range(reading.frame_count)]
                )
            return replace(shortlist, scores=reading.cover_scores)

        return each_or_error(scored, stories, self.model.read(stories, decoder))

    def _with_enough_frames(self, story: Story, shortlist: Shortlist, count: int) -> Shortlist:
        """Runs the model again where its usual frames are all blank, or too few for `count` covers."""
        if not story.row.video:
            return shortlist
        from fastdims.video import Evenly

        wanted = max(len(shortlist.frames), CANDIDATES_PER_COVER * count)
        choice: Sampler | Sequence[int] = second_look(story.row.video, shortlist, wanted)
        if not choice and count > 1 and len(shortlist.frames) < 2 * count:
            choice = Evenly(wanted, self.model.settings.frames.tolerance)
        if not choice:
            return shortlist
        # A story of its own, so that the summary stays that of the usual frames.
        [again] = self._scored([Story(story.row, story.transcript, story.seen)], choice)
        return require(again)
