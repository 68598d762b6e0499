"""The decoded frames of the last read that asked to keep some: a cover is read soon after its candidates."""

from collections.abc import Collection

import av

from fastdims.video.index import FrameIndex

MAX_PIXELS = 32 * 1920 * 1080
Pictures = dict[int, tuple[av.VideoFrame, float]]
"""By frame number, with the aspect ratio of their pixels."""

_last: tuple[FrameIndex | None, Pictures] = None, {}


def fits(index: FrameIndex, frames: Collection[int]) -> bool:
    return 0 < len(frames) * index.packets.pixels <= MAX_PIXELS


def store(index: FrameIndex, pictures: Pictures) -> None:
    global _last
    _last = index, pictures


def find(index: FrameIndex) -> Pictures:
    """A file that has changed has a new index."""
    owner, pictures = _last
    return pictures if owner is index else {}
