"""Splits a video into its shots, decoding little of it.

Keyframes are compared first. The stretches between them in which something changed are decoded as far as
a bound on the work allows, and in the others the index says where the cuts are.
"""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdims.errors import InputError
from fastdims.video.cut_hints import cut_hints
from fastdims.video.index import FrameIndex
from fastdims.video.reader import with_index
from fastdims.video.thumbnails import (
    CONTEXT,
    NOTICEABLE,
    SAMPLES_PER_SECOND,
    color_difference,
    difference,
    read_thumbnails,
    seen_cuts,
)

DECODED_SHARE = 0.04  # of a video's pixels, by default
_BASE_PIXELS = 2e9  # on top of that share; a few seconds of one core
_SHORTEST, _LONGEST = 1.0, 30.0  # seconds
_OTHER_COLORS = 16  # a `color_difference` that motion within a shot seldom gives


@dataclass(frozen=True)
class Shot:
    """What a video shows between two cuts.

    Args:
        start: In seconds.
        end: The next shot's start, or the video's duration.
        frames: Its frame indices.
        cheap: Its keyframes, about one a second at most, or else the one frame that costs least to decode.
        thumbnails: uint8 [3, 18, 32] for those of `cheap` that the scan decoded, by frame index.

    Example:
        >>> read_frames("news.mp4", [shot.cheap[0] for shot in scan_shots("news.mp4")])
    """

    start: float
    end: float
    frames: range
    cheap: list[int]
    thumbnails: dict[int, np.ndarray] = field(repr=False, compare=False)


def scan_shots(video: Path | str, *, max_pixels: float | None = None) -> list[Shot]:
    """Split a video at its cuts and dissolves, with a bound on the work.

    Args:
        video: A local video file.
        max_pixels: The most pixels to decode. By default 2 billion plus 4% of the video's, and a quarter
            of that if its encoder put keyframes at the cuts.

    Returns:
        Shots of a second or more, which together cover the video.

    Raises:
        InputError: If the file is not a video that can be read.

    Example:
        >>> [(shot.start, shot.cheap) for shot in scan_shots("news.mp4", max_pixels=1e8)]
        [(0.0, [0]), (4.2, [105, 355]), ...]
    """
    if max_pixels is not None and not max_pixels >= 0:
        raise InputError(f"max_pixels must be at least 0, not {max_pixels}")
    return with_index(video, None, lambda index: _Scan(index, max_pixels).shots())


def detect_shots(video: Path | str) -> list[tuple[float, float]]:
    """Split a video at its cuts and dissolves, and a long take evenly, into segments of 1 to 30 seconds.

    Args:
        video: A local video file.

    Returns:
        Each segment's start and end in seconds. Together they cover the video.

    Example:
        >>> detect_shots("cooking.mp4")
        [(0.0, 4.2), (4.2, 19.0), ...]
    """
    segments: list[tuple[float, float]] = []
    for shot in scan_shots(video):
        parts = max(math.ceil((shot.end - shot.start) / _LONGEST), 1)
        segments += pairwise(np.linspace(shot.start, shot.end, parts + 1).tolist())
    return segments


class _Stretch(NamedTuple):
    """The frames from one keyframe to a later one, or to the last frame, in which something changed."""

    first: int
    last: int
    guesses: list[int]  # the cuts to take if it is not decoded
    doubt: float  # how much decoding it is likely to add


