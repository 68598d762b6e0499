"""Which device runs the work, and in which floating type."""

import os
from functools import cache
from typing import TYPE_CHECKING

from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.runtime.toolchain import triton_fault

if TYPE_CHECKING:
    import torch


def pick_device(name: "str | torch.device | None" = None) -> "torch.device":
    """The named device, or else this process's GPU if torch can use it, or else the CPU."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise InputError(f"there is no device {device.type}:{index} here; use the device cpu")
    if cause := _why_unsupported(index):
        if name:
            raise InputError(f"{cause}; install a build that does, or use the device cpu")
        _note_once(f"note: {cause}, so the CPU runs")
        return torch.device("cpu")
    triton_fault()
    return torch.device("cuda", index)


def _why_unsupported(index: int) -> str | None:
    """Machine code runs on later cards of its own generation, and PTX on every later card."""
    import torch

    card = torch.cuda.get_device_properties(index)
    capability = 10 * card.major + card.minor
    for target in torch.cuda.get_arch_list():
        kind, _, version = target.partition("_")
        if kind not in ("sm", "compute"):  # AMD's
            return None
        built_for = int(version.rstrip("af"))
        if built_for <= capability and (kind == "compute" or built_for // 10 == card.major):
            return None
    return f"torch {torch.__version__} does not support the {card.name}"


@cache
def _note_once(note: str) -> None:
    log.warning(note)


def is_ampere_or_newer(device: "torch.device") -> bool:
    """The GPUs that multiply bf16 natively, and that the kernels are built for."""
    import torch

    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


def fastest_dtype(device: "torch.device", *, large: bool = True) -> "torch.dtype":
    """bfloat16 where the hardware multiplies it natively, and else float32.

    On a CPU only a `large` network gains from it: the products of DIMS are too small.
    """
    import torch

    if device.type == "cpu":
        native = large and torch.cpu._is_avx512_bf16_supported()
    else:
        native = is_ampere_or_newer(device)
    return torch.bfloat16 if native else torch.float32


def autocast(device: "torch.device") -> "torch.autocast":
    """Runs a large network with float32 weights in its fastest type."""
    import torch

    return torch.autocast(device.type, torch.bfloat16, enabled=fastest_dtype(device) == torch.bfloat16)
