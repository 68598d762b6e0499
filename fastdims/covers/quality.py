"""Judge candidate frames: whether they are blank, blurred or in the middle of a fade."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 360
"""Frames are judged at this short side."""

_THUMBNAIL = (36, 64)
_SOFT = 0.1  # a sharpness that no picture in focus falls below, whatever it shows
_DARK, _FLAT = 0.12, 0.04  # the brightness, and the range of it, below which most of a picture is empty
_STANDS_OUT = 0.08  # from the picture's ground


class Looks(NamedTuple):
    """How N candidate frames look.

    Args:
        blank: bool [N]: black, white or of one colour, but for a logo near an edge.
        sparse: bool [N]: a small subject or a caption on a plain ground.
        fading: bool [N]: within a fade or a dissolve.
        blurred: bool [N]: out of focus, or smeared by motion.
        sharpness: [N]: near 0 where every edge is soft, and near 1 where they are a pixel wide.
        thumbnails: [N, 3, h, w], from 0 to 1.

    Example:
        >>> inspect_images(torch.zeros(2, 3, 90, 160, dtype=torch.uint8)).blank
        tensor([True, True])
    """

    blank: Tensor
    sparse: Tensor
    fading: Tensor
    blurred: Tensor
    sharpness: Tensor
    thumbnails: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Looks"]) -> "Looks":
        """The looks of several sets of candidates, one after another."""
        return cls._make(torch.cat(columns) for columns in zip(*parts, strict=True))

    @property
    def sound(self) -> Tensor:
        """bool [N]: neither blank, fading nor blurred."""
        return ~(self.blank | self.fading | self.blurred)

    @property
    def usual_sharpness(self) -> float:
        """That of the better frames that show a full picture: their upper quartile."""
        for judged in (~self.blank & ~self.sparse, ~self.blank):
            if judged.any():
                return self.sharpness[judged].quantile(0.75, interpolation="higher").item()
        return 0.0

    def blurred_below(self, sharpness: float) -> "Looks":
        """The same looks, with another bound on sharpness: frames of one video set their own standard."""
        return self._replace(blurred=self.sharpness < sharpness)

    def rows(self, indices: Sequence[int]) -> "Looks":
        """The looks of these candidates alone."""
        return Looks._make(field[list(indices)] for field in self)


def inspect_images(frames: Sequence[Tensor] | Tensor) -> Looks:
    """Judge pictures that have no neighbours in time. A fade then shows only once it is nearly blank.

    Args:
        frames: N pictures, each uint8 [3, H, W] in a size of its own.

    Returns:
        Their looks.

    Example:
        >>> inspect_images(read_frames("news.mp4", Evenly(10)).data).sharpness.argmax()
    """
    thumbnails = torch.stack([_thumbnail(frame) for frame in frames])
    darkest, brightest = thumbnails.mean(1).flatten(1).quantile(torch.tensor([0.02, 0.98]), dim=1)
    mostly_empty = (brightest < _DARK) | (brightest - darkest < _FLAT)
    height, width = _THUMBNAIL
    middle = thumbnails[..., height // 7 : -(height // 7), width // 7 : -(width // 7)].flatten(2)
    has_subject = (middle - middle.median(2, keepdim=True).values).abs().amax((1, 2)) > _STANDS_OUT
    sharpness = torch.stack([_sharpness(frame) for frame in frames])
    return Looks(
        blank=mostly_empty & ~has_subject,
        sparse=mostly_empty & has_subject,
        fading=torch.zeros_like(mostly_empty),
        blurred=sharpness < _SOFT,
        sharpness=sharpness,
        thumbnails=thumbnails,
    )


def inspect_window(frames: Tensor) -> Looks:
    """Judge frames that follow one another in a video, each compared with its neighbours.

    Args:
        frames: uint8 [N, 3, H, W], evenly spaced about 0.2 s apart.

    Returns:
        Their looks. The first and the last are fading if their one neighbour is.

    Example:
        >>> inspect_window(read_frames("news.mp4", range(100, 150, 5)).data).fading
    """
    looks = inspect_images(frames)
    if len(frames) < 3:
        return looks
    inner = _fading(before=looks.thumbnails[:-2], frame=looks.thumbnails[1:-1], after=looks.thumbnails[2:])
    return looks._replace(fading=torch.cat([inner[:1], inner, inner[-1:]]))


def scaled_size(height: int, width: int, short_side: int) -> tuple[int, int]:
    """Shrink a size, keeping its shape.

    Args:
        height: In pixels.
        width: In pixels.
        short_side: The most that the shorter side may be.

    Returns:
        (height, width), never larger than they were.

    Example:
        >>> scaled_size(1080, 1920, 360)
        (360, 640)
    """
    scale = min(1.0, short_side / min(height, width))
    return round(height * scale), round(width * scale)


def _thumbnail(frame: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(frame.cpu().float(), _THUMBNAIL) / 255


def _sharpness(frame: Tensor) -> Tensor:
    """How much of the change over 4 pixels happens within 1, along the more blurred axis.

    The ratio does not depend on contrast or on the amount of detail. Fourth powers let the strong edges
    speak, so that a soft background or noise does not. The margins, with their logos and bars, are left out.
    """
    grey = frame.cpu().float().mean(0)
    height, width = scaled_size(grey.shape[0], grey.shape[1], SIDE)
    grey = F.interpolate(grey[None, None], (height, width), mode="bilinear", antialias=True)[0, 0]
    grey = grey[height // 6 : height - height // 5, width // 8 : width - width // 8]
    ratios = []
    for lines in (grey, grey.T):
        near, far = ((lines[step:] - lines[:-step]).square().square().sum() ** 0.25 for step in (1, 4))
        ratios.append(near / far.clamp(min=1))
    ramp, step = 0.25, 0.25**0.25
    return ((torch.stack(ratios).min() - ramp) / (step - ramp)).clamp(0, 1)


def _fading(before: Tensor, frame: Tensor, after: Tensor) -> Tensor:
    before, frame, after = (thumbnails.mean(1).flatten(1) for thumbnails in (before, frame, after))
    # Both a fade and a dissolve put the frame halfway between its neighbours, which motion and cuts do not.
    change = (after - before).std(1)
    blended = (change > 0.1 * frame.std(1)) & ((frame - (before + after) / 2).std(1) < 0.12 * change)
    # A fade of a moving picture still scales its contrast and its distance from black or white.
    contrast = torch.stack([before, frame, after]).std(2).clamp(min=1e-3).log().diff(dim=0)
    level = torch.stack([before, frame, after]).mean(2).clamp(1e-3, 1 - 1e-3)
    scaled = torch.zeros_like(blended)
    for distance in (level, 1 - level):
        gain = distance.log().diff(dim=0)
        together = (gain * contrast > 0) & (gain.abs() > 0.05) & (contrast.abs() > 0.05)
        scaled |= together.all(0) & (gain.prod(0) > 0)
    return blended | scaled
