"""From scored candidates to covers that an editor would accept: sound and distinct."""

import math
from collections.abc import Sequence
from itertools import compress, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.covers.quality import Looks

# Distances that count as the same picture, relaxed until there are enough covers. Unrelated: about 0.6.
_ALIKE = (0.4, 0.25, 0.12, 0.06, 0.02)
SAME_VIEW = 0.12
"""Frames at a smaller distance show the same thing, so a model need score only one of them."""


def choose_covers(
    scores: Tensor | Sequence[float],
    looks: Looks,
    count: int,
    taken: Sequence[int] = (),
    min_distance: float = 0,
) -> list[int]:
    """Choose the best candidates that are sound and distinct.

    The score decides among sound frames that differ from those already chosen. Then come sound frames that
    differ less, then a small subject on a plain ground, and then flawed frames. A picture is never repeated,
    and a blank one is taken only if all are.

    Args:
        scores: [N]; higher is better.
        looks: Of the same N candidates.
        count: The most covers wanted.
        taken: Candidates that are chosen already. They come first, and count towards `count`.
        min_distance: No candidate is added that is nearer than this to a chosen one, in `distances`.

    Returns:
        Indices of candidates, best first.

    Example:
        >>> looks = inspect_images(read_frames("news.mp4", Evenly(20)).data)
        >>> clearest = choose_covers(looks.sharpness, looks, count=3)
    """
    ranked = torch.as_tensor(scores).cpu().argsort(descending=True, stable=True).tolist()
    if looks.blank.all():
        return list(taken) or _least_blank(ranked, looks)[:count]
    apart, chosen = distances(looks).numpy(), list(taken)
    nearest = apart[chosen].min(0, initial=math.inf)
    bounds = [bound for bound in _ALIKE if bound >= min_distance]
    for allowed, bound in product((looks.sound & ~looks.sparse, looks.sound, ~looks.blank), bounds):
        for candidate in compress(ranked, allowed[ranked].tolist()):
            if len(chosen) < count and nearest[candidate] > bound:
                chosen.append(candidate)
                nearest = np.minimum(nearest, apart[candidate])
    return chosen


def distances(looks: Looks) -> Tensor:
    """How much candidates differ: the mean difference of their coarse layouts, over their contrast.

    Args:
        looks: Of N candidates.

    Returns:
        [N, N]: 0 for the same picture, and about 0.6 for unrelated ones.

    Example:
        >>> distances(inspect_images(frames))[0].argmax()  # the least like the first
    """
    layouts = F.adaptive_avg_pool2d(looks.thumbnails, (9, 16)).flatten(2)
    contrast = layouts.std(2).mean(1).clamp(min=0.02)
    differences = torch.cdist(layouts.flatten(1), layouts.flatten(1), p=1) / layouts[0].numel()
    return differences / (contrast[:, None] + contrast)


def _least_blank(ranked: list[int], looks: Looks) -> list[int]:
    """One frame, from those with the most contrast: stars, a very dim scene or a subject at the edge."""
    pixels = looks.thumbnails.flatten(2)
    contrast = (pixels.amax(2) - pixels.amin(2)).amax(1)
    return [candidate for candidate in ranked if contrast[candidate] >= contrast.max() / 2][:1]
