"""What every cover chooser does."""

from abc import abstractmethod
from collections.abc import Sequence

from fastdims.covers.shortlist import Shortlist
from fastdims.errors import InputError
from fastdims.inference.parts import Part
from fastdims.inference.story import Story

CANDIDATES_PER_COVER = 4
"""Several covers need frames to spare."""


class CoverChooser(Part):
    """Finds the frames that could be a story's covers, and says how to score them.

    Example:
        >>> class Brightest(CoverChooser):
        ...     identity = "brightest"
        ...
        ...     def shortlist(self, stories, count):
        ...         found = ClearestChooser().shortlist(stories, count)
        ...         return [replace(one, scores=one.looks.thumbnails.mean((1, 2, 3))) for one in found]
    """

    @abstractmethod
    def shortlist(self, stories: Sequence[Story], count: int) -> Sequence[Shortlist | InputError]:
        """Reads a batch's frames. It is called before the writer, so a bad video costs no summary.

        Args:
            stories: At most `window` of them. Each has a video, images or features.
            count: How many covers are wanted; at least 1.

        Returns:
            For each story, its shortlist or else the error that it alone caused.
        """
