"""Splits a video into its shots."""

import math
from bisect import bisect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

_SAMPLES_PER_SECOND = 8
_NOTICEABLE = 8  # a mean difference of pixels, out of 255
_SHORTEST, _LONGEST = 1.0, 30.0  # seconds


def detect_shots(video: Path | str) -> list[tuple[float, float]]:
    """Splits at cuts and dissolves, and a long take evenly, so that segments last 1 to 30 seconds."""
    from fastdims.video import Timeline, probe, read_frames

    def regularly(timeline: Timeline) -> np.ndarray:
        return np.unique(timeline.showing(np.arange(0, timeline.duration, 1 / _SAMPLES_PER_SECOND)))

    frames, duration = read_frames(video, regularly, size=(18, 32)), probe(video).duration
    pictures = frames.data.flatten(1).numpy().astype(np.int16)
    cuts = [0.0, duration]
    for span in (1, _SAMPLES_PER_SECOND):  # cuts first, then dissolves
        for at in _sudden_changes(pictures, span):
            place = bisect(cuts, seconds := frames.seconds[at])
            if cuts[place - 1] + _SHORTEST <= seconds <= cuts[place] - _SHORTEST:
                cuts.insert(place, seconds)
    takes = pairwise(cuts)
    edges = (
        np.linspace(start, end, math.ceil((end - start) / _LONGEST) + 1).tolist() for start, end in takes
    )
    return [segment for take in edges for segment in pairwise(take)]


def _sudden_changes(pictures: np.ndarray, span: int) -> Iterator[int]:
    """Where pictures `span` apart differ far more than those around them. Fast motion raises them all."""
    changes = np.abs(pictures[span:] - pictures[:-span]).mean(1)
    for at in np.flatnonzero(changes > _NOTICEABLE):
        others = at + span * np.array([-3, -2, -1, 1, 2, 3])
        around = changes[others[(others >= 0) & (others < len(changes))]]
        peak = changes[at] == changes[max(at - span, 0) : at + span + 1].max()
        if peak and len(around) and changes[at] > _NOTICEABLE + 2 * np.median(around):
            yield int(at) + (span + 1) // 2
