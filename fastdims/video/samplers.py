"""Ways to choose frames. A sampler is any function from a video's `Timeline` to frame indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastdims.errors import InputError

_SLACK = 6e-4  # seconds; containers round times to the millisecond, so index / rate may fall short


@dataclass(frozen=True)
class Timeline:
    """A video's N frames in the order they are shown: what a sampler chooses from.

    Args:
        seconds: [N]: when each frame appears; the first at 0.
        costs: [N]: how many frames must be decoded to reach each one.
        duration: In seconds.

    Example:
        >>> last_frame = read_frames("news.mp4", lambda timeline: [len(timeline) - 1])
    """

    seconds: np.ndarray
    costs: np.ndarray
    duration: float

    def __len__(self) -> int:
        return len(self.seconds)

    def showing(self, seconds: Sequence[float] | np.ndarray) -> np.ndarray:
        """The index of the frame on screen at each time."""
        times = np.asarray(seconds, dtype=np.float64)
        outside = times[~((times >= 0) & (times <= self.duration + _SLACK))]
        if len(outside):
            raise InputError(f"{outside[0]:g} s is outside the video, which lasts {self.duration:g} s")
        return np.searchsorted(self.seconds, times + _SLACK, side="right") - 1

    def prices(
        self, target: int, tolerance: float, first: int, stop: int, count: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where `count` frames in a row may begin, between frames `first` and `stop`, and at what cost.

        They begin within `tolerance` seconds of frame `target`. Distance only breaks ties.
        """
        time = self.seconds[target]
        first = max(first, int(np.searchsorted(self.seconds, time - tolerance)))
        stop = min(stop - count + 1, int(np.searchsorted(self.seconds, time + tolerance, "right")))
        leads = np.arange(first, stop)
        costs = self.costs[leads[:, None] + np.arange(count)].max(axis=1)
        return leads, costs + abs(leads - target) / (4 * len(self))

    def cheapest_near(self, targets: np.ndarray, tolerance: float) -> np.ndarray:
        """A frame near each target, at the least cost in all.

        Each lies between the targets on either side, and neighbours stay at least a quarter as far apart as
        their targets: the frame after a keyframe is cheap, but shows nothing new.
        """
        if not tolerance or not len(targets):
            return targets
        distinct, occurrences = np.unique(targets, return_inverse=True)
        bounds, min_gaps = np.r_[-1, distinct, len(self)], (np.diff(distinct) + 3) // 4
        stages = [
            self.prices(target, tolerance, first=before + 1, stop=after)
            for before, target, after in zip(bounds, distinct, bounds[2:], strict=False)
        ]
        # Dynamic programming: each cost gains the least total of the frames that may come before it.
        for ((earlier, totals), (frames, costs)), gap in zip(pairwise(stages), min_gaps, strict=True):
            best = np.r_[np.inf, np.minimum.accumulate(totals)]
            costs += best[np.searchsorted(earlier, frames - gap, "right")]
        backwards, following = [], len(self)
        for (frames, totals), gap in zip(reversed(stages), [0, *min_gaps[::-1]], strict=True):
            following = frames[totals[frames <= following - gap].argmin()]
            backwards.append(following)
        return np.array(backwards[::-1])[occurrences]


Sampler = Callable[[Timeline], Sequence[int] | np.ndarray]


def _at_least(minimum: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}")


@dataclass(frozen=True)
class EveryNth:
    """Frames 0, `step`, 2 `step`, and so on. The defaults are the DIMS paper's.

    Args:
        step: Frames between two that are taken.
        limit: The most frames taken, or None for no limit.
        tolerance: Take the frames that are cheapest to decode within this many seconds.

    Example:
        >>> read_frames("news.mp4", EveryNth(step=50, limit=3)).indices
        [0, 50, 100]
    """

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
    """The middle frame of each of several equal parts.

    Args:
        count: How many parts. A clip with fewer frames gives all that it has.
        tolerance: Take the frames that are cheapest to decode within this many seconds.

    Example:
        >>> read_frames("news.mp4", Evenly(2)).indices  # of 1,500 frames
        [375, 1125]
    """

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
    """The frame on screen at each time.

    Args:
        seconds: Times from the first frame, within the video.
        tolerance: Take the frames that are cheapest to decode within this many seconds.

    Example:
        >>> read_frames("news.mp4", AtTimes([1.5, 20])).indices  # at 25 frames a second
        [37, 500]
    """

    seconds: Sequence[float]
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        _at_least(0, tolerance=self.tolerance)

    def __call__(self, timeline: Timeline) -> np.ndarray:
        return timeline.cheapest_near(timeline.showing(self.seconds), self.tolerance)


@dataclass(frozen=True)
class SegmentMiddles:
    """The middle frames of each segment, which stay consecutive and inside it.

    Args:
        segments: (start, end) in seconds. One that runs past the video's end is cut there.
        count: Frames to a segment. One that has fewer repeats some.
        tolerance: Take the frames that are cheapest to decode within this many seconds.

    Example:
        >>> read_frames("news.mp4", SegmentMiddles([(0, 8)], count=3)).indices
        [99, 100, 101]
    """

    segments: Sequence[tuple[float, float]]
    count: int = 3
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        _at_least(1, count=self.count)
        _at_least(0, tolerance=self.tolerance)
        for start, end in self.segments:
            if not 0 <= start <= end:
                raise InputError(f"a segment cannot run from {start} s to {end} s")

    def __call__(self, timeline: Timeline) -> list[int]:
        indices = []
        for start, end in self.segments:
            first = int(timeline.showing([start])[0])
            stop = max(int(np.searchsorted(timeline.seconds, end - _SLACK)), first + 1)
            lead = (first + stop + 1 - self.count) // 2
            if stop - first > self.count:
                leads, costs = timeline.prices(lead, self.tolerance, first, stop, self.count)
                lead = int(leads[costs.argmin()])
            indices += [min(max(index, first), stop - 1) for index in range(lead, lead + self.count)]
        return indices
