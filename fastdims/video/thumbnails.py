"""Tiny pictures of a video's frames, and the cuts that they show."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fastdims.errors import InputError
from fastdims.video.convert import to_rgb
from fastdims.video.drawing import default_threads
from fastdims.video.index import FrameIndex
from fastdims.video.picture import DecodedFrame
from fastdims.video.runs import decode_frames, plan

SAMPLES_PER_SECOND = 8
NOTICEABLE = 8  # a mean difference of pixels, out of 255
CONTEXT = 3 * SAMPLES_PER_SECOND  # samples on either side that a change is compared with
_SIZE = (18, 32)
_SPANS = (1, SAMPLES_PER_SECOND)  # samples apart: cuts first, then dissolves


def read_thumbnails(index: FrameIndex, frames: np.ndarray) -> dict[int, np.ndarray]:
    """uint8 [3, 18, 32] for each of these frames that is not in a damaged part of the video."""
    wanted, thumbnails = set(frames.tolist()), dict[int, np.ndarray]()

    def shrink(frame_index: int, decoded: DecodedFrame) -> None:
        thumbnails[frame_index] = to_rgb(decoded, _SIZE)

    try:
        decode_frames(index, wanted, shrink, default_threads(index))
    except InputError:
        for run in plan(index, wanted.difference(thumbnails)):
            with suppress(InputError):
                decode_frames(index, run.frames, shrink, threads=1)
    return thumbnails


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The mean difference of the pixels of thumbnails [..., 3, H, W], out of 255."""
    return np.abs(first.astype(np.int16) - second).mean(axis=(-3, -2, -1))


def color_difference(first: np.ndarray, second: np.ndarray) -> float:
    """The same with each channel's pixels sorted, so that what only moved does not count."""
    return float(difference(*(np.sort(pixels.reshape(3, 1, -1)) for pixels in (first, second))))


def seen_cuts(samples: np.ndarray, hinted: np.ndarray) -> Iterator[int]:
    """Which of thumbnails [N, 3, H, W], `SAMPLES_PER_SECOND` to a second, begin a shot.

    A cut's change is far greater than those around it, since fast motion raises them all. Less is asked of
    the samples that are `hinted`, bool [N].
    """
    for span in _SPANS:
        changes = difference(samples[span:], samples[:-span])
        for sample in np.flatnonzero(changes > NOTICEABLE).tolist():
            others = sample + span * np.array([-3, -2, -1, 1, 2, 3])
            around = changes[others[(others >= 0) & (others < len(changes))]]
            is_peak = changes[sample] == changes[max(sample - span, 0) : sample + span + 1].max()
            cut = sample + (span + 1) // 2
            factor = 1 if span == 1 and hinted[cut] else 2
            if is_peak and len(around) and changes[sample] > NOTICEABLE + factor * np.median(around):
                yield cut
