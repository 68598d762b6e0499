"""Splits a video into its shots."""

import math
from bisect import bisect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

_SAMPLES_PER_SECOND = 8
_SPANS = (1, _SAMPLES_PER_SECOND)  # samples apart: cuts first, then dissolves
_THUMBNAIL = (18, 32)
_BATCH = 2048  # samples
_NOTICEABLE = 8  # a mean difference of pixels, out of 255
_SHORTEST, _LONGEST = 1.0, 30.0  # seconds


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
    from fastdims.video.reader import timeline_of

    timeline = timeline_of(video)
    samples = np.unique(timeline.showing(np.arange(0, timeline.duration, 1 / _SAMPLES_PER_SECOND)))
    cuts = [0.0, timeline.duration]
    for span, changes in _changes(video, samples).items():
        for sample in _sudden(changes, span):
            seconds = float(timeline.seconds[samples[sample]])
            after = bisect(cuts, seconds)
            if cuts[after - 1] + _SHORTEST <= seconds <= cuts[after] - _SHORTEST:
                cuts.insert(after, seconds)
    segments: list[tuple[float, float]] = []
    for start, end in pairwise(cuts):
        segments += pairwise(np.linspace(start, end, math.ceil((end - start) / _LONGEST) + 1).tolist())
    return segments


def _changes(video: Path | str, samples: np.ndarray) -> dict[int, np.ndarray]:
    """For each span, how much each sample differs from the one that much later. Few pictures are held."""
    from fastdims.video import read_frames

    parts: dict[int, list[np.ndarray]] = {span: [] for span in _SPANS}
    earlier = np.empty((0, 3 * math.prod(_THUMBNAIL)), np.int16)
    for start in range(0, len(samples), _BATCH):
        new = read_frames(video, samples[start : start + _BATCH], size=_THUMBNAIL).data.flatten(1).numpy()
        for span in _SPANS:
            pictures = np.concatenate([earlier[-span:], new])
            parts[span].append(np.abs(pictures[span:] - pictures[:-span]).mean(1))
        earlier = np.concatenate([earlier, new])[-max(_SPANS) :]
    return {span: np.concatenate(changes) for span, changes in parts.items()}


def _sudden(changes: np.ndarray, span: int) -> Iterator[int]:
    """The samples at which a change is far greater than those around it. Fast motion raises them all."""
    for sample in np.flatnonzero(changes > _NOTICEABLE):
        others = sample + span * np.array([-3, -2, -1, 1, 2, 3])
        around = changes[others[(others >= 0) & (others < len(changes))]]
        is_peak = changes[sample] == changes[max(sample - span, 0) : sample + span + 1].max()
        if is_peak and len(around) and changes[sample] > _NOTICEABLE + 2 * np.median(around):
            yield int(sample) + (span + 1) // 2
