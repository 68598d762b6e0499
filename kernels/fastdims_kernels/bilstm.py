"""A persistent BiLSTM: a program takes a few rows in one direction, with the recurrent weights on chip.

In step t < n, a row of length n is at position t, or n - 1 - t in reverse. Later steps zero position t.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, dot_precision, launcher, load_tile, store_tile, tile_size
from fastdims_kernels.lstm_cell import add_gates, load_gates, lstm_cell, lstm_cell_backward, store_gates

_BLOCK_M = 8
_GATHERED_ROWS = 16


class Direction(NamedTuple):
    """What the recurrence needs of one direction's weights."""

    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def _plan(output: Tensor, in_registers: bool) -> tuple[tuple[int, int], dict[str, Any]]:
    batch, steps, both_directions = output.shape
    width = both_directions // 2
    return (triton.cdiv(batch, _BLOCK_M), 2), {
        "batch": batch,
        "steps": steps,
        "width": width,
        "WIDTH": width,
        "BLOCK_M": _BLOCK_M,
        "BLOCK_N": tile_size(width),
        "PRECISION": dot_precision(output),
        "APPROXIMATE": output.element_size() == 2,
        "IN_REGISTERS": in_registers,
        "num_warps": 8 if width > 32 else 4,
        "num_stages": 1,
        "maxnreg": ALL_REGISTERS,
    }


@launcher
def forward(
    *,
    projected: Tensor,
    lengths: Tensor,
    ahead: Direction,
    reverse: Direction,
    output: Tensor,
    last_hidden: Tensor,
    last_cell: Tensor,
    gates: Tensor | None,
    cells: Tensor | None,
    in_registers: bool,
) -> None:
    """From `projected` [B, S, 2, 4H], the input's share of the gates, fills the other tensors.

    `gates` and `cells` get each step's activated gates and the cell before it, for `backward`.
    `in_registers` keeps 16-bit weights there, in place of shared memory.
    """
    grid, plan = _plan(output, in_registers)
    _recur[grid](
        projected=projected, row_lengths=lengths, ahead=ahead, reverse=reverse, output=output,
        last_hidden=last_hidden, last_cell=last_cell, gates=gates, cells=cells, **plan,
    )  # fmt: skip


@launcher
def backward(
    *,
    lengths: Tensor,
    ahead: Direction,
    reverse: Direction,
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_last_hidden: Tensor | None,
    d_last_cell: Tensor | None,
    d_gates: Tensor,
    in_registers: bool,
) -> None:
    """Fills `d_gates`, the gradient of the gates before their activation."""
    grid, plan = _plan(output, in_registers)
    # A missing gradient is masked, and `output` stands in for it, so that one compiled kernel serves all.
    _recur_backward[grid](
        row_lengths=lengths, ahead=ahead, reverse=reverse, gates=gates, cells=cells, d_gates=d_gates,
        d_output=output if d_output is None else d_output, has_d_output=int(d_output is not None),
        d_last_hidden=output if d_last_hidden is None else d_last_hidden,
        has_d_hidden=int(d_last_hidden is not None),
        d_last_cell=output if d_last_cell is None else d_last_cell, has_d_cell=int(d_last_cell is not None),
        **plan,
    )  # fmt: skip


@launcher
def gather_inputs(*, x: Tensor, lengths: Tensor, output: Tensor, inputs: Tensor) -> None:
    """Fills `inputs` with [x, both earlier hidden states, 1], for the gradient of all weights at once."""
    batch, steps, input_size = x.shape
    _gather_inputs[(triton.cdiv(batch * steps, _GATHERED_ROWS),)](
        x=x, row_lengths=lengths, output=output, inputs=inputs, total=batch * steps, steps=steps,
        INPUT=input_size, WIDTH=output.shape[2] // 2, COLUMNS=inputs.shape[2],
        BLOCK_M=_GATHERED_ROWS, BLOCK_N=128,
    )  # fmt: skip


@triton.jit
def _own(in_ahead, in_reverse):
    """This program's one of the two directions' tensors."""
    tensor = in_ahead
    if tl.program_id(1) == 1:
        tensor = in_reverse
    return tensor


