"""The readout and the pointer's gate of all steps of a summary. See `fastdims.ops.decoder.readout`."""

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    dot_precision,
    launcher,
    load_tile,
    sigmoid,
    store_tile,
    tanh,
)
from fastdims_kernels.products import column_sums, linear_gradients, products

if TYPE_CHECKING:
    from fastdims.ops.decoder.readout import ReadoutWeights

_BLOCK_M, _BLOCK_N = 32, 64


def _plan(states: Tensor, previous: Tensor, hidden: Tensor, is_sigmoid: bool) -> dict[str, Any]:
    return {
        "total_rows": states.shape[:2].numel(),
        "STATE": states.shape[2],
        "EMBEDDING": previous.shape[2],
        "OUTPUT": hidden.shape[2],
        "SIGMOID": is_sigmoid,
        "BLOCK_M": _BLOCK_M,
        "BLOCK_N": _BLOCK_N,
        "BLOCK_K": 64 if states.element_size() == 2 else 16,
        "PRECISION": dot_precision(states),
        "maxnreg": ALL_REGISTERS,
    }


@launcher
def forward(
    *, states: Tensor, previous: Tensor, weights: "ReadoutWeights", kept: Tensor | None, scale: float,
    is_sigmoid: bool, hidden: Tensor, gate_logit: Tensor, dropped: Tensor,
) -> None:  # fmt: skip
    """Fills `hidden` and `gate_logit`; and, if there is a mask `kept`, `dropped`."""
    _read_states[triton.cdiv(gate_logit.numel(), _BLOCK_M), triton.cdiv(hidden.shape[2], _BLOCK_N) + 1](
        states=states, previous=previous, weights=weights, kept=kept, scale=scale, hidden=hidden,
        gate_logit=gate_logit, dropped=None if kept is None else dropped,
        **_plan(states, previous, hidden, is_sigmoid),
    )  # fmt: skip


