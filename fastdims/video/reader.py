"""Read chosen frames of a video."""

import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
import torch

from fastdims.errors import InputError
from fastdims.video.container import Source
from fastdims.video.convert import Normalize
from fastdims.video.drawing import default_threads, draw_frames
from fastdims.video.index import FrameIndex, index_frames, reindex_frames
from fastdims.video.options import Engine, Request, resolve_device
from fastdims.video.picture import DecodedFrame, Size
from fastdims.video.runs import WrongIndexError, decode_frames
from fastdims.video.samplers import Sampler, Timeline

T = TypeVar("T")
File = str | os.PathLike[str]
Choice = Sequence[int] | np.ndarray | torch.Tensor | Sampler


@dataclass(frozen=True)
class Frames:
    """What `read_frames` returns.

    Args:
        data: [N, 3, H, W], upright RGB.
        indices: Each row's frame, counted from 0 in the order that frames are shown.
        seconds: Each row's time, from the first frame.
        preview: uint8 [N, 3, h, w]: the same frames, small, if `preview` was given.
        notes: What a user should know about the file, such as that it ends early.
        kept: The decoded frames that `keep` asked for, by frame index.

    Example:
        >>> frames = read_frames("news.mp4", [0, 50])
        >>> frames.seconds
        [0.0, 2.0]
    """

    data: torch.Tensor
    indices: list[int]
    seconds: list[float]
    preview: torch.Tensor | None = None
    notes: list[str] = field(default_factory=list)
    kept: dict[int, DecodedFrame] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class VideoInfo:
    """What `probe` returns.

    Args:
        frames: How many frames can be read.
        duration: In seconds.
        height: Of the first frame as shown: cropped, upright and with square pixels.
        width: Likewise.
        codec: FFmpeg's name for its decoder.
        notes: What a user should know about the file, such as that it ends early.

    Example:
        >>> probe("news.mp4").duration
        60.0
    """

    frames: int
    duration: float
    height: int
    width: int
    codec: str
    notes: list[str] = field(default_factory=list, hash=False)


def probe(path: File, *, stream: int | None = None) -> VideoInfo:
    """Count a video's frames and find its size. Of most files, only the first frame is decoded.

    Args:
        path: A local video file.
        stream: Which of its video streams, from 0. By default the file's default one, else the largest.

    Returns:
        Its length, size and codec.

    Raises:
        InputError: If the file is not a video that can be read.

    Example:
        >>> probe("news.mp4").frames
        1500
    """

    def describe(index: FrameIndex) -> VideoInfo:
        height, width = index.size
        duration, codec = index.timeline.duration, index.packets.codec
        return VideoInfo(len(index.order), duration, height, width, codec, notes=index.notes)

    return with_index(path, stream, describe)


def read_frames(
    path: File,
    indices: Choice,
    *,
    size: Size | None = None,
    crop: bool = False,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    normalize: Normalize | None = None,
    preview: int | None = None,
    keep: slice | None = None,
    stream: int | None = None,
    decoder: Engine = "auto",
    threads: int | None = None,
) -> Frames:
    """Read the frames at `indices`, exactly as a sequential decode gives them.

    Args:
        path: A local video file.
        indices: Frame indices, in any order and with repeats, or a sampler that chooses them.
        size: (height, width). By default that of the first frame as shown.
        crop: Keep the picture's shape and cut its edges, instead of stretching it to `size`.
        device: Where the data goes.
        dtype: uint8 by default. With a floating type, values run from 0 to 1.
        normalize: (mean, std) of R, G and B. `dtype` is then float32 by default.
        preview: Also give the frames as uint8 in their own shape, with a short side no longer than this.
        keep: The rows whose decoded frames are handed back in `Frames.kept`, if they are not too many.
        stream: Which of the file's video streams, as in `probe`.
        decoder: "auto", "software" or "nvdec".
        threads: By default torch's number, up to 4, or up to 8 for 720p and less.

    Returns:
        The frames as [N, 3, H, W], with their indices and times.

    Raises:
        InputError: If the file, one of these frames or an option cannot be used.

    Example:
        >>> read_frames("news.mp4", Evenly(10), size=(224, 224)).data.shape
        torch.Size([10, 3, 224, 224])
    """
    request = Request(
        size=size,
        crop=crop,
        device=resolve_device(device),
        dtype=dtype,
        normalize=normalize,
        preview=preview,
        keep=keep,
        stream=stream,
        decoder=decoder,
        threads=threads,
    )
    return read_request(path, indices, request)


def read_request(path: File, indices: Choice, request: Request) -> Frames:
    """`read_frames`, with options that are already checked."""

    def read(index: FrameIndex) -> Frames:
        chosen = _choose(index, indices)
        (data, *previews), kept = draw_frames(index, chosen, request)
        seconds = index.timeline.seconds[chosen].tolist()
        return Frames(data, chosen, seconds, previews[0] if previews else None, index.notes, kept)

    return with_index(path, request.stream, read)


def timeline_of(path: File) -> Timeline:
    """When each of a video's frames is shown."""
    return with_index(path, None, lambda index: index.timeline)


def read_decoded(path: File, indices: Choice) -> list[DecodedFrame]:
    """The frames at `indices` as the decoder gives them, each in its own size."""

    def read(index: FrameIndex) -> list[DecodedFrame]:
        chosen, found = _choose(index, indices), dict[int, DecodedFrame]()
        decode_frames(index, set(chosen), found.__setitem__, threads=default_threads(index))
        return [found[frame_index] for frame_index in chosen]

    return with_index(path, None, read)


def with_index(path: File, stream: int | None, work: Callable[[FrameIndex], T]) -> T:
    """Does the work again with a verified index if the first proves wrong. Errors name the file."""
    source = Source.of(Path(path), stream)
    try:
        with suppress(WrongIndexError):
            return work(index_frames(source))
        return work(reindex_frames(source))
    except WrongIndexError as error:
        raise source.error("the video is damaged: its frames differ from one decoding to the next") from error
    except (av.FFmpegError, OSError) as error:
        raise source.error(f"the file cannot be read: {error.strerror}") from error


def _choose(index: FrameIndex, indices: Choice) -> list[int]:
    source, count = index.packets.source, len(index.order)
    try:
        values = indices(index.timeline) if callable(indices) else indices
    except InputError as error:
        raise source.error(str(error)) from error
    chosen = [operator.index(value) for value in values]
    for value in chosen:
        if not 0 <= value < count:
            raise source.error(f"there is no frame {value}: the video has frames 0 to {count - 1}")
    return chosen
