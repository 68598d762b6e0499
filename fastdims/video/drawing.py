"""Fill a read's tensors with decoded frames, by the decoder and the converter that suit it."""

from collections import defaultdict
from contextlib import suppress

import av
import torch

from fastdims.errors import InputError
from fastdims.video import cuda
from fastdims.video.convert import CpuCanvas, Output
from fastdims.video.decoder import HardwareMismatchError
from fastdims.video.index import FrameIndex
from fastdims.video.options import Request
from fastdims.video.picture import DecodedFrame
from fastdims.video.runs import WrongIndexError, decode_frames, plan

MAX_OUTPUT_BYTES = 16 * 2**30
MAX_KEPT_PIXELS = 32 * 1920 * 1080
# Each thread holds a decoder's pictures, some 40 MB at 1080p, so by default one video gets only a few.
MAX_THREADS, _MAX_THREADS_TO_720P = 4, 8
# A core decodes about 1e9 pixels a second and NVDEC a few times that, but takes some 60 ms to start.
_NVDEC_MIN_PIXELS = 2e8
_NVDEC_MAX_THREADS = 2
_NVDEC_CODECS = ("h264", "hevc", "vp8", "vp9")  # whose standards fix every bit of the picture


def default_threads(index: FrameIndex) -> int:
    """How many threads decode a video when the caller does not say."""
    most = _MAX_THREADS_TO_720P if 0 < index.packets.pixels <= 1280 * 720 else MAX_THREADS
    return min(torch.get_num_threads(), most)


def draw_frames(
    index: FrameIndex, chosen: list[int], request: Request
) -> tuple[list[torch.Tensor], dict[int, DecodedFrame]]:
    """A tensor for each of the request's outputs, with a row for each chosen frame; and the frames kept."""
    outputs, device = request.outputs(index), request.device
    for output in outputs:
        _check_size(index, len(chosen), output)
    rows = defaultdict(list)
    for row, frame_index in enumerate(chosen):
        rows[frame_index].append(row)
    fused = device.type == "cuda" and not cuda.obstacle(device)
    canvases = [(cuda.KernelCanvas if fused else CpuCanvas)(len(chosen), output) for output in outputs]
    to_keep = set(chosen[request.keep]) if request.keep else set()
    kept: dict[int, DecodedFrame] = {}

    def draw(frame_index: int, decoded: DecodedFrame) -> None:
        for canvas in canvases:
            canvas.draw(rows[frame_index], decoded)
        frame = decoded.frame
        fits = len(to_keep) * frame.height * frame.width <= MAX_KEPT_PIXELS
        if frame_index in to_keep and fits and not frame.sw_format:
            kept[frame_index] = decoded

    threads = request.threads or default_threads(index)
    if fused and _uses_nvdec(index, chosen, request, threads):
        # Software is the judge of a file that NVDEC fails on.
        failures = av.FFmpegError, InputError, WrongIndexError, HardwareMismatchError
        with suppress(*failures), torch.cuda.device(device):
            decode_frames(index, rows, draw, threads=1, hwaccel=cuda.nvdec(device))
            return [canvas.finish() for canvas in canvases], kept
    decode_frames(index, rows, draw, threads=threads)
    return [canvas.finish() for canvas in canvases], kept


def _check_size(index: FrameIndex, count: int, output: Output) -> None:
    source, (height, width) = index.packets.source, output.size
    source.check_picture(height, width)
    if count * 3 * height * width * output.dtype.itemsize > MAX_OUTPUT_BYTES:
        limit = f"the limit of {MAX_OUTPUT_BYTES >> 30} GiB for one read"
        raise source.error(f"{count} frames of {width}x{height} are past {limit}")


def _uses_nvdec(index: FrameIndex, chosen: list[int], request: Request, threads: int) -> bool:
    if request.decoder != "auto":
        return request.decoder == "nvdec"
    if threads > _NVDEC_MAX_THREADS or index.packets.codec not in _NVDEC_CODECS:
        return False
    packets = sum(run.stop - run.start for run in plan(index, chosen))
    repays_its_start = packets * index.packets.pixels >= _NVDEC_MIN_PIXELS * threads
    return repays_its_start and cuda.has_nvdec_library()
