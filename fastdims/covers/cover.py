"""A chosen cover, and its picture."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fastdims.covers.cropping import Aspect, crop_boxes
from fastdims.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from fastdims.video import DecodedFrame


@dataclass
class Cover:
    """A frame or an image that was chosen as a cover.

    Args:
        source: The video, or the image where the candidates were images. None where they were features.
        index: The frame's index in the video, or the image's among the candidates.
        seconds: The frame's time. None for an image.
        score: Higher is better. None where no model chose this frame.
        path: Where `Result.save` wrote it.
        crops: Where `Result.save` wrote its crops, by aspect: `{"9:16": path}`.
        decoded: The frame, from `Frames.kept`, which spares decoding it again. It is let go once it is used.

    Example:
        >>> Cover(Path("news.mp4"), index=75, seconds=3.0, score=None).image().save("cover.jpg")
    """

    source: Path | None
    index: int
    seconds: float | None
    score: float | None
    path: Path | None = None
    crops: dict[str, Path] = field(default_factory=dict, kw_only=True)
    decoded: "DecodedFrame | None" = field(default=None, repr=False, compare=False, kw_only=True)

    def image(self) -> "Image":
        """Make the cover's picture as a viewer sees it: upright, and without black bars or combs.

        Returns:
            An RGB image at full resolution.

        Example:
            >>> result.covers[0].image().save("cover.jpg")
        """
        if not self.source:
            raise InputError("a cover that was chosen among precomputed features has no picture")
        return cover_images([self])[0]

    def crop(self, aspect: str | Aspect) -> "Image":
        """Crop the cover's picture around its subject.

        Args:
            aspect: The width and the height of the shape, such as `"9:16"`.

        Returns:
            The largest crop of that shape, at full resolution.

        Example:
            >>> result.covers[0].crop("9:16").save("story.jpg")
        """
        aspect, image = Aspect.parse(aspect), self.image()
        return image.crop(crop_boxes(image, [aspect])[aspect])


def cover_images(covers: list[Cover]) -> list["Image"]:
    """Make the pictures of one result's covers, reading their video once.

    Args:
        covers: Frames of one video, or images.

    Returns:
        What `Cover.image` gives for each. Empty for covers that were chosen among features.

    Example:
        >>> images = cover_images(result.covers)
    """
    from fastdims.io.images import open_image

    sources = [cover.source for cover in covers if cover.source]
    if not sources or covers[0].seconds is None:
        return [open_image(source) for source in sources]
    from fastdims.covers.stills import stills

    kept = {cover.index: cover.decoded for cover in covers if cover.decoded}
    for cover in covers:
        cover.decoded = None
    return stills(sources[0], [cover.index for cover in covers], kept)
