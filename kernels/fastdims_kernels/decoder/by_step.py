"""The decoder over a whole summary, with two launches for each step of each pass.

All rows share each tile of the weights on tensor cores, and an article is split over many programs. That
pays for the launches where the weights or the articles are large.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, launcher, load_tile, load_vector, store_tile, store_vector
from fastdims_kernels.decoder.backward import (
    attention_terms,
    direct_means,
    empty_workspace,
    finish_gradients,
    load_cell,
    load_positions,
    query_gradients,
    softmax_mean,
    step_view,
    store_query_gradients,
    tile_backward,
)
from fastdims_kernels.decoder.split import (
    UNITS,
    add_products,
    advance_units,
    attend_to_split,
    empty_parts,
    merge_splits,
    split_count,
    splits_in_use,
    store_query_parts,
    unit_tiles,
    zero_gates,
)
from fastdims_kernels.decoder.tiles import (
    ROW_WARPS,
    clamped_length,
    constants,
    is_last_to_arrive,
    load_halves,
    load_source_tile,
    sizes_of,
    sum_own_rows,
    zero_rows,
    zero_sums,
)
from fastdims_kernels.lstm_cell import load_gates, lstm_cell_backward, store_gates

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import DecoderInputs, Gradients, Trace

_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 32


class _BackwardParts(NamedTuple):
    """What the programs of the backward pass hand to each other."""

    d_queries: Tensor  # [B, splits, A]
    d_gate_logits: Tensor  # [B, splits]
    d_cells: Tensor  # [B, 2, H]: steps take turns
    arrivals: Tensor  # [B]


@launcher
def forward(inputs: "DecoderInputs", trace: "Trace") -> None:
    """Fill `trace`."""
    (rows, steps, source), sizes = trace.attention.shape, sizes_of(inputs.memory, inputs.weights)
    parts = empty_parts(trace.attention, rows=rows, source=source, sizes=sizes)
    shared = {"inputs": inputs, "trace": trace, "parts": parts, "steps": steps, "SIZES": constants(sizes)}
    if inputs.weights.coverage is not None:
        trace.coverage[:, :1].zero_()
    for time in range(steps):
        _advance_rows[triton.cdiv(rows, _BLOCK_ROWS), unit_tiles(sizes)](
            **shared, time=time, total_rows=rows, BLOCK_M=_BLOCK_ROWS, num_stages=4, maxnreg=ALL_REGISTERS
        )
        _attend_rows[rows, split_count(source)](**shared, time=time, source=source, num_warps=8, maxnreg=128)


@launcher
def backward(
    inputs: "DecoderInputs", trace: "Trace", *, d_states: Tensor, d_attention: Tensor, gradients: "Gradients"
) -> "Gradients":
    (rows, steps, source), sizes = trace.attention.shape, sizes_of(inputs.memory, inputs.weights)
    workspace, splits = empty_workspace(trace), max(1, triton.cdiv(source, sizes.block_source))
    parts = _BackwardParts(
        d_queries=trace.attention.new_empty(rows, splits, sizes.key),
        d_gate_logits=trace.attention.new_empty(rows, splits),
        d_cells=trace.attention.new_empty(rows, 2, sizes.hidden),
        arrivals=trace.attention.new_empty(rows, dtype=torch.int32),
    )
    shared = {"inputs": inputs, "workspace": workspace, "parts": parts, "gradients": gradients}
    for time in reversed(range(-1, steps)):  # -1 is the initial state
        _state_gradients[triton.cdiv(rows, _BLOCK_ROWS), triton.cdiv(sizes.state, _BLOCK_COLUMNS)](
            **shared, d_states=d_states, time=time, steps=steps, total_rows=rows,
            SIZES=constants(sizes), BLOCK_M=_BLOCK_ROWS, BLOCK_N=_BLOCK_COLUMNS, num_stages=4,
        )  # fmt: skip
        if time >= 0:
            _attend_rows_backward[rows, splits](
                **shared, trace=trace, d_attention=d_attention, time=time, steps=steps, source=source,
                SIZES=constants(sizes), num_warps=ROW_WARPS, num_stages=1, maxnreg=ALL_REGISTERS,
            )  # fmt: skip
    return finish_gradients(inputs, trace, workspace, gradients)


@triton.jit(do_not_specialize=["time", "steps", "total_rows"])
def _advance_rows(inputs, trace, parts, time, steps, total_rows, SIZES: tl.constexpr, BLOCK_M: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    units, inside = tl.program_id(1) * UNITS + tl.arange(0, UNITS), rows < total_rows
    now = rows * steps + time
    running = time < tl.load(inputs.lengths + rows, inside, other=0)
    mask = inside[:, None] & (units < SIZES.hidden)[None, :]
    word_gates = load_gates(
        inputs.word_gates + now[:, None] * 4 * SIZES.hidden + units[None, :], mask, SIZES.hidden
    )
    cell = load_tile(trace.cells, now - 1, inside & (time > 0), units, SIZES.hidden)
    states, earlier = inputs.initial, rows
    if time > 0:
        states, earlier = trace.states, now - 1
    gates = add_products(zero_gates(BLOCK_M), states, earlier, inside, inputs.recurrent, SIZES.state, SIZES)
    hidden, cell, activated = advance_units(gates, word_gates, cell, SIZES)
    hidden = tl.where(running[:, None], hidden, 0.0)
    store_query_parts(parts, inputs.weights, hidden, rows, inside, SIZES)
    tl.store(trace.states + now[:, None] * SIZES.state + units[None, :], hidden, mask)
    store_tile(trace.cells, now, inside, units, SIZES.hidden, cell)
    store_gates(trace.gates + now[:, None] * 4 * SIZES.hidden + units[None, :], activated, mask, SIZES.hidden)


@triton.jit(do_not_specialize=["time", "steps", "source"])
def _attend_rows(inputs, trace, parts, time, steps, source, SIZES: tl.constexpr):
    """A row that has ended attends to nothing, which writes its zeros."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.where(
        time < tl.load(inputs.lengths + row), clamped_length(inputs.memory.lengths, row, source), 0
    )
    if tl.program_id(1) >= splits_in_use(length):
        return
    rows, real = row + tl.arange(0, 1), tl.full([1], True, tl.int1)
    now = rows * steps + time
    coverage, queries = trace.coverage + now * source, trace.queries + now * SIZES.query
    attend_to_split(
        inputs.memory, inputs.weights, parts, coverage, queries, row, rows, real, length, source, SIZES
    )
    if is_last_to_arrive(parts.arrivals + row, splits_in_use(length)):
        next_coverage = None if inputs.weights.coverage is None else coverage + source
        merge_splits(
            parts, trace.states + now * SIZES.state, trace.contexts + now * SIZES.context,
            trace.attention + now * source, coverage, next_coverage, time + 1 < steps, rows, real, length,
            source, SIZES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["time", "steps", "total_rows"])
