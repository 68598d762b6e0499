"""The gradient of the pointer-generator's loss. Each program owns its words, so there are no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    LOG2_E,
    launcher,
    load_tile,
    sigmoid,
    store_tile,
)
from fastdims_kernels.pointer.mixture import NEVER
from fastdims_kernels.pointer.rows import choose_tiles, pack


@launcher
def backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    source_ids: Tensor,
    target: Tensor,
    normalizer: Tensor,
    share: Tensor,
    slope: Tensor,
    expected: Tensor,
    d_loss: Tensor,
    d_normalizer: Tensor | None,
    d_hidden: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
    d_gate: Tensor,
    d_attention: Tensor,
    ignore_index: int,
) -> None:
    total, vocabulary, tiles = target.numel(), len(weight), choose_tiles(hidden)
    if not total:
        d_weight.zero_()
        d_bias.zero_()
        return
    slots, _, count = pack(target, ignore_index)
    packed = (torch.empty_like(hidden), torch.empty_like(slots), *(torch.empty_like(share) for _ in range(3)))
    _row_gradients[(total,)](
        *(hidden, weight, gate_logit, source_ids, target, slots, normalizer, share, slope, expected),
        *(d_loss, d_normalizer, d_hidden if d_hidden.numel() else None, d_gate, d_attention, *packed),
        *(target.shape[1], source_ids.shape[1], vocabulary, tiles["WIDTH"], tiles["BLOCK_WIDTH"]),
    )
    if d_weight.numel():
        grid = (triton.cdiv(vocabulary, tiles["KEPT"]),)
        _word_gradients[grid](weight, bias, count, *packed, d_weight, d_bias, vocabulary, **tiles)


@triton.jit(do_not_specialize=["steps", "length"])
def _row_gradients(
    hidden, weight, gate_logit, source_ids, target, slots, normalizer, share, slope, expected,
    d_loss, d_normalizer, d_hidden, d_gate, d_attention,
    packed_hidden, packed_words, packed_normalizer, on_targets, on_softmaxes,
    steps, length, vocabulary, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, word = tl.load(slots + row).to(tl.int64), tl.load(target + row).to(tl.int64)
    counted, known = slot >= 0, (word >= 0) & (word < vocabulary)
    upstream = tl.load(d_loss + row, counted, other=0.0)
    generated, steepness = tl.load(share + row), tl.load(slope + row)
    on_target = upstream * generated
    on_softmax = on_target
    if d_normalizer is not None:
        on_softmax += tl.load(d_normalizer + row, counted, other=0.0)

    gate = sigmoid(tl.load(gate_logit + row).to(tl.float32))
    tl.store(d_gate + row, tl.where((generated != 0) | (steepness != 0), upstream * (gate - generated), 0.0))
    for start in range(0, length, 128):
        places = start + tl.arange(0, 128)
        same = tl.load(source_ids + row // steps * length + places, places < length, other=-1) == word
        tl.store(
            d_attention + row * length + places, tl.where(same, -upstream * steepness, 0.0), places < length
        )
    dims = tl.arange(0, BLOCK_WIDTH)
    if d_hidden is not None:
        mean = tl.load(expected + row * WIDTH + dims, dims < WIDTH)
        weights = tl.load(weight + word * WIDTH + dims, known & (dims < WIDTH), other=0.0).to(tl.float32)
        tl.store(d_hidden + row * WIDTH + dims, on_softmax * mean - on_target * weights, dims < WIDTH)

    values = tl.load(hidden + row * WIDTH + dims, dims < WIDTH)
    tl.store(packed_hidden + slot * WIDTH + dims, values, counted & (dims < WIDTH))
    tl.store(packed_words + slot, tl.where(known, word, -1), counted)
    tl.store(packed_normalizer + slot, tl.load(normalizer + row) * LOG2_E, counted)
    tl.store(on_targets + slot, on_target, counted)
    tl.store(on_softmaxes + slot, on_softmax, counted)


@triton.jit
def _word_gradients(
    weight, bias, count, hidden, targets, normalizer, on_targets, on_softmaxes, d_weight, d_bias, vocabulary,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, KEPT: tl.constexpr, STREAMED: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    words, dims = tl.program_id(0) * KEPT + tl.arange(0, KEPT), tl.arange(0, BLOCK_WIDTH)
    known, rows = words < vocabulary, tl.load(count)
    kept = load_tile(weight, words, known, dims, WIDTH)
    offset = tl.where(known, 0.0, NEVER)
    if bias is not None:
        offset += tl.load(bias + words, known, other=0.0).to(tl.float32) * LOG2_E

    unit = 1.0
    if kept.dtype == tl.float16:  # a small upstream gradient times a small probability would round to zero
        unit = 1e-30
        for start in range(0, rows, 1024):
            some = start + tl.arange(0, 1024)
            sizes = tl.abs(tl.load(on_targets + some, some < rows, other=0.0))
            sizes += tl.abs(tl.load(on_softmaxes + some, some < rows, other=0.0))
            unit = tl.maximum(unit, tl.max(sizes) / 1024)

    d_kept = tl.zeros([KEPT, BLOCK_WIDTH], tl.float32)
    d_offset = tl.zeros([KEPT], tl.float32)
    for start in range(0, rows, STREAMED):
        slot = start + tl.arange(0, STREAMED)
        tile = load_tile(hidden, slot, slot < rows, dims, WIDTH)
        logits = tl.dot(kept, tl.trans(tile), input_precision=PRECISION) * LOG2_E + offset[:, None]
        softmax = tl.exp2(logits - tl.load(normalizer + slot, slot < rows, other=-NEVER)[None, :])
        on_softmax = tl.load(on_softmaxes + slot, slot < rows, other=0.0) * (1.0 / unit)
        on_target = tl.load(on_targets + slot, slot < rows, other=0.0) * (1.0 / unit)
        is_target = words[:, None] == tl.load(targets + slot, slot < rows, other=-1)[None, :]
        d_logits = softmax * on_softmax[None, :] - tl.where(is_target, on_target[None, :], 0.0)
        d_kept = tl.dot(d_logits.to(tile.dtype), tile, d_kept, input_precision=PRECISION)
        d_offset += tl.sum(d_logits, 1)
    store_tile(d_weight, words, known, dims, WIDTH, d_kept * unit)
    tl.store(d_bias + words, d_offset * unit, known)
