"""Where a video's index says that it may have cuts. Nothing is decoded."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastdims.video.index import FrameIndex

# Chosen on the edit that bench/video/shots.py makes with seed 0.
_REACH = 1.0  # seconds; enough to hold the large packets of an encoder's regular pattern
_STEP_WEIGHT = 0.25
_CLEAR_SCORE = 0.25


class CutHints(NamedTuple):
    """Each has an entry for each frame."""

    keyframes: np.ndarray  # bool: it is decoded by itself
    early: np.ndarray  # bool: a keyframe that was not yet due, as encoders put at cuts
    scores: np.ndarray  # how much the packets' sizes there look like a cut's
    likely: np.ndarray  # bool: early, or with a clear score that is the best within reach


def cut_hints(index: FrameIndex) -> CutHints:
    """An encoder cannot predict across a cut, so it starts afresh there or spends many more bytes."""
    keyframes = index.timeline.costs == 1
    keyframes[0] = True
    early = np.zeros_like(keyframes)
    early[_early(np.flatnonzero(keyframes), len(keyframes))] = True

    log_sizes = np.log(index.packets.sizes[index.order], dtype=np.float32)
    reach = math.ceil(_REACH * len(keyframes) / max(index.timeline.duration, _REACH))
    if keyframes.mean() > 0.5:  # nothing is predicted, so a size follows its picture's detail alone
        scores = abs(np.diff(log_sizes, prepend=log_sizes[0]))
    else:
        scores = np.zeros_like(log_sizes)
        scores[~keyframes] = _scores(log_sizes[~keyframes], reach)
    best_nearby = sliding_window_view(np.pad(scores, reach), 2 * reach + 1).max(axis=1)
    return CutHints(
        keyframes, early, scores, likely=early | ((scores > _CLEAR_SCORE) & (scores == best_nearby))
    )


def _early(keyframes: np.ndarray, count: int) -> np.ndarray:
    intervals = np.diff(np.r_[keyframes, count])
    period, later = intervals.max(), keyframes[1:]
    before, after = intervals[:-1], intervals[1:]
    # At a rate such as 29.97, a regular interval varies by a frame.
    is_due = before >= period - 1
    repeats = (abs(before - after) <= 1) & (abs(before - np.r_[0, before][:-1]) <= 1)
    on_grid = np.isin(later - period, keyframes) & np.isin(later + period, keyframes)
    return later[~(is_due | repeats | on_grid)]


def _scores(log_sizes: np.ndarray, reach: int) -> np.ndarray:
    """How far each packet stands above all near it, and how far their usual size steps up or down there."""
    windows = sliding_window_view(np.pad(log_sizes, reach, mode="reflect"), reach)
    before, after = windows[: len(log_sizes)], windows[reach + 1 :]
    spike = log_sizes - np.maximum(before.max(axis=1), after.max(axis=1))
    return spike + _STEP_WEIGHT * abs(before.mean(axis=1) - after.mean(axis=1))