def _state_gradients(
    inputs, d_states, workspace, parts, gradients, time, steps, total_rows,
    SIZES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The state's whole gradient: its own, and that of the next step's gates. Resets `arrivals`."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns, inside = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), rows < total_rows
    now = rows * steps + time
    d_own = load_tile(d_states, now, inside & (time >= 0), columns, SIZES.state)
    d_state = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, 4 * SIZES.hidden, SIZES.block_depth):
        depth = start + tl.arange(0, SIZES.block_depth)
        d_gates = load_tile(gradients.gates, now + 1, inside & (time + 1 < steps), depth, 4 * SIZES.hidden)
        weight = load_tile(inputs.recurrent, depth, depth < 4 * SIZES.hidden, columns, SIZES.state)
        d_state = tl.dot(d_gates, weight, d_state, input_precision=SIZES.precision)
    if time >= 0:
        store_tile(workspace.d_states, now, inside, columns, SIZES.state, d_state + d_own.to(tl.float32))
    else:
        store_tile(gradients.initial, rows, inside, columns, SIZES.state, d_state)
    tl.store(parts.arrivals + rows, 0, inside & (tl.program_id(1) == 0))


@triton.jit
def _load_query_rows(weights, start, SIZES: tl.constexpr):
    rows = start + tl.arange(0, 2 * SIZES.block_source)
    return load_tile(weights.query, rows, rows < SIZES.key, tl.arange(0, SIZES.block), SIZES.hidden)


