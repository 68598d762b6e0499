"""A result as one HTML page that needs no other file."""

import base64
import io
import re
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import jinja2
from PIL.Image import Image

from fastdims.io.transcripts import joined
from fastdims.summarizer.pictures import Picture

if TYPE_CHECKING:
    from fastdims.summarizer.result import Result


def render(result: "Result", pictures: Sequence[Picture]) -> str:
    """The page's HTML, given the covers' pictures. All text is escaped."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"data_url": _data_url, "clock": _clock}
    template = environment.from_string(
        resources.files("fastdims.summarizer").joinpath("page.html").read_text("utf-8")
    )
    return template.render(
        result=result,
        pictures=pictures,
        said=joined(result.transcript),
        # Frames were stretched to the backbone's size; the cover has their true shape.
        frame_shape="{} / {}".format(*pictures[0].image.size) if pictures else "auto",
        language=_language(result.summary or result.article),
    )


def _language(text: str) -> str:
    """Only Chinese and Japanese are marked, since a browser draws their shared characters by it."""
    if re.search("[\u3040-\u30fa]{2}", text):
        return "ja"
    return "zh" if re.search("[\u4e00-\u9fff]{2}", text) else ""


def _data_url(image: Image, longest_side: int) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.save(file, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _clock(seconds: float) -> str:
    minutes, hundredths = divmod(round(100 * seconds), 6000)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{hours}:{hundredths / 100:05.2f}"
