"""A closer look around a candidate, for a frame that is sharp, out of any fade, and has its eyes open."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdims.covers.candidates import window_around
from fastdims.covers.cover import Cover
from fastdims.covers.faces import open_eyes
from fastdims.covers.quality import SIDE, Looks, inspect_window
from fastdims.covers.ranking import distances
from fastdims.covers.shortlist import Finalists
from fastdims.errors import InputError

if TYPE_CHECKING:
    from fastdims.video import Frames

_WINDOWS_AT_ONCE = 2  # few enough that their decoded frames can be kept
_MAX_KEPT = 8  # candidates whose finalists hold their decoded frames
_SOFTER = 0.85  # of the window's sharpest frame: within one shot, that much is motion or focus
_CHANGED = 0.04  # a smaller distance is not worth a model's time


@dataclass
class Refiner:
    """Looks at two seconds of the shot around each candidate that it is given.

    Args:
        video: Its file.
        shots: The frame indices of each of its shots.
        candidates: The frame indices of all N candidates.
        looks: Of those.
        least_sharpness: Below this a frame is blurred, by the standard of the whole video.
        size: (height, width) of the finalists' pictures.
        keep: Whether finalists hold their decoded frames.

    Example:
        >>> for number, finalists in shortlist.refine([0, 3]):
        ...     print(shortlist.frames[number].index, [frame.index for frame in finalists.frames])
    """

    video: str
    shots: list[range]
    candidates: list[int]
    looks: Looks
    least_sharpness: float
    size: tuple[int, int]
    keep: bool

    def __call__(self, numbers: list[int]) -> Iterator[tuple[int, Finalists]]:
        from fastdims.video import read_frames
        from fastdims.video.reader import timeline_of

        timeline = timeline_of(self.video)
        keep = slice(None) if self.keep and len(numbers) <= _MAX_KEPT else None

        def read(numbers: list[int]) -> Iterator[tuple[int, Finalists]]:
            seeds = {number: self.candidates[number] for number in numbers}
            windows = {
                number: window_around(timeline, self._shot(seed), seed) for number, seed in seeds.items()
            }
            indices = sorted({index for window in windows.values() for index in window})
            try:
                frames = read_frames(self.video, indices, size=self.size, preview=SIDE, keep=keep)
            except InputError:  # damage close to a candidate does not spoil it
                if len(numbers) > 1:
                    yield from (found for number in numbers for found in read([number]))
                    return
                frames = read_frames(self.video, [*seeds.values()], size=self.size, preview=SIDE, keep=keep)
            for number, window in windows.items():
                rows = [row for row, index in enumerate(frames.indices) if index in window]
                yield number, self._finalists(number, frames, rows)

        numbers = sorted(numbers)  # neighbours share their decoding
        for start in range(0, len(numbers), _WINDOWS_AT_ONCE):
            yield from read(numbers[start : start + _WINDOWS_AT_ONCE])

    def _shot(self, frame: int) -> range:
        return next(shot for shot in self.shots if frame in shot)

    def _finalists(self, number: int, frames: "Frames", rows: list[int]) -> Finalists:
        assert frames.preview is not None
        previews = frames.preview[rows]
        looks = inspect_window(previews).blurred_below(self.least_sharpness)
        apart = distances(Looks.joined([looks, self.looks]))[: len(rows)]
        within, to_candidates = apart[:, : len(rows)], apart[:, len(rows) :]
        to_seed = to_candidates[:, number]

        # A frame that is more like another candidate is that one's to find.
        own = to_seed <= to_candidates.amin(1) + _CHANGED
        good = _narrowed(torch.ones_like(own), ~looks.blank, ~looks.fading, own, ~looks.blurred)
        if not self.looks.sparse[number]:
            good = _narrowed(good, ~looks.sparse)
        good = _narrowed(good, open_eyes(previews, good))
        good = _narrowed(good, looks.sharpness >= _SOFTER * looks.sharpness[good].max())

        chosen = [int(to_seed.where(good, torch.inf).argmin())]
        if (change := within[chosen[0]].where(good, 0)).max() > _CHANGED:
            chosen.append(int(change.argmax()))
        kept_rows = [rows[position] for position in chosen]
        covers = [
            Cover(
                Path(self.video),
                index=frames.indices[row],
                seconds=frames.seconds[row],
                score=None,
                decoded=frames.kept.get(frames.indices[row]),
            )
            for row in kept_rows
        ]
        return Finalists(covers, looks.rows(chosen), frames.data[kept_rows])


def _narrowed(allowed: Tensor, *wishes: Tensor) -> Tensor:
    """Grants each wish in turn, unless it would leave no frame."""
    for wish in wishes:
        if (allowed & wish).any():
            allowed = allowed & wish
    return allowed
