"""Covers that an editor would accept: distinct, and not blank, blurred or in the middle of a fade."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from fastdims.video import Sampler, Timeline

SIDE = 360
"""Frames are judged at this short side."""

_THUMBNAIL = (36, 64)
_NEIGHBOUR_SECONDS = 0.2
_BLURRED = 0.6  # of the sharpness of the video's better frames
# Distances that count as the same picture, relaxed until there are enough covers. Unrelated: about 0.6.
_ALIKE = (0.4, 0.25, 0.12, 0.06, 0.02)


class Looks(NamedTuple):
    """Of N candidate frames."""

    blank: Tensor
    """bool [N]: black, white or of one colour."""
    fading: Tensor
    """bool [N]: within a fade or a dissolve."""
    sharpness: Tensor
    """[N]: near 0 where every edge is soft, and near 1 where they are a pixel wide."""
    thumbnails: Tensor
    """[N, 3, h, w], from 0 to 1."""

    def rows(self, index: Sequence[int]) -> "Looks":
        return Looks._make(field[list(index)] for field in self)


def inspect_images(frames: Sequence[Tensor] | Tensor) -> Looks:
    """Of uint8 [3, H, W] pictures. With no neighbours in time, a fade shows only once it is nearly blank."""
    thumbnails = torch.stack([_thumbnail(frame) for frame in frames])
    grey = thumbnails.mean(1).flatten(1)
    darkest, brightest = grey.quantile(torch.tensor([0.02, 0.98]), dim=1)
    blank = (brightest < 0.12) | (brightest - darkest < 0.04)
    return Looks(blank, torch.zeros_like(blank), torch.stack([_sharpness(f) for f in frames]), thumbnails)


def with_neighbours(choice: "Sampler | Sequence[int]") -> "Sampler":
    """Samples a frame just before each chosen one, that one, and one just after, for `inspect_triples`."""

    def sampler(timeline: "Timeline") -> np.ndarray:
        chosen = np.asarray(choice(timeline) if callable(choice) else choice)
        times = timeline.seconds[chosen, None] + [-_NEIGHBOUR_SECONDS, _NEIGHBOUR_SECONDS]
        before, after = timeline.showing(times.clip(0, timeline.duration)).T
        return np.stack([before, chosen, after], axis=1).ravel()

    return sampler


def inspect_triples(frames: Tensor) -> Looks:
    """Of `frames[1::3]`, each compared with its neighbours; uint8 [3 N, 3, H, W]."""
    looks = inspect_images(frames[1::3])
    before, after = (torch.stack([_thumbnail(frame) for frame in frames[start::3]]) for start in (0, 2))
    return looks._replace(fading=_fading(before, looks.thumbnails, after))


def choose_covers(scores: Tensor | Sequence[float], looks: Looks, count: int) -> list[int]:
    """The places among the candidates of up to `count` covers, best first.

    The score decides among sound frames that differ from those already chosen. Then come sound frames that
    differ less, and then flawed ones. A picture is never repeated, and a blank one is taken only if all are.
    """
    ranked = torch.as_tensor(scores).cpu().argsort(descending=True, stable=True).tolist()
    if looks.blank.all():
        return ranked[: min(count, 1)]
    shown = ~looks.blank
    blurred = looks.sharpness < _BLURRED * looks.sharpness[shown].quantile(0.75, interpolation="higher")
    layouts = F.adaptive_avg_pool2d(looks.thumbnails, (9, 16)).flatten(2)
    contrast = layouts.std(2).mean(1).clamp(min=0.02)
    distances = torch.cdist(layouts.flatten(1), layouts.flatten(1), p=1) / layouts[0].numel()
    distances /= contrast[:, None] + contrast

    chosen: list[int] = []
    for allowed in (shown & ~blurred & ~looks.fading, shown):
        for alike in _ALIKE:
            for place in ranked:
                if len(chosen) < count and allowed[place] and (distances[place, chosen] > alike).all():
                    chosen.append(place)
    return chosen


def scaled_size(height: int, width: int, short_side: int) -> tuple[int, int]:
    """The same shape, and never larger."""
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
