"""A chosen cover, and its picture."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fastdims.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class Cover:
    source: Path | None
    """The video, or the image where the candidates were images. None where they were features."""
    index: int
    """The frame's number in the video, or the image's place among the candidates."""
    seconds: float | None
    """None for an image."""
    score: float | None
    """Higher is better. None where no model chose this frame."""
    path: Path | None = None
    """Where `Result.save` wrote it."""

    def image(self) -> "Image":
        """Decodes the cover at full resolution."""
        if not self.source:
            raise InputError("a cover that was chosen among precomputed features has no picture")
        return cover_images([self])[0]


def cover_images(covers: list[Cover]) -> list["Image"]:
    from fastdims.io.images import open_image, to_image

    sources = [cover.source for cover in covers if cover.source]
    if not sources or covers[0].seconds is None:
        return [open_image(source) for source in sources]
    from fastdims.video import read_frames

    return [to_image(frame) for frame in read_frames(sources[0], [c.index for c in covers]).data]
