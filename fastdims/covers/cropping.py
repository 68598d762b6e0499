"""Crop a cover to another shape, around its subject."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fastdims.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_RATIO = 10
"""The most that one side of an aspect may be of the other."""

_SIDE = r"\s*([0-9]{1,5}(?:\.[0-9]{1,4})?)\s*"


class Box(NamedTuple):
    """A part of a picture in pixels, as Pillow's `crop` takes it.

    Example:
        >>> image.crop(Box(left=0, top=0, right=90, bottom=160))
    """

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def grown(self, share: float) -> "Box":
        """With this share of its width added on the left and right, and of its height above and below."""
        across, down = round(share * self.width), round(share * self.height)
        return Box(self.left - across, self.top - down, self.right + across, self.bottom + down)


@dataclass(frozen=True)
class Aspect:
    """The shape of a crop. `str` gives it as `W:H`.

    Args:
        width: In any unit.
        height: In the same unit.

    Example:
        >>> str(Aspect(9, 16))
        '9:16'
    """

    width: float
    height: float

    def __post_init__(self) -> None:
        shorter, longer = sorted((self.width, self.height))
        if not 0 < longer <= MAX_RATIO * shorter or not math.isfinite(self.width + self.height):
            raise InputError(f"an aspect must be from 1:{MAX_RATIO} to {MAX_RATIO}:1, not {self}")

    def __str__(self) -> str:
        return f"{self.width:g}:{self.height:g}"

    @classmethod
    def parse(cls, text: "str | Aspect") -> "Aspect":
        """Read an aspect as users write it.

        Args:
            text: Such as `9:16`, `1.91:1`, `4/5` or `1080x1920`.

        Returns:
            The aspect.

        Raises:
            InputError: If the text is no aspect.

        Example:
            >>> Aspect.parse("9:16")
            Aspect(width=9.0, height=16.0)
        """
        if isinstance(text, Aspect):
            return text
        if not (sides := re.fullmatch(f"{_SIDE}[:：/xX×]{_SIDE}", str(text))):
            raise InputError(f"an aspect is a width and a height, such as 9:16, not {text!r}")
        width, height = sides.groups()
        return cls(float(width), float(height))

    def largest_in(self, width: int, height: int) -> tuple[int, int]:
        """The size of the largest crop of this shape.

        Args:
            width: Of the picture, in pixels.
            height: Likewise.

        Returns:
            (width, height), to the nearest pixel.

        Example:
            >>> Aspect(1, 1).largest_in(1280, 720)
            (720, 720)
        """
        scale = min(width / self.width, height / self.height)
        return max(1, round(scale * self.width)), max(1, round(scale * self.height))


def crop_boxes(image: "Image", aspects: Iterable[Aspect]) -> dict[Aspect, Box]:
    """Find the largest crop of each shape that best holds a picture's subject.

    Args:
        image: Any picture.
        aspects: The shapes. The subject is looked for once for all of them.

    Returns:
        Each aspect's box, in the order given.

    Example:
        >>> crops = [image.crop(box) for box in crop_boxes(image, [Aspect(9, 16), Aspect(1, 1)]).values()]
    """
    from fastdims.covers.subject import Subject

    sizes = {aspect: aspect.largest_in(*image.size) for aspect in aspects}
    if all(size == image.size for size in sizes.values()):
        return dict.fromkeys(sizes, Box(0, 0, *image.size))
    subject = Subject(image)
    return {aspect: subject.box(*size) for aspect, size in sizes.items()}
