"""Which device runs the work, and in which floating type."""

import os
from typing import TYPE_CHECKING

from fastdims.errors import InputError

if TYPE_CHECKING:
    import torch


def pick_device(name: "str | torch.device | None" = None) -> "torch.device":
    """The named device, or else this process's GPU, or else the CPU."""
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
    return torch.device("cuda", index)


def fastest_dtype(device: "torch.device") -> "torch.dtype":
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: "torch.device") -> "torch.autocast":
    """For training float32 weights."""
    import torch

    return torch.autocast(device.type, torch.bfloat16, enabled=fastest_dtype(device) == torch.bfloat16)
