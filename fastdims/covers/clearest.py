"""Covers with no model: the sharpest frames that are sound and distinct."""

from collections.abc import Sequence

from fastdims.covers.chooser import CoverChooser
from fastdims.covers.faces import can_find_faces
from fastdims.covers.image_files import ImageFiles
from fastdims.covers.shortlist import Shortlist
from fastdims.covers.survey import Survey
from fastdims.errors import InputError
from fastdims.inference.story import Story, each_or_error

_NO_PICTURES = (8, 8)  # the size to read for a model, when there is none


class ClearestChooser(CoverChooser):
    """Takes the clearest frames, whatever the article says. Their scores are None.

    Example:
        >>> Summarizer.untrained(writer="none", chooser="clearest")(None, "clip.mp4").covers
    """

    window = 64  # each shortlist holds its thumbnails until the summaries are written

    @property
    def identity(self) -> object:
        return can_find_faces()

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        images = ImageFiles()

        def shortlist(story: Story) -> Shortlist:
            if story.row.video:
                survey = Survey(story.row.video, count, keep=len(stories) == 1)
                frames = survey.read(_NO_PICTURES)
                story.note(*frames.notes)
                found, _ = survey.shortlist(frames)
            elif story.row.frames:
                found, _ = images.read(story.row.frames)
            else:
                story.note("Only a model that was trained on these features can choose a cover among them.")
                found = Shortlist()
            return found

        return each_or_error(shortlist, stories)
