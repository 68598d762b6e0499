"""Read chosen frames of one video, or of many."""

import operator
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import av
import numpy as np
import torch

from fastdims.errors import InputError
from fastdims.video import cuda, kept
from fastdims.video.container import Source
from fastdims.video.convert import CpuCanvas, Normalize, Output
from fastdims.video.index import FrameIndex, index_frames, reindex_frames
from fastdims.video.picture import Size
from fastdims.video.runs import WrongIndexError, decode_frames, plan
from fastdims.video.samplers import Sampler

File = str | os.PathLike[str]
Choice = Sequence[int] | np.ndarray | torch.Tensor | Sampler
Engine = Literal["auto", "software", "nvdec"]

MAX_OUTPUT_BYTES = 16 * 2**30
_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)
# Each thread holds a decoder's pictures, some 40 MB at 1080p, so by default one video gets only a few.
_MAX_THREADS, _MAX_THREADS_TO_720P = 4, 8
# A core decodes about 1e9 pixels a second and NVDEC a few times that, but takes some 60 ms to start.
_NVDEC_MIN_PIXELS = 2e8
_NVDEC_MAX_THREADS = 2
_NVDEC_CODECS = ("h264", "hevc", "vp8", "vp9")  # whose standards fix every bit of the picture


@dataclass(frozen=True)
class Frames:
    data: torch.Tensor  # [N, 3, H, W], upright RGB
    indices: list[int]
    seconds: list[float]  # from the first frame
    preview: torch.Tensor | None = None  # the same frames, small, if asked for


@dataclass(frozen=True)
class VideoInfo:
    frames: int
    duration: float
    height: int  # as shown: upright, with square pixels
    width: int
    codec: str


class Options(TypedDict, total=False):
    """The keywords of `read_frames`."""

    size: Size | None
    crop: bool
    device: str | torch.device
    dtype: torch.dtype | None
    normalize: Normalize | None
    preview: int | None
    keep: slice | None
    stream: int | None
    decoder: Engine


def probe(path: File, *, stream: int | None = None) -> VideoInfo:
    """Count a video's frames and find its size. Only the first frame is decoded."""
    source = Source.of(Path(path), stream)
    with _naming(source):
        index = index_frames(source)
        return VideoInfo(len(index.order), index.timeline.duration, *index.size, index.packets.codec)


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
    """The frames at `indices`, exactly as a sequential decode gives them.

    `indices` may repeat and come in any order, or be a sampler. `size` is (height, width), by default that of
    the first frame as shown. The picture is stretched to it, or with `crop` keeps its shape and loses its
    edges. The data is uint8; or with a floating `dtype` runs from 0 to 1, before `normalize=(mean, std)`.
    `preview` asks for the frames again, as uint8 in their own shape with a short side no longer than it.
    `keep` picks rows whose decoded frames stay in memory, so that reading them again decodes nothing.
    """
    device, dtype = _resolve(device), dtype or (torch.float32 if normalize else torch.uint8)
    _check_options(size, device, dtype, normalize, decoder, threads)
    if preview is not None and preview < 1:
        raise InputError(f"preview must be at least 1, not {preview}")
    source = Source.of(Path(path), stream)

    def read(index: FrameIndex) -> Frames:
        chosen = _choose(index, indices)
        # Cropping by default keeps the shape of frames that come after a change of resolution.
        outputs = [
            Output((size[0], size[1]) if size else index.size, crop or not size, device, dtype, normalize)
        ]
        if preview:
            zoom = min(preview / min(index.size), 1)
            small = round(index.size[0] * zoom), round(index.size[1] * zoom)
            outputs.append(Output(small, True, device, torch.uint8, None))
        most = _MAX_THREADS_TO_720P if 0 < index.packets.pixels <= 1280 * 720 else _MAX_THREADS
        data, *previews = _decode(
            index, chosen, outputs, decoder, threads or min(torch.get_num_threads(), most), keep
        )
        return Frames(data, chosen, index.timeline.seconds[chosen].tolist(), *previews)

    with _naming(source):
        with suppress(WrongIndexError):
            return read(index_frames(source))
        return read(reindex_frames(source))


