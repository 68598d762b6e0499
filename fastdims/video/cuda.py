"""Turn decoded frames into the output tensor on a GPU, with the fused kernel of csrc/."""

import ctypes
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel

from fastdims.video.color import is_full_range, matrix_of, tone_key, tone_map
from fastdims.video.convert import Output, lines_of, to_rgb
from fastdims.video.picture import DecodedFrame

_PLANAR = re.compile(r"yuvj?(420|422|444)p(?:(9|10|12|14|16)(msb)?le)?")
_INTERLEAVED = re.compile(r"nv(12|16)|p([02])(10|12|16)le")
_ALIGNMENT = 16  # bytes; the kernel reads eight samples at a time
_BATCH_BYTES = 128 * 2**20  # of surfaces held for one launch
_OLDEST_GPU = (8, 0)
_NOT_BUILT = "not built: nvcc was not found at install, or its build failed or was skipped"


class DecodePath(NamedTuple):
    """What `decode_path` returns.

    Args:
        name: What decodes, and what converts the frames.
        reason: Why, as a sentence for the user.

    Example:
        >>> name, reason = decode_path()
    """

    name: str
    reason: str


class PixelFormat(NamedTuple):
    """How a YUV format lays out its samples."""

    chroma_shift: tuple[int, int]  # log2 of the subsampling, down and across
    interleaved: bool  # U and V share a plane
    bits: int
    padding: int  # zero bits below each sample


@cache
def extension() -> Any:
    """The compiled module, or None if the install did not build it."""
    try:
        return import_module("fastdims.video._frames")
    except ModuleNotFoundError:
        return None


@cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernel cannot run on this device, if it cannot."""
    if extension() is None:
        return f"the CUDA extension is {_NOT_BUILT}"
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "the GPU is older than sm_80"
    with torch.cuda.device(device):
        error = extension().check_device(device.index)
    return f"the CUDA extension cannot run here: {error}" if error else None


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Make a stream and its device current on this thread. None leaves CUDA untouched."""
    if stream is None:
        yield
    else:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield


def nvdec(device: torch.device) -> HWAccel:
    """NVDEC in torch's own context. Use it on the thread that made it."""
    # FFmpeg refuses the primary context once torch has set it up, but takes the thread's current one.
    with torch.cuda.device(device):
        torch.cuda.default_stream().query()  # makes it current
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    return HWAccel("cuda", str(device.index), allow_software_fallback=True, options=options, is_hw_owned=True)


@cache
def has_nvdec_library() -> bool:
    """Whether the driver's video library is here. FFmpeg looks for it only at the first frame."""
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return False
    return True


@cache
def nvdec_obstacle(device: torch.device) -> str | None:
    """Why NVDEC cannot decode on this device, if it cannot. Only decoding a frame shows that it can."""
    if reason := obstacle(device):
        return reason
    if not has_nvdec_library():
        return "the driver's libnvcuvid is missing (a container needs the driver capability 'video')"
    try:
        decoder = av.CodecContext.create("h264", "r", nvdec(device))
        frames = [frame for packet in [*_trial_packets(), None] for frame in decoder.decode(packet)]
    except (av.FFmpegError, ValueError) as error:
        return f"FFmpeg cannot use NVDEC: {error}"
    return None if any(frame.sw_format for frame in frames) else "NVDEC did not decode a trial frame of H.264"


def _trial_packets() -> list[av.Packet]:
    """One black frame, no smaller than NVDEC takes."""
    side, encoder = 192, av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = side, side, "yuv420p", Fraction(1, 25)
    black = av.VideoFrame.from_ndarray(np.zeros((side, side, 3), np.uint8), "rgb24")
    return [*encoder.encode(black), *encoder.encode(None)]


def decode_path() -> DecodePath:
    """Find how frames are read for the best device here, and why. On a GPU it decodes a trial frame.

    Returns:
        The path's name and the reason for it.

    Example:
        >>> decode_path().name
        'cpu'
    """
    if not torch.cuda.is_available():
        built = "built" if extension() else _NOT_BUILT
        return DecodePath("cpu", f"torch sees no CUDA device (the CUDA extension is {built})")
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := obstacle(device):
        return DecodePath("cpu, then upload", reason)
    if reason := nvdec_obstacle(device):
        return DecodePath("cpu, then CUDA kernel", reason)
    return DecodePath(
        "NVDEC or cpu, then CUDA kernel", "NVDEC takes the reads that are long enough to repay its start"
    )


@cache
def pixel_format(name: str) -> PixelFormat | None:
    """None for what the kernel does not read, such as RGB and palettes."""
    if match := _PLANAR.fullmatch(name):
        shift, bits = {"420": (1, 1), "422": (0, 1), "444": (0, 0)}[match[1]], int(match[2] or 8)
        return PixelFormat(shift, False, bits, 16 - bits if match[3] else 0)
    if match := _INTERLEAVED.fullmatch(name):
        shift, bits = (1, 1) if match[1] == "12" or match[2] == "0" else (0, 1), int(match[3] or 8)
        return PixelFormat(shift, True, bits, -bits % 8)
    return None