@triton.jit
def _gate_weight(
    weight,
    width,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
):
    """One gate's square matrix, in the form that `_multiply` takes."""
    units = tl.arange(0, BLOCK)
    if IN_REGISTERS:
        # Triton puts a loaded factor into shared memory, but leaves a product's result in registers, ready to
        # be the next one's left factor. So the matrix passes through a product with the identity.
        copy = tl.zeros([BLOCK, BLOCK], tl.float32)
        for start in tl.range(0, width, 32, num_stages=1):  # unrolled, it would spill
            for half in tl.static_range(2):  # chained products get the layout of a left factor
                inner = start + 16 * half + tl.arange(0, 16)
                if BACKWARD:
                    strip = tl.trans(load_tile(weight, inner, inner < WIDTH, units, WIDTH))
                else:
                    strip = load_tile(weight, units, units < WIDTH, inner, WIDTH)
                copy = tl.dot(strip, (inner[:, None] == units[None, :]).to(strip.dtype), copy)
        # This move cannot be put off, so that the float32 copy is gone before the next gate's is made.
        rounded = copy.to(weight.dtype.element_ty)
        matrix = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [rounded], rounded.dtype, False, 2)
    else:
        matrix = load_tile(weight, units, units < WIDTH, units, WIDTH)
        if not BACKWARD:
            matrix = tl.trans(matrix)
    return matrix


@triton.jit
def _gate_weights(
    weight,
    width,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
):
    return (
        _gate_weight(weight, width, WIDTH, BLOCK, BACKWARD, IN_REGISTERS),
        _gate_weight(weight + WIDTH * WIDTH, width, WIDTH, BLOCK, BACKWARD, IN_REGISTERS),
        _gate_weight(weight + 2 * WIDTH * WIDTH, width, WIDTH, BLOCK, BACKWARD, IN_REGISTERS),
        _gate_weight(weight + 3 * WIDTH * WIDTH, width, WIDTH, BLOCK, BACKWARD, IN_REGISTERS),
    )


@triton.jit
def _multiply(rows, matrix, total, PRECISION: tl.constexpr, IN_REGISTERS: tl.constexpr):
    """`total` plus the rows' product with a gate's matrix."""
    if IN_REGISTERS:
        total = tl.trans(tl.dot(matrix, tl.trans(rows), tl.trans(total)))
    else:
        total = tl.dot(rows, matrix, total, input_precision=PRECISION)
    return total


@triton.jit
def _index(rows, lengths, step, steps):
    """[BLOCK_M, 1]: the index in [B, S, 2] at which this direction is in this step."""
    direction = tl.program_id(1)
    position = tl.where((direction == 1) & (step < lengths), lengths - 1 - step, step)
    return ((rows.to(tl.int64) * steps + position) * 2 + direction)[:, None]


@triton.jit(do_not_specialize=["batch", "steps"])
def _recur(
    projected, row_lengths, ahead, reverse, output, last_hidden, last_cell, gates, cells,
    batch, steps, width, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr, APPROXIMATE: tl.constexpr, IN_REGISTERS: tl.constexpr,
):  # fmt: skip
    rows, units = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    inside = (rows < batch)[:, None] & (units < WIDTH)
    lengths = tl.minimum(tl.load(row_lengths + rows, rows < batch, other=0), steps).to(tl.int32)
    input_weight, forget_weight, candidate_weight, output_weight = _gate_weights(
        _own(ahead.weight_hh, reverse.weight_hh),
        width,
        WIDTH,
        BLOCK_N,
        BACKWARD=False,
        IN_REGISTERS=IN_REGISTERS,
    )
    biases = add_gates(
        load_gates(_own(ahead.bias_ih, reverse.bias_ih) + units, units < WIDTH, WIDTH),
        load_gates(_own(ahead.bias_hh, reverse.bias_hh) + units, units < WIDTH, WIDTH),
    )

    hidden = tl.zeros([BLOCK_M, BLOCK_N], output.dtype.element_ty)
    zeros = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    cell = zeros
    longest = tl.maximum(tl.max(lengths), 0)
    for step in tl.range(longest, num_stages=2):
        index, running = _index(rows, lengths, step, steps), inside & (step < lengths)[:, None]
        from_input = load_gates(projected + index * 4 * WIDTH + units, running, WIDTH)
        from_hidden = (
            _multiply(hidden, input_weight, zeros, PRECISION, IN_REGISTERS),
            _multiply(hidden, forget_weight, zeros, PRECISION, IN_REGISTERS),
            _multiply(hidden, candidate_weight, zeros, PRECISION, IN_REGISTERS),
            _multiply(hidden, output_weight, zeros, PRECISION, IN_REGISTERS),
        )
        if cells is not None:
            tl.store(cells + index * WIDTH + units, cell, inside)
        next_hidden, next_cell, activated = lstm_cell(
            add_gates(add_gates(from_hidden, biases), from_input), cell, APPROXIMATE
        )
        if gates is not None:
            store_gates(gates + index * 4 * WIDTH + units, activated, inside, WIDTH)
        tl.store(output + index * WIDTH + units, tl.where(running, next_hidden, 0.0), inside)
        hidden = tl.where(running, next_hidden.to(hidden.dtype), hidden)
        cell = tl.where(running, next_cell, cell)
    for step in range(longest, steps):
        index = _index(rows, lengths, step, steps)
        tl.store(output + index * WIDTH + units, 0.0, inside)
        if gates is not None:
            tl.store(cells + index * WIDTH + units, 0.0, inside)
            store_gates(gates + index * 4 * WIDTH + units, (0.0, 0.0, 0.0, 0.0), inside, WIDTH)
    last = (rows.to(tl.int64) * 2 + tl.program_id(1))[:, None] * WIDTH + units
    tl.store(last_hidden + last, hidden, inside)
    tl.store(last_cell + last, cell, inside)