@launcher
def backward(
    *, states: Tensor, previous: Tensor, readout: Tensor, gate: Tensor, kept: Tensor | None, scale: float,
    is_sigmoid: bool, hidden: Tensor, dropped: Tensor, d_hidden: Tensor, d_gate_logit: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `states`, `previous`, `readout`, its bias, and `gate` followed by its bias."""
    row_tiles = triton.cdiv(d_gate_logit.numel(), _BLOCK_M)
    d_states, d_previous, d_sums = map(torch.empty_like, (states, previous, hidden))
    gate_parts = states.new_empty(row_tiles, gate.shape[1] + 1, dtype=torch.float32)
    column_tiles = triton.cdiv(states.shape[2], _BLOCK_N) + triton.cdiv(previous.shape[2], _BLOCK_N)
    _read_states_backward[row_tiles, column_tiles](
        states=states, previous=previous, readout=readout, gate=gate, kept=kept, scale=scale, hidden=hidden,
        d_hidden=d_hidden, d_gate_logit=d_gate_logit, d_states=d_states, d_previous=d_previous, d_sums=d_sums,
        gate_parts=gate_parts, **_plan(states, previous, hidden, is_sigmoid),
    )  # fmt: skip
    seen = states if kept is None else dropped
    of_readout, of_gate = products(
        linear_gradients(d_sums.flatten(0, 1), seen.flatten(0, 1)), column_sums(gate_parts, gate.dtype)
    )
    return d_states, d_previous, of_readout.product, of_readout.sums, of_gate.sums


@triton.jit
def _gate_terms(table, rows, inside, gate, WIDTH: tl.constexpr):
    """`table[rows] @ gate`, before its sum over the second axis."""
    terms = tl.zeros([rows.shape[0], 128], tl.float32)
    for start in range(0, WIDTH, 128):
        columns = start + tl.arange(0, 128)
        weight = tl.load(gate + columns[None, :], columns[None, :] < WIDTH, other=0.0)
        terms += load_tile(table, rows, inside, columns, WIDTH).to(tl.float32) * weight.to(tl.float32)
    return terms


@triton.jit(do_not_specialize=["total_rows"])
def _read_states(
    states, previous, weights, kept, scale, hidden, gate_logit, dropped, total_rows,
    STATE: tl.constexpr, EMBEDDING: tl.constexpr, OUTPUT: tl.constexpr, SIGMOID: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Of a tile of rows, a program gives a tile of the outputs, and one more program gives the gate."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inside, outputs = rows < total_rows, tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if tl.program_id(1) * BLOCK_N >= OUTPUT:
        terms = _gate_terms(states, rows, inside, weights.gate, STATE)
        terms += _gate_terms(previous, rows, inside, weights.gate + STATE, EMBEDDING)
        tl.store(gate_logit + rows, tl.sum(terms, 1) + tl.load(weights.gate_bias).to(tl.float32), inside)
    else:
        bias = tl.load(weights.readout_bias + outputs, outputs < OUTPUT, other=0.0).to(tl.float32)
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, STATE, BLOCK_K):
            depth = start + tl.arange(0, BLOCK_K)
            seen = load_tile(states, rows, inside, depth, STATE)
            if kept is not None:
                factors = load_tile(kept, rows, inside, depth, STATE).to(tl.float32) * scale
                seen = (seen.to(tl.float32) * factors).to(seen.dtype)
                store_tile(dropped, rows, inside & (tl.program_id(1) == 0), depth, STATE, seen)
            weight = load_tile(weights.readout, outputs, outputs < OUTPUT, depth, STATE)
            sums = tl.dot(seen, tl.trans(weight), sums, input_precision=PRECISION)
        sums += bias[None, :]
        store_tile(hidden, rows, inside, outputs, OUTPUT, sigmoid(sums) if SIGMOID else tanh(sums))


@triton.jit
def _through_gate(table, rows, inside, columns, gate, d_logits, parts, WIDTH: tl.constexpr):
    """Stores these rows' part of the gradient of `gate[columns]`, and returns that of the table's tile."""
    tile = load_tile(table, rows, inside, columns, WIDTH).to(tl.float32)
    weight = tl.load(gate + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(parts + columns, tl.sum(d_logits[:, None] * tile, 0), columns < WIDTH)
    return d_logits[:, None] * weight[None, :]


@triton.jit(do_not_specialize=["total_rows"])
def _read_states_backward(
    states, previous, readout, gate, kept, scale, hidden, d_hidden, d_gate_logit,
    d_states, d_previous, d_sums, gate_parts, total_rows,
    STATE: tl.constexpr, EMBEDDING: tl.constexpr, OUTPUT: tl.constexpr, SIGMOID: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program has a tile of the states or, after those, of the previous words."""
    STATE_TILES: tl.constexpr = (STATE + BLOCK_N - 1) // BLOCK_N
    rows, tile = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1)
    inside = rows < total_rows
    d_logits = tl.load(d_gate_logit + rows, inside, other=0.0).to(tl.float32)
    gate_parts += tl.program_id(0).to(tl.int64) * (STATE + EMBEDDING + 1)
    if tile >= STATE_TILES:
        columns = (tile - STATE_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)
        d_tile = _through_gate(
            previous, rows, inside, columns, gate + STATE, d_logits, gate_parts + STATE, EMBEDDING
        )
        store_tile(d_previous, rows, inside, columns, EMBEDDING, d_tile)
        tl.store(gate_parts + STATE + EMBEDDING, tl.sum(d_logits), tile == STATE_TILES)
    else:
        columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        d_tile = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, OUTPUT, BLOCK_K):
            outputs = start + tl.arange(0, BLOCK_K)
            activated = load_tile(hidden, rows, inside, outputs, OUTPUT).to(tl.float32)
            slope = activated * (1.0 - activated) if SIGMOID else 1.0 - activated * activated
            d_sum = load_tile(d_hidden, rows, inside, outputs, OUTPUT).to(tl.float32) * slope
            d_sum = d_sum.to(d_sums.dtype.element_ty)
            store_tile(d_sums, rows, inside & (tile == 0), outputs, OUTPUT, d_sum)
            weight = load_tile(readout, outputs, outputs < OUTPUT, columns, STATE)
            d_tile = tl.dot(d_sum, weight, d_tile, input_precision=PRECISION)
        if kept is not None:
            d_tile *= load_tile(kept, rows, inside, columns, STATE).to(tl.float32) * scale
        d_tile += _through_gate(states, rows, inside, columns, gate, d_logits, gate_parts, STATE)
        store_tile(d_states, rows, inside, columns, STATE, d_tile)
