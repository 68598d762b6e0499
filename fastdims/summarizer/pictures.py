"""The pictures of a result's covers, and the files that they are saved as."""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastdims.covers.cover import Cover, cover_images
from fastdims.covers.cropping import Aspect, Box, crop_boxes
from fastdims.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECTS = 20


class Picture(NamedTuple):
    """A cover's image, and where its crops lie in it."""

    cover: Cover
    image: "Image"
    crops: dict[Aspect, Box]

    def save(self, stem: str, write: Callable[[str, bytes], Path]) -> None:
        """Gives `write` each file's name and content, and tells the cover the paths that come back."""
        whole, *cropped = file_names(stem, list(self.crops))
        self.cover.path = write(whole, _jpeg(self.image))
        self.cover.crops = {
            str(aspect): write(name, _jpeg(self.image.crop(box)))
            for name, (aspect, box) in zip(cropped, self.crops.items(), strict=True)
        }


def pictures_of(covers: list[Cover], aspects: Sequence[Aspect]) -> list[Picture]:
    """One for each cover, or none for covers that were chosen among features."""
    return [
        Picture(cover, image, crop_boxes(image, aspects) if aspects else {})
        for cover, image in zip(covers, cover_images(covers), strict=False)
    ]


def parse_aspects(aspects: Iterable[Aspect | str]) -> list[Aspect]:
    """Each once, in the order given."""
    given = [aspects] if isinstance(aspects, str | Aspect) else aspects
    parsed = list(dict.fromkeys(map(Aspect.parse, given)))
    if len(parsed) > MAX_ASPECTS:
        raise InputError(f"there are more than the limit of {MAX_ASPECTS} aspects")
    return parsed


def file_names(stem: str, aspects: Sequence[Aspect]) -> list[str]:
    """Of a cover, and then of its crops."""
    return [f"{stem}.jpg", *(f"{stem}-{str(aspect).replace(':', 'x')}.jpg" for aspect in aspects)]


def _jpeg(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95)
    return file.getvalue()
