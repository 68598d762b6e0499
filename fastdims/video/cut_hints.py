"""Where a video's index says that it may have cuts. Nothing is decoded."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastdims.video.index import FrameIndex

_NEIGHBORHOOD = 0.75  # seconds; enough to hold the large packets of an encoder's regular pattern
_MIN_KEYFRAME_SHARE = 0.25  # of a keyframe's size; a smaller packet cannot hold a new picture


class CutHints(NamedTuple):
    """Each has an entry for each frame."""

    keyframes: np.ndarray  # bool: it is decoded by itself
    early: np.ndarray  # bool: a keyframe that was not yet due, as encoders put at cuts
    spikes: np.ndarray  # its packet's size over the largest nearby; 0 if it is too small for a cut


def cut_hints(index: FrameIndex) -> CutHints:
    """An encoder cannot predict across a cut, so it starts afresh there or spends many more bytes."""
    keyframes = index.timeline.costs == 1
    keyframes[0] = True
    early = np.zeros_like(keyframes)
    early[_early(np.flatnonzero(keyframes), len(keyframes))] = True
    return CutHints(keyframes, early, _spikes(index, keyframes))


def _early(keyframes: np.ndarray, count: int) -> np.ndarray:
    intervals = np.diff(np.r_[keyframes, count])
    period, later = intervals.max(), keyframes[1:]
    before, after = intervals[:-1], intervals[1:]
    # At a rate such as 29.97, a regular interval varies by a frame.
    is_due = before >= period - 1
    repeats = (abs(before - after) <= 1) & (abs(before - np.r_[0, before][:-1]) <= 1)
    on_grid = np.isin(later - period, keyframes) & np.isin(later + period, keyframes)
    return later[~(is_due | repeats | on_grid)]


def _spikes(index: FrameIndex, keyframes: np.ndarray) -> np.ndarray:
    sizes = index.packets.sizes[index.order].astype(np.float32)
    predicted = np.where(keyframes, 0, sizes)
    reach = max(round(_NEIGHBORHOOD * len(sizes) / index.timeline.duration), 1)
    largest = sliding_window_view(np.pad(predicted, reach), reach).max(axis=1)
    nearby = np.maximum(largest[: len(sizes)], largest[reach + 1 :])
    latest = np.cumsum(keyframes) - 1
    keyframe_sizes = sizes[keyframes]
    smaller = np.minimum(keyframe_sizes, np.r_[keyframe_sizes[1:], np.inf])[latest]
    return np.where(predicted >= _MIN_KEYFRAME_SHARE * smaller, predicted / np.maximum(nearby, 1), 0)
