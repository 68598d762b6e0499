"""A video's segments, and the frames by which each is judged."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch import Tensor

from fastdims.covers.quality import scaled_size
from fastdims.errors import InputError
from fastdims.io.segments import Segment
from fastdims.settings.concepts import FRAMES_PER_SEGMENT
from fastdims.video import SegmentMiddles, Timeline, probe, read_frames
from fastdims.video.reader import timeline_of

SEGMENTS_PER_HOUR = 480
"""The image-text model takes most of the time, so a long video's shortest shots share a segment."""

_FRAMES_PER_READ = 64 * FRAMES_PER_SEGMENT
_MARGIN = 0.25  # seconds; a cut may be found a few frames from where it is
_MAX_PIXELS_FOR_MIDDLES = 1e10  # to decode; some 20 seconds of one core


def with_short_shots_joined(shots: Sequence[Segment]) -> list[Segment]:
    """At most `SEGMENTS_PER_HOUR` an hour, or in all if it is shorter. The shortest pairs go first."""
    bounds = np.unique(shots)
    most = SEGMENTS_PER_HOUR * max(bounds[-1] / 3600, 1)
    while len(bounds) - 1 > most:
        bounds = np.delete(bounds, np.argmin(bounds[2:] - bounds[:-2]) + 1)
    return list(pairwise(bounds.tolist()))


def middle_frames(video: Path | str, segments: Sequence[Segment], short_side: int) -> Iterator[Tensor]:
    """uint8 [3, 3, H, W] for each segment (section 3.1)."""
    duration = probe(video).duration
    if (last := max(start for start, _ in segments)) >= duration:
        raise InputError(f"{video}: lasts {duration:g} s, so no segment can start at {last:g} s")
    indices = SegmentMiddles(segments, FRAMES_PER_SEGMENT)(timeline_of(video))
    yield from _read(video, indices, FRAMES_PER_SEGMENT, short_side)


def single_frames(video: Path | str, segments: Sequence[Segment], short_side: int) -> Iterator[Tensor]:
    """uint8 [1, 3, H, W] for each segment: its middle, or a cheaper frame where the middles cost too much."""
    info, timeline = probe(video), timeline_of(video)
    indices = SegmentMiddles(segments, count=1)(timeline)
    if timeline.costs[indices].sum() * info.height * info.width > _MAX_PIXELS_FOR_MIDDLES:
        indices = _cheapest(timeline, segments)
    yield from _read(video, indices, 1, short_side)


def _cheapest(timeline: Timeline, segments: Sequence[Segment]) -> list[int]:
    margins = (min(_MARGIN, (end - start) / 4) for start, end in segments)
    inner = [(start + margin, end - margin) for (start, end), margin in zip(segments, margins, strict=True)]
    return SegmentMiddles(inner, count=1, tolerance=math.inf)(timeline)


def _read(video: Path | str, indices: list[int], per_segment: int, short_side: int) -> Iterator[Tensor]:
    info = probe(video)
    size = scaled_size(info.height, info.width, short_side)
    for start in range(0, len(indices), _FRAMES_PER_READ):
        frames = read_frames(video, indices[start : start + _FRAMES_PER_READ], size=size)
        yield from frames.data.split(per_segment)
