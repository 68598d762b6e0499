"""How the pointer loss lays out its rows. Those that count are packed to the front on the device, so
padding costs no arithmetic and no read-back.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    dot_precision,
    tile_size,
)


def choose_tiles(hidden: Tensor) -> dict[str, Any]:
    """KEPT rows or words stay on chip while tiles of STREAMED others pass. Each choice fits sm_89's 99 KB."""
    width = tile_size(hidden.shape[2])
    row_bytes, precision = width * hidden.element_size(), dot_precision(hidden)
    if hidden.dtype == torch.float32:
        kept, streamed, warps, stages = 32, 32 if row_bytes <= 512 else 16, 8, 2
    elif row_bytes <= 256:
        kept, streamed, warps, stages = (128, 64, 8, 3) if hidden.shape[:2].numel() > 1024 else (64, 64, 4, 3)
    else:
        kept, streamed, warps, stages = (64, 32, 8, 3) if row_bytes <= 512 else (64, 16, 8, 2)
    sizes = {"WIDTH": hidden.shape[2], "BLOCK_WIDTH": width, "KEPT": kept, "STREAMED": streamed}
    return sizes | {"PRECISION": precision, "num_warps": warps, "num_stages": stages}


def pack(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's slot among those that count (or -1), each slot's row, and how many count."""
    slots, rows, count = (
        target.new_empty(size, dtype=torch.int32) for size in (target.numel(), target.numel(), 1)
    )
    _pack_rows[(1,)](target, slots, rows, count, target.numel(), ignore_index, BLOCK=1024)
    return slots, rows, count


@triton.jit(do_not_specialize=["total", "ignore_index"])
def _pack_rows(target, slots, rows, count, total, ignore_index, BLOCK: tl.constexpr):
    packed = 0
    for start in range(0, total, BLOCK):
        row = start + tl.arange(0, BLOCK)
        counted = (row < total) & (tl.load(target + row, row < total) != ignore_index)
        slot = packed + tl.cumsum(counted.to(tl.int32), 0) - 1
        tl.store(slots + row, tl.where(counted, slot, -1), row < total)
        tl.store(rows + slot, row, counted)
        packed += tl.sum(counted.to(tl.int32))
    tl.store(count, packed)