@triton.jit
def _through_query(weights, d_query, SIZES: tl.constexpr):
    """`d_query @ weights.query`, from a pointer to `d_query`."""
    ROWS: tl.constexpr = 2 * SIZES.block_source
    UNROLLED: tl.constexpr = min(SIZES.key, 4 * ROWS)
    sums = sum_own_rows(tl.zeros([ROWS, SIZES.block], tl.float32), SIZES)
    for outer in range(0, SIZES.key, UNROLLED):
        upcoming = _load_query_rows(weights, outer, SIZES)
        for start in tl.static_range(0, UNROLLED, ROWS):
            rows, tile = outer + start + tl.arange(0, ROWS)[:, None], upcoming
            part = tl.load(d_query + rows, rows < SIZES.key, other=0.0)
            if start + ROWS < UNROLLED:
                upcoming = _load_query_rows(weights, outer + start + ROWS, SIZES)
            sums += sum_own_rows(tile.to(tl.float32) * part.to(tl.float32), SIZES)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["time", "steps", "source"])
def _attend_rows_backward(
    inputs, trace, d_attention, workspace, parts, gradients, time, steps, source, SIZES: tl.constexpr
):
    """A program has a split of one article. The last to finish goes on through the query and the cell."""
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    step, taken = row * steps + time, clamped_length(inputs.lengths, row, steps)
    length = clamped_length(inputs.memory.lengths, row, source)
    splits = tl.maximum(tl.cdiv(length, SIZES.block_source), 1)
    if (time >= taken) & (split == 0):
        zero_rows(gradients.gates, step, step + 1, 4 * SIZES.hidden)
        zero_rows(gradients.queries, step, step + 1, SIZES.query)
    if (time >= taken) | (split >= splits):
        return
    weights, d_state = inputs.weights, workspace.d_states + step * SIZES.state
    start, has_later, first_slot = split * SIZES.block_source, time + 1 < taken, row * tl.num_programs(1)
    view = step_view(trace, d_attention, workspace, row, step, has_later, source)
    means = direct_means(view, weights, length)
    context = load_halves(trace.contexts + step * SIZES.context, SIZES)
    d_context, terms = (
        load_halves(d_state + SIZES.hidden, SIZES),
        attention_terms(weights, trace, step, SIZES),
    )
    saved = load_positions(view, weights, start, length, SIZES)
    tile = load_source_tile(inputs.memory, row, start, length, source, SIZES)
    sums, mean = (zero_sums(SIZES), zero_sums(SIZES)), softmax_mean(means, context, d_context)
    sums = tile_backward(sums, tile, saved, view, weights, terms, d_context, mean, start, length, SIZES)
    d_query, d_gate_logit = query_gradients(sums, terms)
    store_vector(parts.d_queries + (first_slot + split) * SIZES.key, d_query, SIZES.key)
    tl.store(parts.d_gate_logits + first_slot + split, d_gate_logit)
    if not is_last_to_arrive(parts.arrivals + row, splits):
        return

    units = tl.arange(0, SIZES.block)
    d_later_cell = parts.d_cells + (2 * row + 1 - time % 2) * SIZES.hidden + units
    d_cell = tl.load(d_later_cell, (units < SIZES.hidden) & has_later, other=0.0)
    d_hidden = load_vector(d_state, SIZES.hidden, SIZES.block)
    gates, earlier_cell, gate_weight = load_cell(weights, trace, step, time > 0, SIZES)
    d_query, d_gate_logit = tl.zeros([SIZES.block], tl.float32), tl.zeros([], tl.float32)
    for first in range(0, splits, 16):
        for offset in tl.static_range(16):
            slot, is_used = first_slot + first + offset, first + offset < splits
            part, mask = parts.d_queries + slot * SIZES.key + units, is_used & (units < SIZES.key)
            d_query += tl.load(part, mask, other=0.0, cache_modifier=".cg")
            d_gate_logit += tl.load(parts.d_gate_logits + slot, is_used, other=0.0, cache_modifier=".cg")
    store_query_gradients(gradients, d_query, d_gate_logit, step, SIZES)
    tl.debug_barrier()  # the query's gradient is stored
    d_hidden += (
        _through_query(weights, gradients.queries + step * SIZES.query, SIZES) + d_gate_logit * gate_weight
    )
    d_gates, d_cell = lstm_cell_backward(gates, earlier_cell, d_hidden, d_cell, SIZES.approximate)
    store_gates(
        gradients.gates + step * 4 * SIZES.hidden + units, d_gates, units < SIZES.hidden, SIZES.hidden
    )
    store_vector(parts.d_cells + (2 * row + time % 2) * SIZES.hidden, d_cell, SIZES.hidden)
