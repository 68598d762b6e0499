"""Turn decoded frames into the output tensor on the CPU, with FFmpeg's scaler."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, cast

import av
import numpy as np
import torch
from av.video.plane import VideoPlane
from av.video.reformatter import Interpolation, VideoReformatter

from fastdims.io.images import flatten
from fastdims.video.color import LEVELS, is_full_range, matrix_of, tone_key, tone_map
from fastdims.video.picture import DecodedFrame, Size

Normalize = tuple[Sequence[float], Sequence[float]]
"""The mean and standard deviation of R, G and B, on a scale of 0 to 1."""
_RESIZING = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
_STRIP = 16  # rows tone-mapped at a time, so that they stay in the cache
_local = threading.local()


@dataclass(frozen=True)
class Output:
    """The tensor that a read fills."""

    size: Size
    crop: bool
    device: torch.device
    dtype: torch.dtype
    normalize: Normalize | None

    def affine(self) -> tuple[list[float], list[float]]:
        """The scale and shift that take each channel from 0..255 to its final value."""
        if self.dtype == torch.uint8:
            return [1.0] * 3, [0.0] * 3
        means, deviations = self.normalize or ([0.0] * 3, [1.0] * 3)
        return [1 / (255 * d) for d in deviations], [-m / d for m, d in zip(means, deviations, strict=True)]

    def finish(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 [..., 3, H, W] on the CPU."""
        if self.device.type == "cuda":
            pixels = pixels.pin_memory()
        pixels = pixels.to(self.device, non_blocking=self.device.type == "cuda")
        if self.dtype == torch.uint8:
            return pixels
        scale, shift = torch.tensor(self.affine(), device=self.device)[..., None, None]
        return torch.addcmul(shift, pixels, scale).to(self.dtype)


def lines_of(plane: VideoPlane, dtype: type[np.generic] = np.uint8) -> np.ndarray:
    """A view of the plane from its top line down, with the padding that ends each line."""
    return np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[:: np.sign(plane.line_size)]


def _color_options(frame: av.VideoFrame) -> dict[str, Any]:
    color_range = "JPEG" if is_full_range(frame) else "MPEG"
    return {"src_colorspace": matrix_of(frame).name, "src_color_range": color_range, "threads": 1}


def _scale(frame: av.VideoFrame, size: Size, deep: bool) -> np.ndarray:
    """RGB as [3, H, W] of 8 bits, or if `deep` of 16."""
    if not hasattr(_local, "scalers"):
        # Each keeps its filters for the next frame.
        _local.scalers = lru_cache(2)(lambda size: VideoReformatter())
    scaler = _local.scalers(size)
    options, (height, width) = _color_options(frame), size
    if size == (frame.height, frame.width) and not deep:  # bit for bit what other FFmpeg readers give
        return scaler.reformat(frame, format="rgb24", **options).to_ndarray().transpose(2, 0, 1)
    # With chroma at full resolution, planar output is several times as fast as packed.
    planar, dtype = ("gbrp16le", np.uint16) if deep else ("gbrp", np.uint8)
    scaled = scaler.reformat(frame, width, height, planar, interpolation=_RESIZING, **options)
    green, blue, red = (lines_of(plane, dtype)[:, :width] for plane in scaled.planes)
    return np.stack([red, green, blue])


@cache
def _may_be_transparent(pixel_format: str) -> bool:
    layout = av.VideoFormat(pixel_format)
    return layout.has_palette or any(component.is_alpha for component in layout.components)


def _opaque(frame: av.VideoFrame) -> av.VideoFrame:
    """The frame on a plain ground, if any of it is transparent."""
    if not _may_be_transparent(frame.format.name):
        return frame
    rgba = frame.reformat(format="rgba", **_color_options(frame)).to_ndarray()
    if rgba[..., 3].min() == 255:
        return frame
    return av.VideoFrame.from_ndarray(flatten(rgba), "rgb24")


def to_rgb(decoded: DecodedFrame, size: Size, crop: bool = False) -> np.ndarray:
    """The frame upright, as uint8 [3, H, W] in any layout."""
    scaled, (top, left), (height, width) = decoded.placement(size, crop)
    tone, orientation = tone_key(decoded.frame), decoded.orientation
    pixels = _scale(_opaque(decoded.frame), scaled, deep=tone is not None)
    pixels = pixels[:, top : top + height, left : left + width]
    if tone:
        strips = (pixels[:, row : row + _STRIP] for row in range(0, height, _STRIP))
        levels = (strip // (2**16 // LEVELS) for strip in strips)
        pixels = np.concatenate(list(map(tone_map(*tone).apply, levels)), axis=1)
    if orientation.transposed:
        pixels = pixels.transpose(0, 2, 1)
    return pixels[:, :: -1 if orientation.flip_y else 1, :: -1 if orientation.flip_x else 1]


class CpuCanvas:
    """The output, filled a row at a time from any thread."""

    def __init__(self, rows: int, output: Output) -> None:
        self.output = output
        self.pixels = torch.empty(rows, 3, *output.size, dtype=torch.uint8, device="cpu")

    def draw(self, rows: list[int], decoded: DecodedFrame) -> None:
        """Put the frame in each of these rows."""
        self.pixels.numpy()[rows] = to_rgb(decoded, self.output.size, self.output.crop)

    def finish(self) -> torch.Tensor:
        """The output, once every row is drawn."""
        return self.output.finish(self.pixels)
