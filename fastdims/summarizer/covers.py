"""From the scores of candidate frames to covers that are sound and distinct."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdims.covers.cover import Cover
from fastdims.covers.quality import choose_covers, inspect_images
from fastdims.data.candidates import Candidates, decode_videos, require
from fastdims.data.manifest import Row
from fastdims.io.images import open_image
from fastdims.presets import FrameSettings

CANDIDATES_PER_COVER = 4


def best_covers(row: Row, candidates: Candidates | None, scores: Tensor | None, count: int) -> list[Cover]:
    """A video needs its inspected candidates. With no scores, the clearest frames are taken."""
    if row.features and scores is not None:  # there are no pictures to look at
        ranked = scores.argsort(descending=True, stable=True)[:count].tolist()
        return [Cover(None, at, None, scores[at].item()) for at in ranked]
    looks = candidates.looks if candidates and candidates.looks else inspect_images(pictures(row))
    covers = []
    for at in choose_covers(looks.sharpness if scores is None else scores, looks, count):
        score = None if scores is None else scores[at].item()
        if candidates and row.video:
            covers.append(Cover(Path(row.video), candidates.indices[at], candidates.seconds[at], score))
        else:
            covers.append(Cover(Path(row.frames[at]), at, None, score))
    return covers


def clearest_covers(row: Row, count: int) -> list[Cover]:
    """With no model to ask."""
    if not row.video:
        return best_covers(row, None, None, count)
    frames = FrameSettings(height=8, width=8, count=max(10, CANDIDATES_PER_COVER * count))
    ((_, candidates),) = decode_videos([row.video], frames, torch.device("cpu"), inspect=True)
    return best_covers(row, require(candidates), None, count)


def pictures(row: Row) -> list[Tensor]:
    """A row's images in their own shape, no larger than any model or check needs."""
    images = []
    for file in row.frames:
        (image := open_image(file)).thumbnail((960, 960))
        images.append(torch.from_numpy(np.array(image)).permute(2, 0, 1))
    return images
