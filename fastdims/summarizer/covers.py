"""From the scores of candidate frames to covers that are sound and distinct."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdims.data.candidates import Candidates
from fastdims.data.images import open_image
from fastdims.data.manifest import Row
from fastdims.pretrained.covers import choose_covers, inspect_images, inspect_video
from fastdims.result import Cover

CANDIDATES_PER_COVER = 4


def best_covers(row: Row, candidates: Candidates, scores: Tensor, count: int) -> list[Cover]:
    if row.features:  # there are no pictures to look at
        ranked = scores.argsort(descending=True, stable=True)[:count].tolist()
        return [Cover(None, at, None, scores[at].item()) for at in ranked]
    return _choose(row, candidates.indices, candidates.seconds, scores, count)


def clearest_covers(row: Row, count: int) -> list[Cover]:
    """With no model to ask. They have no score."""
    if row.frames:
        return _choose(row, (), (), None, count)
    from fastdims.video import Evenly, read_frames

    frames = read_frames(row.video, Evenly(max(10, CANDIDATES_PER_COVER * count)), size=(8, 8))
    return _choose(row, frames.indices, frames.seconds, None, count)


def image_covers(row: Row, scores: Tensor, count: int) -> list[Cover]:
    return _choose(row, (), (), scores, count)


def pictures(row: Row) -> list[Tensor]:
    """A row's images in their own shape, no larger than any model or check needs."""
    images = []
    for file in row.frames:
        (image := open_image(file)).thumbnail((960, 960))
        images.append(torch.from_numpy(np.array(image)).permute(2, 0, 1))
    return images


def _choose(
    row: Row, indices: Sequence[int], seconds: Sequence[float], scores: Tensor | None, count: int
) -> list[Cover]:
    looks = inspect_video(row.video, indices) if row.video else inspect_images(pictures(row))
    covers = []
    for at in choose_covers(looks.sharpness if scores is None else scores, looks, count):
        score = None if scores is None else scores[at].item()
        if row.video:
            covers.append(Cover(Path(row.video), indices[at], seconds[at], score))
        else:
            covers.append(Cover(Path(row.frames[at]), at, None, score))
    return covers
