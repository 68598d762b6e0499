"""A persistent BiLSTM: a program takes 16 rows in one direction, with the recurrent weights on chip.

A row of length n is at place t, or n - 1 - t in reverse, in step t < n. In its later steps it zeroes place t.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, dot_precision, launcher, load_tile, store_tile, tile_size
from fastdims_kernels.lstm_cell import add_gates, load_gates, lstm_cell, lstm_cell_backward, store_gates

ROWS = tl.constexpr(16)


def _launch(kernel: Any, output: Tensor, *arguments: Any) -> None:
    rows, steps, width = *output.shape[:2], output.shape[2] // 2
    block = tile_size(width)
    options = {"num_warps": 8 if block > 32 else 4, "num_stages": 1, "maxnreg": ALL_REGISTERS}
    kernel[(triton.cdiv(rows, ROWS.value), 2)](
        *arguments, rows, steps, width, block, dot_precision(output), **options
    )


@launcher
def forward(projected: Tensor, lengths: Tensor, *weights_and_outputs: Tensor) -> None:
    """Takes weight_hh, bias_ih and bias_hh of each direction, then output, hidden, cell, gates and cells."""
    _launch(_recur, weights_and_outputs[6], projected, lengths, *weights_and_outputs)


@launcher
def backward(
    x: Tensor,
    lengths: Tensor,
    forward_weight: Tensor,
    reverse_weight: Tensor,
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
    d_gates: Tensor,
    inputs: Tensor,
) -> None:
    """Also fills `inputs` with [x, both earlier hidden states, 1], for the gradient of all weights."""
    saved = (lengths, forward_weight, reverse_weight, gates, cells)
    _launch(_recur_backward, output, *saved, d_output, d_hidden, d_cell, d_gates)
    rows, steps, width = x.shape
    _gather_inputs[(triton.cdiv(rows * steps, ROWS.value),)](
        x, lengths, output, inputs, rows * steps, steps, width, output.shape[2] // 2, inputs.shape[2]
    )


@triton.jit
def _gate_weights(weight, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    units = tl.arange(0, BLOCK)
    return (
        load_tile(weight, units, units < WIDTH, units, WIDTH),
        load_tile(weight, WIDTH + units, units < WIDTH, units, WIDTH),
        load_tile(weight, 2 * WIDTH + units, units < WIDTH, units, WIDTH),
        load_tile(weight, 3 * WIDTH + units, units < WIDTH, units, WIDTH),
    )


@triton.jit
def _places(rows, lengths, step, steps):
    """[ROWS, 1]: the index in [B, S, 2] at which this direction is in this step."""
    direction = tl.program_id(1)
    place = tl.where((direction == 1) & (step < lengths), lengths - 1 - step, step)
    return ((rows.to(tl.int64) * steps + place) * 2 + direction)[:, None]


@triton.jit(do_not_specialize=["total_rows", "steps"])
def _recur(
    projected, row_lengths, forward_weight, forward_bias, forward_bias_hh, reverse_weight, reverse_bias,
    reverse_bias_hh, output, last_hidden, last_cell, gates, cells, total_rows, steps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows, units = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (rows < total_rows)[:, None] & (units < WIDTH)
    lengths = tl.minimum(tl.load(row_lengths + rows, rows < total_rows, other=0), steps).to(tl.int32)
    weight, bias, bias_hh = forward_weight, forward_bias, forward_bias_hh
    if tl.program_id(1) == 1:
        weight, bias, bias_hh = reverse_weight, reverse_bias, reverse_bias_hh
    weights = _gate_weights(weight, WIDTH, BLOCK)
    biases = add_gates(
        load_gates(bias + units, units < WIDTH, WIDTH), load_gates(bias_hh + units, units < WIDTH, WIDTH)
    )

    hidden, cell = tl.zeros([ROWS, BLOCK], output.dtype.element_ty), tl.zeros([ROWS, BLOCK], tl.float32)
    longest = tl.maximum(tl.max(lengths), 0)
    for step in range(longest):
        places, running = _places(rows, lengths, step, steps), inside & (step < lengths)[:, None]
        from_input = load_gates(projected + places * 4 * WIDTH + units, running, WIDTH)
        from_hidden = (
            tl.dot(hidden, tl.trans(weights[0]), input_precision=PRECISION),
            tl.dot(hidden, tl.trans(weights[1]), input_precision=PRECISION),
            tl.dot(hidden, tl.trans(weights[2]), input_precision=PRECISION),
            tl.dot(hidden, tl.trans(weights[3]), input_precision=PRECISION),
        )
        tl.store(cells + places * WIDTH + units, cell, inside)
        next_hidden, next_cell, activated = lstm_cell(
            add_gates(add_gates(from_hidden, biases), from_input), cell
        )
        store_gates(gates + places * 4 * WIDTH + units, activated, inside, WIDTH)
        tl.store(output + places * WIDTH + units, tl.where(running, next_hidden, 0.0), inside)
        hidden, cell = (
            tl.where(running, next_hidden.to(hidden.dtype), hidden),
            tl.where(running, next_cell, cell),
        )
    for step in range(longest, steps):
        places = _places(rows, lengths, step, steps)
        tl.store(output + places * WIDTH + units, 0.0, inside)
        tl.store(cells + places * WIDTH + units, 0.0, inside)
        store_gates(gates + places * 4 * WIDTH + units, (0.0, 0.0, 0.0, 0.0), inside, WIDTH)
    last = (rows.to(tl.int64) * 2 + tl.program_id(1))[:, None] * WIDTH + units
    tl.store(last_hidden + last, hidden, inside)
    tl.store(last_cell + last, cell, inside)


@triton.jit(do_not_specialize=["total_rows", "steps"])
def _recur_backward(
    row_lengths, forward_weight, reverse_weight, gates, cells, d_output, d_last_hidden, d_last_cell, d_gates,
    total_rows, steps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows, units = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (rows < total_rows)[:, None] & (units < WIDTH)
    lengths = tl.minimum(tl.load(row_lengths + rows, rows < total_rows, other=0), steps).to(tl.int32)
    weight = forward_weight
    if tl.program_id(1) == 1:
        weight = reverse_weight
    weights = _gate_weights(weight, WIDTH, BLOCK)

    d_hidden, d_cell = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    last = (rows.to(tl.int64) * 2 + tl.program_id(1))[:, None] * WIDTH + units
    if d_last_hidden is not None:
        d_hidden += tl.load(d_last_hidden + last, inside, other=0.0).to(tl.float32)
    if d_last_cell is not None:
        d_cell += tl.load(d_last_cell + last, inside, other=0.0).to(tl.float32)
    longest = tl.maximum(tl.max(lengths), 0)
    for back in range(longest):
        step = longest - 1 - back
        places, running = _places(rows, lengths, step, steps), inside & (step < lengths)[:, None]
        d_now = d_hidden
        if d_output is not None:
            d_now += tl.load(d_output + places * WIDTH + units, running, other=0.0).to(tl.float32)
        # The gates of a row that is not running load as zeros, which makes their gradients zero.
        activated = load_gates(gates + places * 4 * WIDTH + units, running, WIDTH)
        earlier_cell = tl.load(cells + places * WIDTH + units, running, other=0.0)
        d_activated, d_earlier_cell = lstm_cell_backward(activated, earlier_cell, d_now, d_cell)
        store_gates(d_gates + places * 4 * WIDTH + units, d_activated, inside, WIDTH)
        d_earlier = tl.zeros([ROWS, BLOCK], tl.float32)
        for gate in tl.static_range(4):
            d_earlier = tl.dot(
                d_activated[gate].to(weight.dtype.element_ty),
                weights[gate],
                d_earlier,
                input_precision=PRECISION,
            )
        d_hidden, d_cell = tl.where(running, d_earlier, d_hidden), tl.where(running, d_earlier_cell, d_cell)
    for step in range(longest, steps):
        store_gates(
            d_gates + _places(rows, lengths, step, steps) * 4 * WIDTH + units,
            (0.0, 0.0, 0.0, 0.0),
            inside,
            WIDTH,
        )


@triton.jit(do_not_specialize=["total", "steps"])
def _gather_inputs(
    x,
    row_lengths,
    output,
    inputs,
    total,
    steps,
    INPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place = rows % steps
    lengths = tl.minimum(tl.load(row_lengths + rows // steps, rows < total, other=0), steps)
    for start in range(0, COLUMNS, 128):
        columns = start + tl.arange(0, 128)
        unit = (columns - INPUT)[None, :]
        earlier = tl.where(unit < WIDTH, -1, 1)  # the place whose output this step's direction took in
        taken = (unit >= 0) & (unit < 2 * WIDTH) & (place[:, None] + earlier >= 0)
        taken &= place[:, None] + earlier < lengths[:, None]
        states = tl.load(
            output + (rows[:, None] + earlier) * 2 * WIDTH + unit, taken & (rows < total)[:, None], other=0.0
        )
        values = load_tile(x, rows, place < lengths, columns, INPUT).to(tl.float32) + states.to(tl.float32)
        store_tile(inputs, rows, rows < total, columns, COLUMNS, tl.where(unit == 2 * WIDTH, 1.0, values))
