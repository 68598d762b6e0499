"""Ways to choose frames. A sampler is any function from a video's `Timeline` to frame indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastdims.errors import InputError


@dataclass(frozen=True)
class Timeline:
    """A video's frames in the order they are shown."""

    seconds: np.ndarray  # when each frame appears; the first at 0
    costs: np.ndarray  # how many frames must be decoded to reach each one
    duration: float

    def __len__(self) -> int:
        return len(self.seconds)

    def showing(self, seconds: Sequence[float] | np.ndarray) -> np.ndarray:
        """The index of the frame on screen at each time."""
        times = np.asarray(seconds, dtype=np.float64)
        # A time computed as index / rate may fall a rounding error short of its frame.
        slack = 1e-6
        outside = times[~((times >= 0) & (times <= self.duration + slack))]
        if len(outside):
            raise InputError(f"{outside[0]:g} s is outside the video, which lasts {self.duration:g} s")
        return np.searchsorted(self.seconds, times + slack, side="right") - 1

    def cheapest_near(self, targets: np.ndarray, tolerance: float) -> np.ndarray:
        """For each target, the frame within `tolerance` seconds that is cheapest to decode.

        Different targets get different frames, in the same order. Of equally cheap frames the nearest wins.
        """
        distinct, places = np.unique(targets, return_inverse=True)
        times = self.seconds[distinct]
        midpoints = (distinct[:-1] + distinct[1:]) // 2 + 1
        firsts = np.maximum(np.searchsorted(self.seconds, times - tolerance), np.r_[0, midpoints])
        ends = np.minimum(
            np.searchsorted(self.seconds, times + tolerance, "right"), np.r_[midpoints, len(self)]
        )
        chosen = [
            first + np.lexsort((abs(np.arange(first, end) - target), self.costs[first:end]))[0]
            for first, end, target in zip(firsts, ends, distinct, strict=True)
        ]
        return np.array(chosen, dtype=np.int64)[places]


Sampler = Callable[[Timeline], Sequence[int] | np.ndarray]


def _at_least(minimum: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class EveryNth:
    """Frames 0, `step`, 2 `step`, ..., at most `limit` of them. The defaults are the DIMS paper's."""

    step: int = 120
    limit: int | None = 10
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        _at_least(1, step=self.step, limit=self.limit)
        _at_least(0, tolerance=self.tolerance)

    def __call__(self, timeline: Timeline) -> np.ndarray:
        return timeline.cheapest_near(np.arange(0, len(timeline), self.step)[: self.limit], self.tolerance)


@dataclass(frozen=True)
class Evenly:
    """The middle frame of each of `count` equal parts; every frame of a clip that has fewer."""

    count: int = 10
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        _at_least(1, count=self.count)
        _at_least(0, tolerance=self.tolerance)

    def __call__(self, timeline: Timeline) -> np.ndarray:
        count = min(self.count, len(timeline))
        return timeline.cheapest_near(
            (2 * np.arange(count) + 1) * len(timeline) // (2 * count), self.tolerance
        )


@dataclass(frozen=True)
class AtTimes:
    """The frame on screen at each time."""

    seconds: Sequence[float]
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        _at_least(0, tolerance=self.tolerance)

    def __call__(self, timeline: Timeline) -> np.ndarray:
        return timeline.cheapest_near(timeline.showing(self.seconds), self.tolerance)


@dataclass(frozen=True)
class SegmentMiddles:
    """The middle `count` frames of each (start, end) segment, in seconds: always `count` to a segment.

    A segment with fewer frames repeats some. One that runs past the video's end is cut there.
    """

    segments: Sequence[tuple[float, float]]
    count: int = 3

    def __post_init__(self) -> None:
        _at_least(1, count=self.count)
        for start, end in self.segments:
            if not 0 <= start <= end:
                raise InputError(f"a segment cannot run from {start} s to {end} s")

    def __call__(self, timeline: Timeline) -> np.ndarray:
        starts, ends = np.array(self.segments, dtype=np.float64).reshape(-1, 2).T
        firsts = timeline.showing(starts)[:, None]
        lasts = np.maximum(np.searchsorted(timeline.seconds, ends - 1e-6)[:, None] - 1, firsts)
        middles = (firsts + lasts + 2 - self.count) // 2 + np.arange(self.count)
        return middles.clip(firsts, lasts).ravel()
