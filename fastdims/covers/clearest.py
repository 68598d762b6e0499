"""Covers with no model: the sharpest frames that are sound and distinct."""

from collections.abc import Sequence

from fastdims.covers.chooser import CANDIDATES_PER_COVER, CoverChooser
from fastdims.covers.inspection import inspect_files, inspect_video
from fastdims.covers.quality import SIDE
from fastdims.covers.shortlist import Shortlist
from fastdims.errors import InputError
from fastdims.inference.story import Story, each_or_error

_CANDIDATES = 10


class ClearestChooser(CoverChooser):
    """Takes the clearest frames, whatever the article says. Their scores are None.

    Example:
        >>> Summarizer.untrained(writer="none", chooser="clearest")(None, "clip.mp4").covers
    """

    @property
    def identity(self) -> object:
        return None

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        return each_or_error(lambda story: clearest(story, count, keep=len(stories) == 1), stories)


def clearest(story: Story, count: int, keep: bool) -> Shortlist:
    """One story's candidates for `count` covers, with no scores. `keep` is that of `inspect_video`."""
    if story.row.video:
        shortlist, _ = inspect_video(story, max(_CANDIDATES, CANDIDATES_PER_COVER * count), SIDE, keep)
        return shortlist
    if story.row.frames:
        return inspect_files(story.row.frames)
    story.note("Only a model that was trained on these features can choose a cover among them.")
    return Shortlist()
