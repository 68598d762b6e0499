"""Reads candidate frames from videos and image files, and judges their looks in the same pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fastdims.covers.cover import Cover
from fastdims.covers.quality import SIDE, Looks, inspect_images, inspect_triples, scaled_size, with_neighbours
from fastdims.covers.shortlist import Shortlist
from fastdims.data.candidates import Candidates
from fastdims.errors import InputError
from fastdims.inference.story import Story
from fastdims.io.images import open_image

if TYPE_CHECKING:
    from fastdims.video import Frames, Sampler

_CANDIDATES = slice(1, None, 3)  # among frames that were read `with_neighbours`
_SECOND_LOOK = 200  # frames
_IMAGES_AT_ONCE = 32
_LONGEST_IMAGE_SIDE = 960  # no model or check needs more


def inspect_video(story: Story, count: int, short_side: int, keep: bool) -> tuple[Shortlist, Tensor]:
    """Spreads candidates over a story's video or, if all of those are blank, over the parts that are not.

    Args:
        story: It gains any notes on its video.
        count: How many candidates to take.
        short_side: Of the pictures, in pixels.
        keep: Whether to hold the decoded frames, so that a cover is not decoded again.

    Returns:
        The candidates, and their pictures as uint8 [N, 3, H, W].
    """
    from fastdims.video import Evenly, probe, read_frames

    video = story.row.video
    info = probe(video)
    size = scaled_size(info.height, info.width, max(SIDE, short_side))

    def read(choice: "Sampler | Sequence[int]") -> tuple[Shortlist, Tensor]:
        frames = read_frames(video, with_neighbours(choice), size=size, keep=_CANDIDATES if keep else None)
        story.note(*frames.notes)
        return _shortlist(video, frames, inspect_triples(frames.data)), frames.data[_CANDIDATES]

    shortlist, pictures = read(Evenly(count))
    if shown := second_look(video, shortlist, count):
        return read(shown)
    return shortlist, pictures


def second_look(video: str, shortlist: Shortlist, count: int) -> list[int]:
    """If every candidate is blank, up to `count` frames of the video that are not. Otherwise none."""
    from fastdims.video import Evenly, probe, read_frames

    if not (shortlist.looks and shortlist.looks.blank.all()):
        return []
    info = probe(video)
    frames = read_frames(video, Evenly(_SECOND_LOOK), size=scaled_size(info.height, info.width, SIDE))
    shown = np.array(frames.indices)[~inspect_images(frames.data).blank.numpy()]
    return shown[:: max(1, -(-len(shown) // count))].tolist()


@dataclass
class InspectingDecoder:
    """Decodes videos for a backbone, and keeps each one's `Shortlist`, so that none is decoded twice."""

    choice: "Sampler | Sequence[int]"
    size: tuple[int, int]
    device: torch.device
    shortlists: dict[str, Shortlist] = field(default_factory=dict)

    def __call__(self, videos: list[str]) -> Iterator[tuple[str, Candidates | InputError]]:
        from fastdims.video import read_many

        jobs = [(video, with_neighbours(self.choice)) for video in videos]
        keep = _CANDIDATES if len(videos) == 1 else None  # one of them is about to be read as the cover
        decoded = read_many(jobs, size=self.size, device=self.device, preview=SIDE, keep=keep)
        for video, frames in zip(videos, decoded, strict=True):
            if isinstance(frames, InputError):
                yield video, frames
                continue
            assert frames.preview is not None
            self.shortlists[video] = _shortlist(video, frames, inspect_triples(frames.preview))
            yield video, Candidates.of_video(frames, _CANDIDATES)


def inspect_files(files: Sequence[str]) -> Shortlist:
    """Image files as candidates."""
    parts = [inspect_images(pictures) for pictures in pictures_in_batches(files)]
    frames = [Cover(Path(file), index, seconds=None, score=None) for index, file in enumerate(files)]
    return Shortlist(frames, Looks._make(torch.cat(columns) for columns in zip(*parts, strict=True)))


def pictures_in_batches(files: Sequence[str]) -> Iterator[list[Tensor]]:
    """Images as uint8 [3, H, W] in their own shape, a few at a time: a row may have thousands."""
    for start in range(0, len(files), _IMAGES_AT_ONCE):
        yield [_picture(file) for file in files[start : start + _IMAGES_AT_ONCE]]


def _picture(file: str) -> Tensor:
    image = open_image(file)
    image.thumbnail((_LONGEST_IMAGE_SIDE, _LONGEST_IMAGE_SIDE))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _shortlist(video: str, frames: "Frames", looks: Looks) -> Shortlist:
    times = zip(frames.indices[_CANDIDATES], frames.seconds[_CANDIDATES], strict=True)
    covers = [
        Cover(Path(video), index, seconds, score=None, decoded=frames.kept.get(index))
        for index, seconds in times
    ]
    return Shortlist(covers, looks)