@triton.jit(do_not_specialize=["has_d_output", "has_d_hidden", "has_d_cell", "batch", "steps"])
def _recur_backward(
    row_lengths, ahead, reverse, gates, cells, d_gates, d_output, d_last_hidden, d_last_cell,
    has_d_output, has_d_hidden, has_d_cell, batch, steps, width,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
    APPROXIMATE: tl.constexpr, IN_REGISTERS: tl.constexpr,
):  # fmt: skip
    rows, units = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    inside = (rows < batch)[:, None] & (units < WIDTH)
    lengths = tl.minimum(tl.load(row_lengths + rows, rows < batch, other=0), steps).to(tl.int32)
    longest = tl.maximum(tl.max(lengths), 0)
    for step in range(longest, steps):
        index = _index(rows, lengths, step, steps)
        store_gates(d_gates + index * 4 * WIDTH + units, (0.0, 0.0, 0.0, 0.0), inside, WIDTH)
    weights = _gate_weights(
        _own(ahead.weight_hh, reverse.weight_hh),
        width,
        WIDTH,
        BLOCK_N,
        BACKWARD=True,
        IN_REGISTERS=IN_REGISTERS,
    )

    last = (rows.to(tl.int64) * 2 + tl.program_id(1))[:, None] * WIDTH + units
    d_hidden = tl.load(d_last_hidden + last, inside & (has_d_hidden != 0), other=0.0).to(tl.float32)
    d_cell = tl.load(d_last_cell + last, inside & (has_d_cell != 0), other=0.0).to(tl.float32)
    STAGES: tl.constexpr = 1 if IN_REGISTERS else 2  # loading a step ahead needs registers too
    for steps_back in tl.range(longest, num_stages=STAGES):
        step = longest - 1 - steps_back
        index, running = _index(rows, lengths, step, steps), inside & (step < lengths)[:, None]
        from_above = tl.load(d_output + index * WIDTH + units, running & (has_d_output != 0), other=0.0)
        d_now = d_hidden + from_above.to(tl.float32)
        # The gates of a row that is not running load as zeros, which makes their gradients zero.
        activated = load_gates(gates + index * 4 * WIDTH + units, running, WIDTH)
        earlier_cell = tl.load(cells + index * WIDTH + units, running, other=0.0)
        d_step_gates, d_earlier_cell = lstm_cell_backward(activated, earlier_cell, d_now, d_cell, APPROXIMATE)
        store_gates(d_gates + index * 4 * WIDTH + units, d_step_gates, inside, WIDTH)
        d_earlier = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for gate in tl.static_range(4):
            d_gate = d_step_gates[gate].to(d_gates.dtype.element_ty)
            d_earlier = _multiply(d_gate, weights[gate], d_earlier, PRECISION, IN_REGISTERS)
        d_hidden, d_cell = tl.where(running, d_earlier, d_hidden), tl.where(running, d_earlier_cell, d_cell)


@triton.jit(do_not_specialize=["total", "steps"])
def _gather_inputs(
    x, row_lengths, output, inputs, total, steps,
    INPUT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    position = rows % steps
    lengths = tl.minimum(tl.load(row_lengths + rows // steps, rows < total, other=0), steps)
    for start in range(0, COLUMNS, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        unit = (columns - INPUT)[None, :]
        earlier = tl.where(unit < WIDTH, -1, 1)  # the offset of the step before, in this unit's direction
        taken = (unit >= 0) & (unit < 2 * WIDTH) & (position[:, None] + earlier >= 0)
        taken &= (position[:, None] + earlier < lengths[:, None]) & (rows < total)[:, None]
        states = tl.load(output + (rows[:, None] + earlier) * 2 * WIDTH + unit, taken, other=0.0)
        values = load_tile(x, rows, position < lengths, columns, INPUT).to(tl.float32) + states.to(tl.float32)
        store_tile(inputs, rows, rows < total, columns, COLUMNS, tl.where(unit == 2 * WIDTH, 1.0, values))