class _Scan:
    def __init__(self, index: FrameIndex, max_pixels: float | None) -> None:
        self.index, self.timeline, self.hints = index, index.timeline, cut_hints(index)
        keyframes = np.flatnonzero(self.hints.keyframes)
        self.has_keyframes_at_cuts = self.hints.early[keyframes].mean() > 1 / 3
        _, first_of_second = np.unique(self.timeline.seconds[keyframes] // 1, return_index=True)
        self.keyframes = np.union1d(keyframes[first_of_second], np.flatnonzero(self.hints.early))

        max_frames = self._max_frames(max_pixels)
        count = int(min(len(self.keyframes), max_frames))
        compared = self.keyframes[np.linspace(0, len(self.keyframes) - 1, count).round().astype(int)]
        self.thumbnails = read_thumbnails(index, compared)
        self.frames_left = max_frames - count

    def _max_frames(self, max_pixels: float | None) -> float:
        pixels = self.index.packets.pixels or math.prod(self.index.size)
        if max_pixels is not None:
            return max_pixels / pixels
        frames = _BASE_PIXELS / pixels + DECODED_SHARE * len(self.timeline)
        return frames / 4 if self.has_keyframes_at_cuts else frames

    def shots(self) -> list[Shot]:
        bounds = sorted({0, *self.thumbnails, len(self.timeline) - 1})
        stretches = list(filter(None, (self._stretch(first, last) for first, last in pairwise(bounds))))
        decoded, skipped = [], []
        for stretch in sorted(stretches, key=lambda stretch: -stretch.doubt):
            if (cost := self._cost(stretch)) <= self.frames_left:
                self.frames_left -= cost
                decoded.append(stretch)
            else:
                skipped.append(stretch)
        guesses = [guess for stretch in skipped for guess in stretch.guesses]
        guesses.sort(key=lambda frame: (not self.hints.early[frame], -self.hints.scores[frame]))
        seconds, starts = np.r_[self.timeline.seconds, self.timeline.duration], [0, len(self.timeline)]
        for cut in [*self._seen_cuts(decoded, skipped), *guesses]:
            after = bisect(starts, cut)
            if seconds[starts[after - 1]] + _SHORTEST <= seconds[cut] <= seconds[starts[after]] - _SHORTEST:
                starts.insert(after, cut)
        return [self._shot(range(first, stop), seconds) for first, stop in pairwise(starts)]

    def _stretch(self, first: int, last: int) -> _Stretch | None:
        frames = np.arange(first + 1, last + 1)
        guesses = frames[self.hints.likely[frames]].tolist()
        if first not in self.thumbnails or last not in self.thumbnails:
            return _Stretch(first, last, guesses, doubt=NOTICEABLE)
        ends = self.thumbnails[first], self.thumbnails[last]
        if difference(*ends) <= NOTICEABLE:  # it takes two cuts to come back to the same picture
            return _Stretch(first, last, guesses, doubt=0) if len(guesses) > 1 else None
        if guesses:
            return _Stretch(first, last, guesses, doubt=0)
        colors = color_difference(*ends)
        likeliest = last if self.has_keyframes_at_cuts else int(frames[self.hints.scores[frames].argmax()])
        return _Stretch(first, last, [likeliest] if colors > _OTHER_COLORS else [], doubt=colors)

    def _samples(self, first: int, last: int) -> np.ndarray:
        seconds = self.timeline.seconds
        times = np.arange(seconds[first], seconds[last], 1 / SAMPLES_PER_SECOND)
        return np.union1d(self.timeline.showing(times), [last])

    def _cost(self, stretch: _Stretch) -> int:
        """In frames decoded: from each keyframe as far as the furthest sample that needs it."""
        samples = self._samples(stretch.first, stretch.last)
        run_starts = np.flatnonzero(np.diff(self.index.start_of[samples], prepend=-1))
        return int(np.maximum.reduceat(self.timeline.costs[samples], run_starts).sum())

    def _seen_cuts(self, decoded: list[_Stretch], skipped: list[_Stretch]) -> Iterator[int]:
        """Stretches that touch are judged as one, since a dissolve may lie across a keyframe."""
        firsts, lasts = {stretch.first for stretch in decoded}, {stretch.last for stretch in decoded}
        beside_unknown = {0, len(self.timeline) - 1}.union(*((each.first, each.last) for each in skipped))
        hints_so_far = np.cumsum(self.hints.likely)
        for first, last in zip(sorted(firsts - lasts), sorted(lasts - firsts), strict=True):
            if thumbnails := read_thumbnails(self.index, self._samples(first, last)):
                # Where nothing changed beyond an end, its picture stands for what is there.
                padding = [0 if end in beside_unknown else CONTEXT for end in (first, last)]
                frames = np.pad(sorted(thumbnails), padding, mode="edge")
                hinted = np.diff(hints_so_far[frames], prepend=hints_so_far[frames[0]]) > 0
                hinted[:-1] |= hinted[1:]  # the large packet may be shown after the cut's first B-frames
                for sample in seen_cuts(np.stack([thumbnails[frame] for frame in frames]), hinted):
                    yield int(frames[sample])

    def _shot(self, frames: range, seconds: np.ndarray) -> Shot:
        first, stop = np.searchsorted(self.keyframes, [frames.start, frames.stop])
        cheap = self.keyframes[first:stop].tolist()
        cheap = cheap or [frames[self.timeline.costs[frames.start : frames.stop].argmin()]]
        thumbnails = {frame: self.thumbnails[frame] for frame in cheap if frame in self.thumbnails}
        return Shot(float(seconds[frames.start]), float(seconds[frames.stop]), frames, cheap, thumbnails)
