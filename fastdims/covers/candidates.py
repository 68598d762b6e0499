"""Which frames of a video to look at: some of every shot, and then those around the best of them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fastdims.video import Timeline

MIN_FRAMES, MAX_FRAMES = 24, 128
STEP_SECONDS = 0.2
"""Between the frames of a window. A blink is shorter than two steps, and a fade is longer."""

_SPACING_SECONDS = 2.0
_PARTS_ALWAYS_SEEN = 10
_WINDOW_STEPS = 10
_SPARE_COST = 60  # frames decoded, which a window may spend on reaching back past a keyframe


def spread_frames(
    timeline: "Timeline", shots: Sequence[range], at_least: int, usual_cost: float, max_cost: float
) -> list[int]:
    """Choose a frame of every shot, and one every two seconds of a long shot, within a bound on decoding.

    Args:
        timeline: Of the video.
        shots: The frame indices of each shot, in order.
        at_least: How many frames to take however short the video is.
        usual_cost: In frames decoded. To keep to it, frames move towards keyframes, or a long shot has fewer.
        max_cost: What it may rise to for shots that have no keyframe. Past it those are left out, but each
            tenth of the video keeps a frame.

    Returns:
        Frame indices, ascending.

    Example:
        >>> shots = [shot.frames for shot in scan_shots("news.mp4")]
        >>> spread_frames(timeline, shots, at_least=24, usual_cost=400, max_cost=2000)
    """
    most = max(MAX_FRAMES, at_least)
    wanted = int(np.clip(timeline.duration / _SPACING_SECONDS, max(MIN_FRAMES, at_least), most))
    spans = [span for shot in shots for span in _split(shot, round(wanted * len(shot) / len(timeline)))]
    if len(spans) > most:
        bounds = np.linspace(0, len(spans), most + 1).astype(int)
        spans = [range(spans[first].start, spans[stop - 1].stop) for first, stop in pairwise(bounds)]
    costs = timeline.costs
    keyframe_of = np.cumsum(costs == 1)

    def cost(frames: list[int]) -> int:
        """Frames after one keyframe share their decoding."""
        furthest = np.zeros(keyframe_of[-1] + 1, int)
        np.maximum.at(furthest, keyframe_of[frames], costs[frames])
        return int(furthest.sum())

    def within(limit: int) -> list[int]:
        found = (_nearest_the_middle(span, costs, limit) for span in spans)
        return [frame for frame in found if frame is not None]

    def cheapest(span: range) -> int:
        return span[costs[span.start : span.stop].argmin()]

    limit = int(costs.max())
    while cost(chosen := within(limit)) > usual_cost and limit > 1:
        limit = limit * 3 // 4
    for frame in sorted(map(cheapest, _missed(shots, chosen)), key=costs.__getitem__)[: most - len(chosen)]:
        if cost([*chosen, frame]) <= max_cost:
            chosen.append(frame)
    parts = _split(range(len(timeline)), _PARTS_ALWAYS_SEEN)
    return sorted([*chosen, *map(cheapest, _missed(parts, chosen))])


def window_around(timeline: "Timeline", shot: range, frame: int) -> list[int]:
    """Choose frames `STEP_SECONDS` apart over two seconds of a shot, with `frame` among them.

    Args:
        timeline: Of the video.
        shot: The frame indices of the shot.
        frame: It is in the middle, unless the shot ends there or the frames before it are dear to decode.

    Returns:
        Frame indices, ascending.

    Example:
        >>> window_around(timeline, range(0, 250), 100)  # at 25 frames a second
        [75, 80, 85, 90, 95, 100, 105, 110, 115, 120, 125]
    """
    times = timeline.seconds[frame] + STEP_SECONDS * np.arange(-_WINDOW_STEPS, _WINDOW_STEPS + 1)
    frames = np.union1d(timeline.showing(times[(times >= 0) & (times < timeline.duration)]), [frame])
    dear = frames[(frames < frame) & (timeline.costs[frames] > timeline.costs[frame] + _SPARE_COST)]
    frames = frames[(frames >= max(shot.start, dear.max(initial=-1) + 1)) & (frames < shot.stop)]
    steps_away = abs(np.arange(len(frames)) - np.searchsorted(frames, frame))
    return sorted(frames[steps_away.argsort(kind="stable")[: _WINDOW_STEPS + 1]].tolist())


def _split(frames: range, parts: int) -> list[range]:
    bounds = np.linspace(frames.start, frames.stop, np.clip(parts, 1, len(frames)) + 1)
    return [range(math.floor(first), math.floor(stop)) for first, stop in pairwise(bounds)]


def _nearest_the_middle(span: range, costs: np.ndarray, limit: int) -> int | None:
    offsets = np.flatnonzero(costs[span.start : span.stop] <= limit)
    return span[offsets[abs(offsets - len(span) // 2).argmin()]] if len(offsets) else None


def _missed(spans: Sequence[range], frames: list[int]) -> list[range]:
    return [span for span in spans if not any(frame in span for frame in frames)]
