"""Read chosen frames of one video or of many."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fastdims.errors import InputError
from fastdims.video.samplers import Sampler, Timeline

Path = str | os.PathLike[str]
Choice = Sequence[int] | Sampler


@dataclass(frozen=True)
class Frames:
    data: torch.Tensor
    indices: list[int]
    seconds: list[float]


@dataclass(frozen=True)
class VideoInfo:
    frames: int
    duration: float
    height: int
    width: int
    codec: str


@dataclass(frozen=True)
class DecodePath:
    name: str
    reason: str


def decode_path() -> DecodePath:
    return DecodePath("cpu", "no CUDA device")


def probe(path: Path) -> VideoInfo:
    import av

    try:
        with av.open(f"file:{path}") as container:
            stream = container.streams.video[0]
            count = sum(packet.size > 0 for packet in container.demux(stream))
            return VideoInfo(count, count / float(stream.guessed_rate or 25), stream.height, stream.width, "")
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"{path}: not a video") from error


def read_frames(
    path: Path,
    indices: Choice,
    *,
    size: tuple[int, int] | None = None,
    crop: bool = False,
    device: str | torch.device = "cpu",
    threads: int | None = None,
) -> Frames:
    import av

    info = probe(path)
    timeline = Timeline(
        np.arange(info.frames) * info.duration / info.frames, np.ones(info.frames), info.duration
    )
    wanted = [int(index) for index in (indices(timeline) if callable(indices) else indices)]
    height, width = size or (info.height, info.width)
    found = {}
    with av.open(f"file:{path}") as container:
        for index, frame in zip(range(max(wanted) + 1), container.decode(video=0), strict=False):
            if index in wanted:
                found[index] = frame.to_ndarray(width=width, height=height, format="rgb24")
    data = torch.from_numpy(np.stack([found[index] for index in wanted])).permute(0, 3, 1, 2)
    return Frames(data.to(device), wanted, timeline.seconds[wanted].tolist())


def read_many(
    videos: Iterable[tuple[Path, Choice]],
    *,
    size: tuple[int, int] | None = None,
    crop: bool = False,
    device: str | torch.device = "cpu",
    threads: int | None = None,
) -> Iterator[Frames | InputError]:
    for path, indices in videos:
        try:
            yield read_frames(path, indices, size=size, crop=crop, device=device, threads=threads)
        except InputError as error:
            yield error