def read_many(
    videos: Iterable[tuple[File, Choice]], *, threads: int | None = None, **options: Unpack[Options]
) -> Iterator[Frames | InputError]:
    """`read_frames` for each (path, indices), in order, decoding a few videos ahead while the caller works.

    A video that cannot be read gives its error in place of its frames, so that one bad file ends no long job.
    """
    threads = torch.get_num_threads() if threads is None else threads
    options["device"] = device = _resolve(options.get("device", "cpu"))
    dtype = options.get("dtype") or torch.float32
    _check_options(
        options.get("size"), device, dtype, options.get("normalize"), options.get("decoder", "auto"), threads
    )
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    videos = iter(videos)
    first = list(islice(videos, threads))
    share = min(threads // max(len(first), 1), _MAX_THREADS)

    def read(path: File, indices: Choice) -> Frames | InputError:
        try:
            with cuda.on_stream(stream):
                return read_frames(path, indices, threads=share, **options)
        except InputError as error:
            return InputError(*error.args)  # without the traceback, which holds the decoder's pictures

    pool = ThreadPoolExecutor(threads, "fastdims-read")
    pending: deque[Future[Frames | InputError]] = deque()
    try:
        for video in chain(first, videos):
            pending.append(pool.submit(read, *video))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except WrongIndexError as error:
        raise source.error("the video is damaged: its frames differ from one decoding to the next") from error
    except (av.FFmpegError, OSError) as error:
        raise source.error(f"the file cannot be read: {error.strerror}") from error


def _resolve(device: str | torch.device) -> torch.device:
    """With its number: each thread has a current device of its own."""
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(f"frames cannot be read to {device}: torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _check_options(
    size: Size | None,
    device: torch.device,
    dtype: torch.dtype,
    normalize: Normalize | None,
    decoder: str,
    threads: int | None,
) -> None:
    if size is not None and (np.shape(size) != (2,) or np.asarray(size).dtype.kind != "i" or min(size) < 1):
        raise InputError(f"size must be (height, width) in whole pixels, not {size!r}")
    if dtype not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}")
    if normalize and (
        dtype == torch.uint8 or list(map(np.shape, normalize)) != [(3,)] * 2 or not all(normalize[1])
    ):
        raise InputError("normalize must be three means and three non-zero deviations, with a floating dtype")
    if decoder not in ("auto", "software", "nvdec"):
        raise InputError(f"decoder must be 'auto', 'software' or 'nvdec', not {decoder!r}")
    if decoder == "nvdec" and (
        reason := cuda.obstacle(device) if device.type == "cuda" else f"device is {device}"
    ):
        raise InputError(f"NVDEC cannot be used: {reason}")
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")


def _choose(index: FrameIndex, indices: Choice) -> list[int]:
    source, count = index.packets.source, len(index.order)
    try:
        values = indices(index.timeline) if callable(indices) else indices
    except InputError as error:
        raise source.error(str(error)) from error
    chosen = []
    for value in map(operator.index, values):
        if not 0 <= value < count:
            raise source.error(f"there is no frame {value}: the video has frames 0 to {count - 1}")
        chosen.append(value)
    return chosen


def _decode(
    index: FrameIndex,
    chosen: list[int],
    outputs: list[Output],
    decoder: Engine,
    threads: int,
    keep: slice | None,
) -> list[torch.Tensor]:
    source, device = index.packets.source, outputs[0].device
    for output in outputs:
        height, width = output.size
        source.check_picture(height, width)
        if len(chosen) * 3 * height * width * output.dtype.itemsize > MAX_OUTPUT_BYTES:
            limit = f"the limit of {MAX_OUTPUT_BYTES >> 30} GiB for one read"
            raise source.error(f"{len(chosen)} frames of {width}x{height} are past {limit}")
    rows = defaultdict(list)
    for row, frame in enumerate(chosen):
        rows[frame].append(row)
    fused = device.type == "cuda" and not cuda.obstacle(device)
    canvases = [cuda.KernelCanvas(len(chosen), o) if fused else CpuCanvas(len(chosen), o) for o in outputs]

    def draw(place: int, frame: av.VideoFrame, pixel_aspect: float) -> None:
        for canvas in canvases:
            canvas.draw(rows[place], frame, pixel_aspect)

    if rows and rows.keys() <= (known := kept.find(index)).keys():
        for place in rows:
            draw(place, *known[place])
        return [canvas.finish() for canvas in canvases]
    if fused and (decoder == "nvdec" or (decoder == "auto" and _repays_nvdec(index, chosen, threads))):
        # Software is the judge of a file that NVDEC fails on.
        with suppress(av.FFmpegError, InputError, WrongIndexError), torch.cuda.device(device):
            decode_frames(index, rows, draw, 1, cuda.nvdec(device))
            return [canvas.finish() for canvas in canvases]
    wanted, pictures = set(chosen[keep] if keep and kept.fits(index, chosen[keep]) else ()), kept.Pictures()

    def draw_and_keep(place: int, frame: av.VideoFrame, pixel_aspect: float) -> None:
        draw(place, frame, pixel_aspect)
        if place in wanted:
            pictures[place] = frame, pixel_aspect

    decode_frames(index, rows, draw_and_keep, threads)
    if keep:
        kept.store(index, pictures)
    return [canvas.finish() for canvas in canvases]


def _repays_nvdec(index: FrameIndex, chosen: list[int], threads: int) -> bool:
    if threads > _NVDEC_MAX_THREADS or index.packets.codec not in _NVDEC_CODECS:
        return False
    packets = sum(run.stop - run.start for run in plan(index, chosen))
    return packets * index.packets.pixels >= _NVDEC_MIN_PIXELS * threads