@cache
def _tone_tables(transfer: int, wide_gamut: bool, device: torch.device) -> torch.Tensor:
    numbers = np.concatenate([np.ravel(part) for part in tone_map(transfer, wide_gamut)], dtype=np.float32)
    return torch.from_numpy(numbers).to(device)


class KernelCanvas:
    """The output, filled from any thread by launches on the stream that was current when it was made.

    On the CPU it runs the kernel's host build, which is how the kernel is tested without a GPU.
    """

    def __init__(self, rows: int, output: Output) -> None:
        self.output = output
        self.data = torch.empty(rows, 3, *output.size, dtype=output.dtype, device=output.device)
        self._stream = torch.cuda.current_stream(output.device) if self.data.is_cuda else None
        self._lock = threading.Lock()
        self._surfaces: dict[int, Any] = {}  # by row
        self._owners: list[object] = []  # of their memory
        self._bytes = 0

    def draw(self, rows: list[int], decoded: DecodedFrame) -> None:
        """Put the frame in each of these rows."""
        frame, size, crop = decoded.frame, self.output.size, self.output.crop
        with on_stream(self._stream):
            layout = pixel_format((frame.sw_format or frame.format).name)
            scaled, corner, _ = decoded.placement(size, crop)
            _, scaled_width = scaled
            if layout is None or frame.width > scaled_width * extension().MAX_REDUCTION:
                pixels = self.output.finish(torch.from_numpy(to_rgb(decoded, size, crop).copy()))
                with self._lock, torch.inference_mode():  # which the caller's thread may be in
                    self._launch()
                    self.data[rows] = pixels
                return
            owner, planes = self._planes(frame, layout)
            matrix, tone = matrix_of(frame), tone_key(frame)
            tables = _tone_tables(*tone, self.data.device) if tone else None
            surface = extension().Surface(
                planes=planes,
                size=(frame.height, frame.width),
                **layout._asdict(),
                full_range=is_full_range(frame),
                luma_weights=(matrix.red, matrix.blue),
                tone_tables=0 if tables is None else tables.data_ptr(),
                scaled=scaled,
                corner=corner,
                **decoded.orientation._asdict(),
            )
            with self._lock:
                self._surfaces |= dict.fromkeys(rows, surface)
                self._owners += [owner, tables]
                self._bytes += sum(plane.buffer_size for plane in frame.planes)
                if self._bytes >= _BATCH_BYTES:
                    self._launch()

    def finish(self) -> torch.Tensor:
        """The output, once every row is drawn."""
        with on_stream(self._stream):
            self._launch()
        return self.data

    def _planes(self, frame: av.VideoFrame, layout: PixelFormat) -> tuple[object, list[tuple[int, int]]]:
        """What keeps the planes alive on the device, and the address and pitch of each."""
        if frame.sw_format:
            return frame, [(plane.buffer_ptr, plane.line_size) for plane in frame.planes]
        # Only the samples are copied: a cropped plane's last line has no padding after it.
        sample_bytes = 2 if layout.bits > 8 else 1
        planes = [
            lines_of(plane)[:, : plane.width * sample_bytes * (2 if number and layout.interleaved else 1)]
            for number, plane in enumerate(frame.planes)
        ]
        pitches = [math.ceil(plane.shape[1] / _ALIGNMENT) * _ALIGNMENT for plane in planes]
        sizes = [pitch * len(plane) for pitch, plane in zip(pitches, planes, strict=True)]
        *offsets, total = accumulate(sizes, initial=0)
        staging = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=self.data.is_cuda)
        for plane, part in zip(planes, np.split(staging.numpy(), offsets[1:]), strict=True):
            part.reshape(len(plane), -1)[:, : plane.shape[1]] = plane
        uploaded = staging.to(self.data.device, non_blocking=True)
        addresses = [uploaded.data_ptr() + offset for offset in offsets]
        return uploaded, list(zip(addresses, pitches, strict=True))

    def _launch(self) -> None:
        if not self._surfaces:
            return
        stream = self._stream
        from_nvdec = any(isinstance(owner, av.VideoFrame) for owner in self._owners)
        if stream is not None and from_nvdec:
            stream.wait_stream(torch.cuda.default_stream(stream.device))  # where FFmpeg copies its surfaces
        scale, shift = self.output.affine()
        extension().convert(
            surfaces=list(self._surfaces.values()),
            rows=list(self._surfaces),
            output=self.data.data_ptr(),
            size=self.output.size,
            dtype=str(self.output.dtype).removeprefix("torch."),
            scale=scale,
            shift=shift,
            device=-1 if stream is None else stream.device.index,
            stream=0 if stream is None else stream.cuda_stream,
        )
        if stream is not None and from_nvdec:
            stream.record_event().synchronize()  # torch's allocator follows the stream, but FFmpeg's does not
        self._surfaces, self._owners, self._bytes = {}, [], 0
