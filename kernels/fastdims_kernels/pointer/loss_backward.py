"""The gradient of the pointer-generator's loss. Each program owns its words, so there are no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, LOG2_E, launcher, load_tile, sigmoid, store_tile, tile_size
from fastdims_kernels.pointer import wide
from fastdims_kernels.pointer.rows import (
    PackedRows,
    gradient_unit,
    log2_bias,
    logit_gradients,
    resident_tiles,
)


@launcher
def backward(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    source_ids: Tensor,
    target: Tensor,
    lse: Tensor,
    generated_share: Tensor,
    copy_factor: Tensor,
    mean_weight: Tensor | None,
    slots: Tensor,
    count: Tensor,
    d_loss: Tensor,
    d_lse: Tensor | None,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor,
    d_gate: Tensor,
    d_attention: Tensor,
    is_wide: bool,
) -> None:
    """Fills the tensors from `d_hidden` to `d_attention`; `d_bias` only with `d_weight`."""
    total, (vocabulary, width) = target.numel(), weight.shape
    if not total:
        if d_weight is not None:
            d_weight.zero_()
            d_bias.zero_()
        return
    packed = PackedRows(
        row_count=count,
        hidden=torch.empty_like(hidden),
        target=torch.empty_like(slots),
        log2_sum=torch.empty_like(lse),
        on_target=torch.empty_like(lse),
        on_softmax=torch.empty_like(lse),
    )
    _row_gradients[(total,)](
        hidden=hidden, weight=weight, gate_logit=gate_logit, source_ids=source_ids, target=target,
        slots=slots, lse=lse, generated_share=generated_share, copy_factor=copy_factor,
        mean_weight=mean_weight, d_loss=d_loss, d_lse=d_lse,
        d_hidden=None if mean_weight is None else d_hidden, d_gate=d_gate, d_attention=d_attention,
        packed=packed, steps=target.shape[1], length=source_ids.shape[1], vocabulary=vocabulary,
        WIDTH=width, BLOCK_K=tile_size(width),
    )  # fmt: skip
    if is_wide:
        wide.backward(
            weight=weight, bias=bias, packed=packed, slots=slots, d_hidden=d_hidden, d_weight=d_weight,
            d_bias=d_bias,
        )  # fmt: skip
    elif d_weight is not None:
        tiles = resident_tiles(hidden)
        _word_gradients[(triton.cdiv(vocabulary, tiles["BLOCK_M"]),)](
            weight=weight, bias=bias, packed=packed, d_weight=d_weight, d_bias=d_bias, vocabulary=vocabulary,
            maxnreg=ALL_REGISTERS, **tiles,
        )  # fmt: skip


@triton.jit(do_not_specialize=["steps", "length"])
def _row_gradients(
    hidden, weight, gate_logit, source_ids, target, slots, lse, generated_share, copy_factor, mean_weight,
    d_loss, d_lse, d_hidden, d_gate, d_attention, packed, steps, length, vocabulary,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program gives one row's own gradients, and packs the row."""
    row = tl.program_id(0).to(tl.int64)
    slot, word = tl.load(slots + row).to(tl.int64), tl.load(target + row).to(tl.int64)
    counted, known = slot >= 0, (word >= 0) & (word < vocabulary)
    upstream = tl.load(d_loss + row, counted, other=0.0)
    share, factor = tl.load(generated_share + row), tl.load(copy_factor + row)
    on_target = upstream * share
    on_softmax = on_target
    if d_lse is not None:
        on_softmax += tl.load(d_lse + row, counted, other=0.0)

    gate = sigmoid(tl.load(gate_logit + row).to(tl.float32))
    tl.store(d_gate + row, tl.where((share != 0) | (factor != 0), upstream * (gate - share), 0.0))
    for start in range(0, length, 128):
        positions = start + tl.arange(0, 128)
        inside = positions < length
        same = tl.load(source_ids + row // steps * length + positions, inside, other=-1) == word
        tl.store(d_attention + row * length + positions, tl.where(same, -upstream * factor, 0.0), inside)
    dims = tl.arange(0, BLOCK_K)
    if d_hidden is not None:
        mean = tl.load(mean_weight + row * WIDTH + dims, dims < WIDTH)
        weights = tl.load(weight + word * WIDTH + dims, known & (dims < WIDTH), other=0.0).to(tl.float32)
        tl.store(d_hidden + row * WIDTH + dims, on_softmax * mean - on_target * weights, dims < WIDTH)

    values = tl.load(hidden + row * WIDTH + dims, dims < WIDTH)
    tl.store(packed.hidden + slot * WIDTH + dims, values, counted & (dims < WIDTH))
    tl.store(packed.target + slot, tl.where(known, word, -1), counted)
    tl.store(packed.log2_sum + slot, tl.load(lse + row) * LOG2_E, counted)
    tl.store(packed.on_target + slot, on_target, counted)
    tl.store(packed.on_softmax + slot, on_softmax, counted)


@triton.jit
def _word_gradients(
    weight, bias, packed, d_weight, d_bias, vocabulary,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of words over all rows."""
    words, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    known, count, unit = words < vocabulary, tl.load(packed.row_count), gradient_unit(packed)
    resident, offset = load_tile(weight, words, known, dims, WIDTH), log2_bias(bias, words, vocabulary)

    d_resident = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    d_offset = tl.zeros([BLOCK_M], tl.float32)
    stop = tl.maximum(count, 1)
    tl.assume(stop > 0)  # for a loop that may not run, ptxas waits after every wgmma
    for start in range(0, stop, BLOCK_N):
        slots = start + tl.arange(0, BLOCK_N)
        tile = load_tile(packed.hidden, slots, slots < count, dims, WIDTH)
        logits = tl.dot(resident, tl.trans(tile), input_precision=PRECISION) * LOG2_E + offset[:, None]
        d_logits = logit_gradients(logits, words, packed, slots, count, unit)
        d_resident = tl.dot(d_logits.to(tile.dtype), tile, d_resident, input_precision=PRECISION)
        d_offset += tl.sum(d_logits, 1)
    store_tile(d_weight, words, known, dims, WIDTH, d_resident * unit)
    tl.store(d_bias + words, d_offset * unit, known)
