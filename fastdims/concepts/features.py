"""Segments' frames and the frozen encoders' outputs, each computed once and kept in a temporary file."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdims.backbones.image_text import Encoded, ImageTextModel
from fastdims.concepts.dataset import Video
from fastdims.concepts.segments import middle_frames
from fastdims.covers.quality import scaled_size
from fastdims.errors import InputError
from fastdims.io.images import open_image, read_image
from fastdims.runtime.progress import track
from fastdims.settings.concepts import FRAMES_PER_SEGMENT


class Pairs(NamedTuple):
    """Segments, and the distinct sentences that describe them."""

    segments: Encoded
    """With K frames a segment: pooled [N, K, D] and tokens [N, K, L, C]."""
    sentences: Encoded
    target: Tensor
    """int64 [N]: each segment's sentence."""


def distinct_sentences(videos: Sequence[Video]) -> tuple[list[str], Tensor]:
    """The sentences of the shown steps, each once, and each step's index among them."""
    sentences = [step.sentence for video in videos for step in video.shown_steps]
    indices = {text: index for index, text in enumerate(dict.fromkeys(sentences))}
    return list(indices), torch.tensor([indices[text] for text in sentences])


class Examples:
    """The shown steps of some videos. They are decoded at once, so that a bad file stops the work early."""

    def __init__(self, videos: Sequence[Video], encoder: ImageTextModel) -> None:
        steps = [step for video in videos for step in video.shown_steps]
        if not steps:
            raise InputError("no step has a video or frames")
        self.sentences, self.target = distinct_sentences(videos)
        encoder.reader.check(" ".join(self.sentences[:1000]), "the text of the steps")
        self._frames_per_step = max(len(step.frames) or FRAMES_PER_SEGMENT for step in steps)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._stored: list[tuple[int, torch.Size]] = []
        for video in track(videos, "Reading frames"):
            for frames in _step_frames(video, encoder.image_side):
                self._stored.append((self._file.tell(), frames.shape))
                self._file.write(frames.numpy().tobytes())

    def frames(self, row: int) -> Tensor:
        """uint8 [K, 3, H, W]. A step with fewer images than the others repeats its last."""
        offset, shape = self._stored[row]
        self._file.seek(offset)
        frames = torch.frombuffer(bytearray(self._file.read(shape.numel())), dtype=torch.uint8).view(shape)
        return frames[torch.arange(self._frames_per_step).clamp(max=len(frames) - 1)]

    def encode(self, encoder: ImageTextModel, views: bool) -> Pairs:
        """The frozen encoders' outputs for all steps and sentences."""
        sentences, count = encode_sentences(encoder, self.sentences), len(self.target)
        segments = encode_segments(encoder, map(self.frames, range(count)), count, views)
        return Pairs(segments, sentences, self.target)


def _step_frames(video: Video, short_side: int) -> Iterator[Tensor]:
    in_video = [step.segment for step in video.steps if not step.frames]
    decoded = middle_frames(video.path, in_video, short_side) if video.path and in_video else iter(())
    for step in video.shown_steps:
        if step.frames:
            width, height = open_image(step.frames[0]).size
            size = scaled_size(height, width, short_side)
            yield torch.stack([read_image(path, size) for path in step.frames])
        else:
            yield next(decoded)


def take(encoded: Encoded, rows: Tensor | slice, device: torch.device | str = "cpu") -> Encoded:
    """Some rows of each field, on `device`."""
    return Encoded._make(field[rows].to(device) for field in encoded)


def three_views(frames: Tensor) -> list[Tensor]:
    """The first frame mirrored, the middle one, and the central square of the last."""
    side = min(frames.shape[2:])
    top, left = ((size - side) // 2 for size in frames.shape[2:])
    return [frames[0].flip(2), frames[len(frames) // 2], frames[-1, :, top : top + side, left : left + side]]


def encode_batch(encoder: ImageTextModel, segments: Sequence[Tensor], views: bool) -> Encoded:
    """Segments of K uint8 frames each, [K, 3, H, W]."""
    pictures = [picture for frames in segments for picture in (three_views(frames) if views else frames)]
    pooled, tokens, lengths = encoder.encode_images(pictures)
    shape = len(segments), -1
    return Encoded(pooled.unflatten(0, shape), tokens.unflatten(0, shape), lengths.view(shape).sum(1))


@torch.no_grad()
def encode_segments(encoder: ImageTextModel, segments: Iterable[Tensor], count: int, views: bool) -> Encoded:
    """`count` segments as for `encode_batch`, with the results in a temporary file."""
    remaining = track(segments, "Encoding frames", count)
    start, stored = 0, None
    while batch := list(islice(remaining, encoder.batch_size // 2)):
        encoded = encode_batch(encoder, batch, views)
        stored = stored or _on_disk(count, like=encoded)
        for whole, part in zip(stored, encoded, strict=True):
            whole[start : start + len(batch)] = part
        start += len(batch)
    assert stored and start == count
    return stored


@torch.no_grad()
def encode_sentences(encoder: ImageTextModel, sentences: Sequence[str]) -> Encoded:
    """Batched by length, longest first, so that the first batch gives the size of all."""
    order = torch.tensor([encoder.reader.count(text) for text in sentences]).argsort(descending=True)
    stored = None
    for rows in track(order.split(4 * encoder.batch_size), "Encoding sentences"):
        encoded = encoder.encode_texts([sentences[row] for row in rows.tolist()])
        stored = stored or _on_disk(len(order), like=encoded)
        stored.pooled[rows], stored.lengths[rows] = encoded.pooled.cpu(), encoded.lengths.cpu()
        stored.tokens[rows, : encoded.tokens.shape[1]] = encoded.tokens.cpu()
    assert stored
    return stored


def _on_disk(rows: int, like: Encoded) -> Encoded:
    """Zeros, mapped from temporary files: the tokens of all of YouCook2 take 6 GB."""
    fields = []
    for field in like:
        shape = (rows, *field.shape[1:])
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, mode="w+", shape=math.prod(shape) * field.element_size())
        fields.append(torch.from_numpy(mapped).view(field.dtype).view(shape))
    return Encoded._make(fields)
