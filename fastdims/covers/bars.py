"""Find the black bars of a letterboxed or pillarboxed video.

Black at a picture's edge is a bar only if it is there through the video, and meets the picture along a
straight line. A dark scene, a night sky or the ground around a small subject is none.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastdims.covers.cropping import Box
from fastdims.video import DecodedFrame
from fastdims.video.convert import to_rgb

_BLACK = 24  # of 255; above the noise of a bar, and above black stored in the wrong range
_LUMA = np.array([0.3, 0.59, 0.11], np.float32)  # colour bleeds into a bar, and brightness does not
_SAMPLES = 64  # along each line
_LOGO_SHARE = 0.15  # of a bar, which logos and subtitles may light
_MIN_SPAN = 0.28  # of the frame; 9:16 within 16:9 spans 0.32
_MIN_BOXED_SPAN = 0.55  # with bars on all four sides
_MAX_LONE_BAR = 0.05  # a wider bar has a partner opposite
_USUALLY = 0.75  # a title or an advertisement may fill the frame


class _Lit(NamedTuple):
    """The share of each line that is not black."""

    rows: np.ndarray
    columns: np.ndarray


def picture_box(cover: DecodedFrame, video: Callable[[], Sequence[DecodedFrame]]) -> Box:
    """The part of a frame that lies within its video's bars.

    `video` gives frames from all over the video. It is called only if the cover has a black edge.
    """
    height, width = size = cover.size
    own = _lit(cover)
    if all(lines[0] > _LOGO_SHARE and lines[-1] > _LOGO_SHARE for lines in own):
        return Box(0, 0, width, height)
    others = [_lit(frame) for frame in video() if frame.size == size]
    rows = np.stack([lit.rows for lit in (own, *others)])
    columns = np.stack([lit.columns for lit in (own, *others)])
    (top, bottom), (left, right) = _span(rows), _span(columns)
    height_share, width_share = (bottom - top) / height, (right - left) / width
    if height_share < 1 and width_share < 1:
        is_picture = min(height_share, width_share) >= _MIN_BOXED_SPAN
    else:  # a picture between two bars runs the whole other way, and a subject on black does not
        is_picture = _reaches_both_ends(columns if height_share < 1 else rows)
    return Box(left, top, right, bottom) if is_picture else Box(0, 0, width, height)


def _reaches_both_ends(frames: np.ndarray) -> bool:
    margin = math.ceil(_MAX_LONE_BAR * frames.shape[1])
    return bool(frames[:, :margin].any() and frames[:, -margin:].any())


def _lit(frame: DecodedFrame) -> _Lit:
    height, width = frame.size
    by_row, by_column = (
        np.tensordot(_LUMA, to_rgb(frame, size), axes=1) > _BLACK
        for size in ((height, _SAMPLES), (_SAMPLES, width))
    )
    return _Lit(rows=by_row.mean(axis=1), columns=by_column.mean(axis=0))


def _span(frames: np.ndarray) -> tuple[int, int]:
    """The first line of the picture along one axis, and the line after its last.

    `frames` is [N, lines]: the lit shares of the cover, and then of other frames.
    """
    own = frames[0]
    frames = frames[frames.max(axis=1) > 0] if frames.any() else frames
    for lit in (frames.max(axis=0), np.quantile(frames, _USUALLY, axis=0, method="higher")):
        if lit.max() < 0.5:
            continue
        bright = np.flatnonzero(lit > lit.max() / 2)
        before, after = int(bright[0]), len(lit) - 1 - int(bright[-1])
        with_own = np.maximum(lit, own)
        if not (_is_bar(with_own[:before]) and _is_bar(with_own[::-1][:after])):
            continue
        is_paired = max(before, after) <= max(_MAX_LONE_BAR * len(lit), 3 * min(before, after))
        if (before or after) and is_paired and len(lit) - before - after >= _MIN_SPAN * len(lit):
            return before, len(lit) - after
    return 0, len(own)


def _is_bar(lit: np.ndarray) -> bool:
    """Of lines from the frame's edge up to the picture. The last two may be blurred into it."""
    clear = lit[:-2]
    return not len(clear) or bool(clear.mean() < _LOGO_SHARE and clear[-2:].min() < _LOGO_SHARE)
