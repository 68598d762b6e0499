"""Candidate frames, and the step from their scores to covers that are sound and distinct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from fastdims.covers.cover import Cover
from fastdims.covers.quality import Looks
from fastdims.covers.ranking import choose_covers


@dataclass
class Shortlist:
    """N frames of one story, any of which could be its cover."""

    frames: list[Cover] = field(default_factory=list)
    """With no scores yet."""
    looks: Looks | None = None
    """None where the frames are features, with no pictures to look at."""
    scores: Tensor | Callable[[str], Tensor | None] | None = None
    """[N], higher for better frames; or a function from the story's subject to those. With none, the
    clearest frames are taken."""

    def rows(self, indices: Sequence[int]) -> "Shortlist":
        """Some of the frames, with no scores."""
        return Shortlist([self.frames[index] for index in indices], self.looks and self.looks.rows(indices))

    def best(self, subject: str, count: int) -> list[Cover]:
        """Up to `count` covers, best first, for a story that is about the text `subject`."""
        scores = self.scores(subject) if callable(self.scores) else self.scores
        if self.looks:
            chosen = choose_covers(self.looks.sharpness if scores is None else scores, self.looks, count)
        else:
            chosen = [] if scores is None else scores.argsort(descending=True, stable=True)[:count].tolist()
        return [
            replace(self.frames[index], score=None if scores is None else scores[index].item(), crops={})
            for index in chosen
        ]
