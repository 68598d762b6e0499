"""Frames of a video as still pictures."""

import math
from functools import cache
from pathlib import Path

from PIL import Image

from fastdims.covers.bars import picture_box
from fastdims.errors import InputError
from fastdims.video import DecodedFrame, Evenly
from fastdims.video.combing import without_combs
from fastdims.video.convert import to_rgb
from fastdims.video.reader import read_decoded

_FRAMES_FOR_BARS = 8


def stills(video: Path, indices: list[int], kept: dict[int, DecodedFrame]) -> list[Image.Image]:
    """These frames at full resolution, without combs or bars. Those in `kept` are not decoded again."""
    if missing := [index for index in indices if index not in kept]:
        kept = kept | dict(zip(missing, read_decoded(video, missing), strict=True))

    @cache
    def across_the_video() -> list[DecodedFrame]:
        try:
            return read_decoded(video, Evenly(_FRAMES_FOR_BARS, tolerance=math.inf))
        except InputError:  # damage elsewhere in the video does not spoil these frames
            return list(kept.values())

    images = []
    for index in indices:
        frame = without_combs(kept[index])
        image = Image.fromarray(to_rgb(frame, frame.size).transpose(1, 2, 0))
        images.append(image.crop(picture_box(frame, across_the_video)))
    return images
