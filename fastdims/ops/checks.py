"""Argument checks whose errors name the argument."""

import torch
from torch import Tensor


class Arguments:
    """Checks an op's tensors against named sizes. The first tensor sets the device and the floating type."""

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes
        self._first: tuple[str, Tensor] | None = None

    def floating(self, name: str, tensor: Tensor | None, dims: str, *, any_precision: bool = False) -> None:
        if tensor is None:
            return
        first_name, first = self._check(name, tensor, dims)
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")
        autocast = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
        if tensor.dtype != first.dtype and not (any_precision or autocast):
            raise TypeError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")

    def integer(self, name: str, tensor: Tensor | None, dims: str) -> None:
        if tensor is None:
            return
        self._check(name, tensor, dims)
        if tensor.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{name} must be an int64 or int32 tensor, not {tensor.dtype}")

    def boolean(self, name: str, tensor: Tensor | None, dims: str) -> None:
        if tensor is None:
            return
        self._check(name, tensor, dims)
        if tensor.dtype != torch.bool:
            raise TypeError(f"{name} must be a bool tensor, not {tensor.dtype}")

    def _check(self, name: str, tensor: Tensor, dims: str) -> tuple[str, Tensor]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        first_name, first = self._first = self._first or (name, tensor)
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
        labels = dims.split()
        if tensor.dim() != len(labels) or any(
            self.sizes.setdefault(label, size) != size
            for label, size in zip(labels, tensor.shape, strict=True)
        ):
            expected = ", ".join(f"{d}={self.sizes[d]}" if d in self.sizes else d for d in labels)
            raise ValueError(f"{name} must have the shape [{expected}], not {list(tensor.shape)}")
        return first_name, first
