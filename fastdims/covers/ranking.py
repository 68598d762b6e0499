"""From scored candidates to covers that an editor would accept: sound and distinct."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.covers.quality import Looks

_BLURRED = 0.6  # of the sharpness of the video's better frames
# Distances that count as the same picture, relaxed until there are enough covers. Unrelated: about 0.6.
_ALIKE = (0.4, 0.25, 0.12, 0.06, 0.02)


def choose_covers(scores: Tensor | Sequence[float], looks: Looks, count: int) -> list[int]:
    """Choose the best candidates that are sound and distinct.

    The score decides among sound frames that differ from those already chosen. Then come sound frames that
    differ less, then a small subject on a plain ground, and then flawed frames. A picture is never repeated,
    and a blank one is taken only if all are.

    Args:
        scores: [N]; higher is better.
        looks: Of the same N candidates.
        count: The most covers wanted.

    Returns:
        Indices of candidates, best first.

    Example:
        >>> looks = inspect_images(read_frames("news.mp4", Evenly(20)).data)
        >>> clearest = choose_covers(looks.sharpness, looks, count=3)
    """
    ranked = torch.as_tensor(scores).cpu().argsort(descending=True, stable=True).tolist()
    if looks.blank.all():
        return _least_blank(ranked, looks)[:count]
    shown = ~looks.blank
    full = shown & ~looks.sparse
    usual_sharpness = looks.sharpness[full if full.any() else shown].quantile(0.75, interpolation="higher")
    sound = shown & ~looks.fading & (looks.sharpness >= _BLURRED * usual_sharpness)
    distances = _distances(looks.thumbnails)

    chosen: list[int] = []
    for allowed in (sound & full, sound, shown):
        for alike in _ALIKE:
            for candidate in ranked:
                if (
                    len(chosen) < count
                    and allowed[candidate]
                    and (distances[candidate, chosen] > alike).all()
                ):
                    chosen.append(candidate)
    return chosen


def _least_blank(ranked: list[int], looks: Looks) -> list[int]:
    """One frame, from those with the most contrast: stars, a very dim scene or a subject at the edge."""
    pixels = looks.thumbnails.flatten(2)
    contrast = (pixels.amax(2) - pixels.amin(2)).amax(1)
    return [candidate for candidate in ranked if contrast[candidate] >= contrast.max() / 2][:1]


def _distances(thumbnails: Tensor) -> Tensor:
    """[N, N]: the mean difference of coarse layouts, over their contrast."""
    layouts = F.adaptive_avg_pool2d(thumbnails, (9, 16)).flatten(2)
    contrast = layouts.std(2).mean(1).clamp(min=0.02)
    distances = torch.cdist(layouts.flatten(1), layouts.flatten(1), p=1) / layouts[0].numel()
    return distances / (contrast[:, None] + contrast)
