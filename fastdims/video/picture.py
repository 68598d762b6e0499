"""A decoded picture, and how it is scaled, cut and turned to fill the output."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import av
from av.sidedata.sidedata import SideDataContainer, Type

Size = tuple[int, int]  # height, width


class Orientation(NamedTuple):
    """To stand a picture upright, swap its axes if `transposed`, then flip it."""

    transposed: bool = False
    flip_y: bool = False
    flip_x: bool = False

    @classmethod
    def of_matrix(cls, matrix: bytes) -> "Orientation":
        """From a display matrix as FFmpeg lays it out."""
        a, b, _, c, d = struct.unpack_from("5i", matrix)  # (x, y) is shown at (ax + cy, bx + dy)
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)

    def swap(self, size: Size) -> Size:
        """A stored size as shown, or a shown size as stored."""
        height, width = size
        return (width, height) if self.transposed else size

    def turned(self, quarter_turns: int) -> "Orientation":
        """This, followed by anticlockwise turns."""
        if not quarter_turns % 4:
            return self
        once = Orientation(not self.transposed, flip_y=not self.flip_x, flip_x=self.flip_y)
        return once.turned(quarter_turns - 1)


_UPRIGHT = Orientation()


def side_data(frame: av.VideoFrame, kind: Type) -> bytes | None:
    """The frame's side data of one kind, if it has any."""
    # `frame.side_data` would tie the frame into a reference cycle, which holds its pixels until a collection.
    data = SideDataContainer(frame).get(kind)  # type: ignore[call-arg]
    return None if data is None else bytes(data)


class Placement(NamedTuple):
    """Scale the stored picture to `scaled`, and keep `kept` from `corner` on."""

    scaled: Size
    corner: Size
    kept: Size


@dataclass(frozen=True, eq=False)
class DecodedFrame:
    """A frame as the decoder gave it, which can be shown at any size with no more decoding.

    It only saves time, so a pickle or a deep copy holds None in its stead.

    Args:
        frame: The stored picture, less the container's crop.
        pixel_aspect: A pixel's width over its height.
        orientation: How to stand it upright.

    Example:
        >>> frames = read_frames("news.mp4", Evenly(10), size=(224, 224), keep=slice(None))
        >>> index = frames.indices[3]
        >>> Cover(Path("news.mp4"), index, frames.seconds[3], None, decoded=frames.kept[index]).image()
    """

    frame: av.VideoFrame
    pixel_aspect: float = 1.0
    orientation: Orientation = _UPRIGHT

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    @property
    def size(self) -> Size:
        """Height and width as shown: upright, with square pixels."""
        return self.orientation.swap(self._square_size)

    @property
    def _square_size(self) -> Size:
        if abs(self.pixel_aspect - 1) < 0.01:  # left by rounding to even sizes; resampling would only blur
            return self.frame.height, self.frame.width
        return self.frame.height, max(round(self.frame.width * self.pixel_aspect), 1)

    def placement(self, size: Size, crop: bool) -> Placement:
        """How it fills an upright output of `size`: stretched, or with `crop` cut at its edges."""
        kept_height, kept_width = kept = self.orientation.swap(size)
        if not crop:
            return Placement(scaled=kept, corner=(0, 0), kept=kept)
        height, width = self._square_size
        zoom = max(kept_height / height, kept_width / width)
        height, width = round(height * zoom), round(width * zoom)
        return Placement((height, width), ((height - kept_height) // 2, (width - kept_width) // 2), kept)
