"""Candidate frames, and the step from their scores to covers that are sound and distinct."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.covers.cover import Cover
from fastdims.covers.quality import Looks
from fastdims.covers.ranking import choose_covers

_ROUNDS = 3  # of refining, for as long as it lets other candidates overtake


class Finalists(NamedTuple):
    """The K frames around a candidate that may take its place, starting with the one most like it."""

    frames: list[Cover]
    looks: Looks
    pictures: Tensor
    """uint8 [K, 3, H, W], in the size that the chooser's model takes."""


@dataclass
class Shortlist:
    """N frames of one story, any of which could be its cover.

    Example:
        >>> Shortlist(frames, inspect_images(pictures), scores=torch.rand(len(frames))).best("", count=3)
    """

    frames: list[Cover] = field(default_factory=list)
    """With no scores yet."""
    looks: Looks | None = None
    """None where the frames are features, with no pictures to look at."""
    scores: Tensor | Callable[[str], Tensor | None] | None = None
    """[N], higher for better frames; or a function from the story's subject to those. With none, the
    clearest frames are taken."""
    refine: Callable[[list[int]], Iterator[tuple[int, Finalists]]] | None = None
    """Of a video: looks around the candidates with these numbers, and yields each with what it finds."""
    rescore: Callable[[str, int, Tensor], Tensor] | None = None
    """From the subject, a candidate's number and K pictures, to the score [K] of each in that candidate's
    stead. Without it a finalist has its candidate's score."""

    def best(self, subject: str, count: int) -> list[Cover]:
        """Choose the covers, refining the best candidates if they are frames of a video.

        Args:
            subject: The text that the story is about. It may be empty.
            count: The most covers to give.

        Returns:
            The covers, best first.

        Example:
            >>> [cover] = shortlist.best(article, count=1)
        """
        scores = self.scores(subject) if callable(self.scores) else self.scores
        frames = [
            replace(frame, score=None if scores is None else scores[number].item(), crops={})
            for number, frame in enumerate(self.frames)
        ]
        if not self.looks:
            ranked = [] if scores is None else scores.argsort(descending=True, stable=True).tolist()
            return [frames[number] for number in ranked[:count]]

        looks, refined = Looks._make(column.clone() for column in self.looks), set[int]()

        def choose(refined_first: bool) -> list[int]:
            merits = looks.sharpness if scores is None else torch.tensor([frame.score for frame in frames])
            order = merits.argsort(descending=True, stable=True).tolist()
            if refined_first:
                order.sort(key=lambda number: number not in refined)
            return choose_covers(-torch.tensor(order).argsort(), looks, count)

        for _ in range(_ROUNDS):
            if not self.refine:
                break
            leaders = choose(refined_first=False)
            for number, finalists in self.refine([number for number in leaders if number not in refined]):
                scored = self._scored(subject, number, frames[number], finalists, number == leaders[0])
                winner = max(range(len(scored)), key=lambda row: scored[row].score or 0)
                frames[number] = scored[winner]
                for column, found in zip(looks, finalists.looks, strict=True):
                    column[number] = found[winner]
                refined.add(number)
        # Only a refined frame is known to be out of any fade and to have its eyes open.
        return [frames[number] for number in choose(refined_first=True)]

    def _scored(
        self, subject: str, number: int, candidate: Cover, finalists: Finalists, is_best: bool
    ) -> list[Cover]:
        """The first finalist with its score, and for the best candidate the others too."""
        frames = finalists.frames if is_best else finalists.frames[:1]
        frames = [replace(frame, score=candidate.score) for frame in frames]
        new = [row for row, frame in enumerate(frames) if frame.index != candidate.index]
        if self.rescore and new:
            for row, score in zip(new, self.rescore(subject, number, finalists.pictures[new]), strict=True):
                frames[row].score = score.item()
        return frames
