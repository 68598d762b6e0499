"""How a stored picture is scaled, cut and turned to fill the output."""

import struct
from typing import NamedTuple

import av
from av.sidedata.sidedata import SideDataContainer, Type

Size = tuple[int, int]  # height, width


class Orientation(NamedTuple):
    """To stand a picture upright, swap its axes if `transposed`, then flip it."""

    transposed: bool = False
    flip_y: bool = False
    flip_x: bool = False

    def swap(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transposed else size


class Placement(NamedTuple):
    """Scale the stored picture to `scaled`, keep `kept` from `corner` on, then orient it."""

    scaled: Size
    corner: Size
    kept: Size
    orientation: Orientation


def orientation_of(frame: av.VideoFrame) -> Orientation:
    # `frame.side_data` would tie the frame into a reference cycle, which holds its pixels until a collection.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    if matrix is None:
        return Orientation()
    a, b, _, c, d = struct.unpack_from("5i", matrix)  # (x, y) is shown at (ax + cy, bx + dy)
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)


def _square_size(frame: av.VideoFrame, pixel_aspect: float) -> Size:
    if abs(pixel_aspect - 1) < 0.01:  # left by rounding to even sizes; resampling would only blur
        return frame.height, frame.width
    return frame.height, max(round(frame.width * pixel_aspect), 1)


def shown_size(frame: av.VideoFrame, pixel_aspect: float) -> Size:
    return orientation_of(frame).swap(_square_size(frame, pixel_aspect))


def place(frame: av.VideoFrame, pixel_aspect: float, size: Size, crop: bool) -> Placement:
    orientation = orientation_of(frame)
    scaled = kept = orientation.swap(size)
    if crop:
        height, width = _square_size(frame, pixel_aspect)
        zoom = max(kept[0] / height, kept[1] / width)
        scaled = round(height * zoom), round(width * zoom)
    return Placement(scaled, ((scaled[0] - kept[0]) // 2, (scaled[1] - kept[1]) // 2), kept, orientation)
