"""How the pointer loss lays out its rows. Those that count are packed to the front on the device, so
padding costs no arithmetic and no read-back.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import LOG2_E, dot_precision, tile_size
from fastdims_kernels.pointer.mixture import NEVER


class PackedRows(NamedTuple):
    """What the gradient of the vocabulary's logits needs of each row that counts, by slot."""

    row_count: Tensor
    hidden: Tensor
    target: Tensor
    log2_sum: Tensor
    on_target: Tensor
    """The gradient of the logits is `on_softmax * softmax - on_target * onehot(target)`."""
    on_softmax: Tensor


def resident_tiles(hidden: Tensor) -> dict[str, Any]:
    """BLOCK_M rows or words stay on chip while tiles of BLOCK_N others pass. Each fits sm_89's 99 KB."""
    width = tile_size(hidden.shape[2])
    row_bytes = width * hidden.element_size()
    if hidden.dtype == torch.float32:
        tiles = {"BLOCK_M": 32, "BLOCK_N": 32 if row_bytes <= 512 else 16, "num_stages": 2}
    elif row_bytes <= 256:
        tiles = {"BLOCK_M": 128, "BLOCK_N": 64, "num_stages": 3}
    elif row_bytes <= 512:
        tiles = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 3}
    else:
        tiles = {"BLOCK_M": 64, "BLOCK_N": 16, "num_stages": 2}
    return {
        "WIDTH": hidden.shape[2],
        "BLOCK_K": width,
        "PRECISION": dot_precision(hidden),
        "num_warps": 8,
    } | tiles


def pack(*, target: Tensor, ignore_index: int, slots: Tensor, count: Tensor) -> Tensor:
    """Fills each row's slot among those that count (or -1) and how many count. Returns each slot's row."""
    rows = torch.empty_like(slots)
    _pack_rows[(1,)](
        target=target, slots=slots, rows=rows, count=count, total=target.numel(), ignore_index=ignore_index,
        BLOCK=1024,
    )  # fmt: skip
    return rows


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


@triton.jit
def log2_bias(bias, words, vocabulary):
    """Each word's bias in base 2, and -inf past the vocabulary's end."""
    offset = tl.where(words < vocabulary, 0.0, NEVER)
    if bias is not None:
        offset += tl.load(bias + words, words < vocabulary, other=0.0).to(tl.float32) * LOG2_E
    return offset


@triton.jit
def gradient_unit(packed):
    """What the logits' gradients are counted in. In fp16, a small one would otherwise round to zero."""
    unit = 1.0
    if packed.hidden.dtype.element_ty == tl.float16:
        count, unit = tl.load(packed.row_count), 1e-30
        for start in range(0, count, 1024):
            slots = start + tl.arange(0, 1024)
            sizes = tl.abs(tl.load(packed.on_target + slots, slots < count, other=0.0))
            sizes += tl.abs(tl.load(packed.on_softmax + slots, slots < count, other=0.0))
            unit = tl.maximum(unit, tl.max(sizes) / 1024)
    return unit


@triton.jit
def logit_gradients(logits, words, packed, slots, count, unit):
    """From base-2 logits [words, slots]. It is zero past the last slot."""
    counted = slots < count
    softmax = tl.exp2(logits - tl.load(packed.log2_sum + slots, counted, other=-NEVER)[None, :])
    on_softmax = tl.load(packed.on_softmax + slots, counted, other=0.0) * (1.0 / unit)
    on_target = tl.load(packed.on_target + slots, counted, other=0.0) * (1.0 / unit)
    is_target = words[:, None] == tl.load(packed.target + slots, counted, other=-1)[None, :]
    return softmax * on_softmax[None, :] - tl.where(is_target, on_target[None, :], 0.0)
