"""Pads batches to a few shapes, each of which can be a CUDA graph."""

import torch

from fastdims.model.batch import Batch

# The second dimension of these fields is padded to a bucket of this unit. The kernels skip the padding.
_UNITS = {"source": 64, "target": 32, "frames": 5, "similarity": 5}


def bucket(size: int, unit: int = 1) -> int:
    """The least of unit * (1, 2, 3, 4, 6, 8, 12, 16, ...) that holds `size`."""
    units = max(1, -(-size // unit))
    power = 1 << (units - 1).bit_length()
    return unit * (power * 3 // 4 if units <= power * 3 // 4 else power)


def padded_shapes(batch: Batch) -> tuple[tuple[int, ...] | None, ...]:
    def padded(name: str, shape: torch.Size) -> tuple[int, ...]:
        second = (bucket(shape[1], _UNITS[name]),) if name in _UNITS else ()
        return bucket(shape[0]), *second, *shape[2:]

    return tuple(
        None if value is None else padded(name, value.shape) for name, value in batch._asdict().items()
    )


def load(static: Batch, batch: Batch) -> None:
    """Copy a batch into larger tensors, and make the rest of them padding."""
    for name, buffer, value in zip(Batch._fields, static, batch, strict=True):
        if buffer is None or value is None:
            continue
        if buffer.shape != value.shape:
            buffer.fill_(-1 if name == "cover" else 0)
        buffer[tuple(map(slice, value.shape))].copy_(value, non_blocking=True)
