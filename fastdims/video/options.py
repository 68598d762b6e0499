"""The options of a read, and their checks."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

import numpy as np
import torch

from fastdims.errors import InputError
from fastdims.video import cuda
from fastdims.video.convert import Normalize, Output
from fastdims.video.index import FrameIndex
from fastdims.video.picture import Size

Engine = Literal["auto", "software", "nvdec"]
_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)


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


@dataclass(frozen=True, kw_only=True)
class Request:
    """The keywords of `read_frames`, checked."""

    size: Size | None = None
    crop: bool = False
    device: torch.device
    dtype: torch.dtype | None = None
    normalize: Normalize | None = None
    preview: int | None = None
    keep: slice | None = None
    stream: int | None = None
    decoder: Engine = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        size = self.size
        if size is not None and (
            np.shape(size) != (2,) or np.asarray(size).dtype.kind != "i" or min(size) < 1
        ):
            raise InputError(f"size must be (height, width) in whole pixels, not {size!r}")
        if self.dtype not in (None, *_DTYPES):
            raise InputError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {self.dtype}")
        if self.normalize and (self.dtype == torch.uint8 or not _is_normalization(self.normalize)):
            raise InputError(
                "normalize must be three means and three non-zero deviations, with a floating dtype"
            )
        if self.decoder not in get_args(Engine):
            raise InputError(f"decoder must be 'auto', 'software' or 'nvdec', not {self.decoder!r}")
        if self.decoder == "nvdec":
            reason = (
                cuda.nvdec_obstacle(self.device) if self.device.type == "cuda" else f"device is {self.device}"
            )
            if reason:
                raise InputError(f"NVDEC cannot be used: {reason}")
        for name, value in (("threads", self.threads), ("preview", self.preview)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")

    def outputs(self, index: FrameIndex) -> list[Output]:
        """The data, and then the preview if there is one."""
        height, width = self.size or index.size
        dtype = self.dtype or (torch.float32 if self.normalize else torch.uint8)
        # Cropping by default keeps the shape of frames that come after a change of resolution.
        outputs = [Output((height, width), self.crop or not self.size, self.device, dtype, self.normalize)]
        if self.preview:
            height, width = index.size
            zoom = min(self.preview / min(height, width), 1)
            small = round(height * zoom), round(width * zoom)
            outputs.append(Output(small, crop=True, device=self.device, dtype=torch.uint8, normalize=None))
        return outputs


def _is_normalization(normalize: Normalize) -> bool:
    if [np.shape(part) for part in normalize] != [(3,), (3,)]:
        return False
    _, deviations = normalize
    return all(deviations)


def resolve_device(device: str | torch.device) -> torch.device:
    """The device with its number, because each thread has a current device of its own."""
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(f"frames cannot be read to {device}: torch sees no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
