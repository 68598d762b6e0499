"""The decoder over a whole summary in one launch: a program runs one row to its own length.

Its products are matrix-vector ones that stream the weights from the L2 cache, so a step takes as long as
that stream, plus the waits that nothing covers. Each tile of weights is loaded while the one before is used.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    launcher,
    load_tile,
    load_vector,
    maximum,
    sigmoid,
    store_vector,
    tanh,
)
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
from fastdims_kernels.decoder.tiles import (
    ROW_WARPS,
    attention_vectors,
    clamped_length,
    constants,
    edited,
    load_halves,
    load_source_tile,
    load_versions,
    sizes_of,
    store_halves,
    sum_own_rows,
    values_of,
    zero_rows,
    zero_sums,
)
from fastdims_kernels.lstm_cell import add_gates, load_gates, lstm_cell, lstm_cell_backward, store_gates
from fastdims_kernels.pointer.mixture import FLOOR, NEVER

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import DecoderInputs, Gradients, Trace

_OPTIONS = {"num_warps": ROW_WARPS, "num_stages": 1, "maxnreg": ALL_REGISTERS}


@launcher
def forward(inputs: "DecoderInputs", trace: "Trace") -> None:
    """Fill `trace`."""
    rows, steps, source = trace.attention.shape
    _decode_row[(rows,)](
        inputs=inputs, trace=trace, scores=trace.attention.new_empty(rows, source), steps=steps,
        source=source, SIZES=constants(sizes_of(inputs.memory, inputs.weights)), **_OPTIONS,
    )  # fmt: skip


@launcher
def backward(
    inputs: "DecoderInputs", trace: "Trace", *, d_states: Tensor, d_attention: Tensor, gradients: "Gradients"
) -> "Gradients":
    (rows, steps, source), workspace = trace.attention.shape, empty_workspace(trace)
    sizes = sizes_of(inputs.memory, inputs.weights)
    sizes = replace(sizes, block_source=sizes.block_source // 2)  # a whole tile would spill
    _decode_row_backward[(rows,)](
        inputs=inputs, trace=trace, d_states=d_states, d_attention=d_attention, workspace=workspace,
        gradients=gradients, steps=steps, source=source, SIZES=constants(sizes), **_OPTIONS,
    )  # fmt: skip
    return finish_gradients(inputs, trace, workspace, gradients)


@triton.jit
def _load_gate_columns(recurrent, start, SIZES: tl.constexpr):
    """Some columns of each gate's weights: 128 bytes of a row."""
    units, columns = tl.arange(0, SIZES.block)[:, None], start + tl.arange(0, 8 * SIZES.vector)[None, :]
    first, mask = recurrent + units * SIZES.state + columns, (units < SIZES.hidden) & (columns < SIZES.state)
    GATE: tl.constexpr = SIZES.hidden * SIZES.state
    # ".cg" passes the L1 cache by, which can then keep the article from step to step.
    return (
        tl.load(first, mask, other=0.0, cache_modifier=".cg"),
        tl.load(first + GATE, mask, other=0.0, cache_modifier=".cg"),
        tl.load(first + 2 * GATE, mask, other=0.0, cache_modifier=".cg"),
        tl.load(first + 3 * GATE, mask, other=0.0, cache_modifier=".cg"),
    )


@triton.jit
def _own_products(tile, part):
    """`tile * part`, summed over the columns that each thread holds."""
    products = tile.to(tl.float32) * part.to(tl.float32)
    return tl.sum(tl.reshape(products, [tile.shape[0], 8, tile.shape[1] // 8]), 2)


@triton.jit
def _recurrent_gates(recurrent, state, SIZES: tl.constexpr):
    """The state's term of each gate, as partial sums [block, 8]."""
    COLUMNS: tl.constexpr = 8 * SIZES.vector
    input_sums = tl.zeros([SIZES.block, 8], tl.float32)
    forget_sums, candidate_sums, output_sums = input_sums, input_sums, input_sums
    upcoming = _load_gate_columns(recurrent, 0, SIZES)
    for start in tl.static_range(0, SIZES.state, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        part = tl.load(state + columns, columns < SIZES.state, other=0.0)
        input_tile, forget_tile, candidate_tile, output_tile = upcoming
        if start + COLUMNS < SIZES.state:
            upcoming = _load_gate_columns(recurrent, start + COLUMNS, SIZES)
        input_sums += _own_products(input_tile, part)
        forget_sums += _own_products(forget_tile, part)
        candidate_sums += _own_products(candidate_tile, part)
        output_sums += _own_products(output_tile, part)
    return input_sums, forget_sums, candidate_sums, output_sums


@triton.jit
def _attend(memory, weights, query, gate, coverage, scores, row, length, source, SIZES: tl.constexpr):
    """Stores the scores. Returns the context, the softmax's running max and its scale (eq. 13-15)."""
    key_columns, value_columns = tl.arange(0, SIZES.block), tl.arange(0, 2 * SIZES.block)
    score_weight, coverage_weight = attention_vectors(weights, SIZES)
    running_max, totals = tl.full([], FLOOR, tl.float32), tl.zeros([SIZES.block_source], tl.float32)
    context = sum_own_rows(tl.zeros([SIZES.block_source, 2 * SIZES.block], tl.float32), SIZES)
    for start in range(0, length, SIZES.block_source):
        positions = start + tl.arange(0, SIZES.block_source)
        inside, inner = positions < length, query[None, :]
        if weights.coverage is not None:
            inner += tl.load(coverage + positions, inside, other=0.0)[:, None] * coverage_weight[None, :]
        keys = load_versions(
            memory.keys, row, positions, inside, key_columns, source, SIZES.key, SIZES.versions
        )
        values = load_versions(
            values_of(memory), row, positions, inside, value_columns, source, SIZES.context, SIZES.versions
        )
        mixed_keys, _ = edited(keys, gate, SIZES.versions)
        tile_scores = tl.sum(tanh(inner + mixed_keys, SIZES.approximate) * score_weight[None, :], 1)
        tile_scores = tl.where(inside, tile_scores, NEVER)
        tl.store(scores + positions, tile_scores, inside)
        new_max = tl.maximum(running_max, tl.max(tile_scores))
        decay, odds = tl.exp(running_max - new_max), tl.exp(tile_scores - new_max)
        mixed_values, _ = edited(values, gate, SIZES.versions)
        context = context * decay + sum_own_rows(odds[:, None] * mixed_values, SIZES)
        running_max, totals = new_max, totals * decay + odds
    scale = 1.0 / maximum(
        tl.sum(totals), 1.0
    )  # the total is 0 for an empty article, and otherwise at least 1
    return tl.sum(context, 0) * scale, running_max, scale


@triton.jit(do_not_specialize=["steps", "source"])
def _decode_row(inputs, trace, scores, steps, source, SIZES: tl.constexpr):
    memory, weights = inputs.memory, inputs.weights
    row = tl.program_id(0).to(tl.int64)
    first = row * steps
    last = first + clamped_length(inputs.lengths, row, steps)
    length = clamped_length(memory.lengths, row, source)
    scores += row * source
    if weights.coverage is not None:
        zero_rows(trace.coverage, first, first + steps, source)
        tl.debug_barrier()

    units = tl.arange(0, SIZES.block)
    real = units < SIZES.hidden
    query_bias = load_vector(weights.query_bias, SIZES.key, SIZES.block)
    if SIZES.versions == 2:
        gate_bias = tl.load(weights.query_bias + SIZES.key).to(tl.float32)
    cell, state = tl.zeros([SIZES.block], tl.float32), inputs.initial + row * SIZES.state
    for step in range(first, last):
        word_gates = load_gates(inputs.word_gates + step * 4 * SIZES.hidden + units, real, SIZES.hidden)
        input_sums, forget_sums, candidate_sums, output_sums = _recurrent_gates(
            inputs.recurrent, state, SIZES
        )
        if SIZES.versions == 2:
            gate_weight = load_vector(weights.query + SIZES.key * SIZES.hidden, SIZES.hidden, SIZES.block)
        query_weight = load_tile(weights.query, units, units < SIZES.key, units, SIZES.hidden)
        gates = (
            tl.sum(input_sums, 1),
            tl.sum(forget_sums, 1),
            tl.sum(candidate_sums, 1),
            tl.sum(output_sums, 1),
        )
        hidden, cell, activated = lstm_cell(add_gates(gates, word_gates), cell, SIZES.approximate)  # eq. 11
        state = trace.states + step * SIZES.state
        store_vector(state, hidden, SIZES.hidden)
        store_vector(trace.cells + step * SIZES.hidden, cell, SIZES.hidden)
        store_gates(trace.gates + step * 4 * SIZES.hidden + units, activated, real, SIZES.hidden)
        query = tl.sum(query_weight.to(tl.float32) * hidden[None, :], 1) + query_bias
        store_vector(trace.queries + step * SIZES.query, query, SIZES.key)
        gate = 1.0
        if SIZES.versions == 2:
            gate_logit = tl.sum(gate_weight * hidden) + gate_bias
            tl.store(trace.queries + step * SIZES.query + SIZES.key, gate_logit)
            gate = sigmoid(gate_logit)  # eq. 12

        coverage = trace.coverage + step * source
        context, row_max, scale = _attend(
            memory, weights, query, gate, coverage, scores, row, length, source, SIZES
        )
        store_vector(state + SIZES.hidden, context, SIZES.context)
        store_vector(trace.contexts + step * SIZES.context, context, SIZES.context)
        tl.debug_barrier()  # the state and the scores are stored
        for start in range(0, source, 256):
            positions = start + tl.arange(0, 256)
            attention = tl.exp(tl.load(scores + positions, positions < length, other=NEVER) - row_max) * scale
            if weights.coverage is not None:
                covered = tl.load(coverage + positions, positions < length) + attention
                tl.store(coverage + source + positions, covered, (positions < length) & (step + 1 < last))
            tl.store(trace.attention + step * source + positions, attention, positions < source)
            tl.debug_barrier()  # the coverage is stored, and the scores are read

    zero_rows(trace.states, last, first + steps, SIZES.state)
    zero_rows(trace.contexts, last, first + steps, SIZES.context)
    zero_rows(trace.attention, last, first + steps, source)
    zero_rows(trace.gates, last, first + steps, 4 * SIZES.hidden)
    zero_rows(trace.cells, last, first + steps, SIZES.hidden)
    zero_rows(trace.queries, last, first + steps, SIZES.query)


@triton.jit
def _load_gate_rows(recurrent, start, SIZES: tl.constexpr):
    """Some rows of the weights: their columns for the hidden state, and for each half of the context."""
    rows, columns = start + tl.arange(0, 2 * SIZES.block_source)[:, None], tl.arange(0, SIZES.block)[None, :]
    first, real = recurrent + rows * SIZES.state + columns, rows < 4 * SIZES.hidden
    low, high = first + SIZES.hidden, first + SIZES.hidden + SIZES.block
    return (
        tl.load(first, real & (columns < SIZES.hidden), other=0.0, cache_modifier=".cg"),
        tl.load(low, real & (columns < SIZES.context), other=0.0, cache_modifier=".cg"),
        tl.load(high, real & (columns < SIZES.context - SIZES.block), other=0.0, cache_modifier=".cg"),
    )


@triton.jit
def _state_gradient(recurrent, d_gates, SIZES: tl.constexpr):
    """`d_gates @ recurrent`, as from `sum_own_rows`."""
    d_hidden = zero_sums(SIZES)
    d_low, d_high = d_hidden, d_hidden
    upcoming = _load_gate_rows(recurrent, 0, SIZES)
    # Unrolled whole, it spills on sm_80 under Triton 3.6.
    for start in tl.range(0, 4 * SIZES.hidden, 2 * SIZES.block_source, loop_unroll_factor=2):
        rows = start + tl.arange(0, 2 * SIZES.block_source)[:, None]
        part = tl.load(d_gates + rows, rows < 4 * SIZES.hidden, other=0.0).to(tl.float32)
        hidden_tile, low_tile, high_tile = upcoming
        upcoming = _load_gate_rows(recurrent, start + 2 * SIZES.block_source, SIZES)
        d_hidden += sum_own_rows(hidden_tile.to(tl.float32) * part, SIZES)
        d_low += sum_own_rows(low_tile.to(tl.float32) * part, SIZES)
        d_high += sum_own_rows(high_tile.to(tl.float32) * part, SIZES)
    return d_hidden, d_low, d_high


@triton.jit(do_not_specialize=["steps", "source"])
def _decode_row_backward(
    inputs, trace, d_states, d_attention, workspace, gradients, steps, source, SIZES: tl.constexpr
):
    memory, weights = inputs.memory, inputs.weights
    row, units = tl.program_id(0).to(tl.int64), tl.arange(0, SIZES.block)
    first, taken = row * steps, clamped_length(inputs.lengths, row, steps)
    length = clamped_length(memory.lengths, row, source)
    d_cell, hidden_sums = tl.zeros([SIZES.block], tl.float32), zero_sums(SIZES)
    low_sums, high_sums = hidden_sums, hidden_sums
    for back in range(taken):
        step = first + taken - 1 - back
        view = step_view(trace, d_attention, workspace, row, step, back > 0, source)
        means = direct_means(view, weights, length)
        own_low, own_high = load_halves(d_states + step * SIZES.state + SIZES.hidden, SIZES)
        terms = attention_terms(weights, trace, step, SIZES)
        context = load_halves(trace.contexts + step * SIZES.context, SIZES)
        d_low, d_high = tl.sum(low_sums, 0), tl.sum(high_sums, 0)
        d_context = (d_low + own_low, d_high + own_high)
        store_halves(
            workspace.d_states + step * SIZES.state + SIZES.hidden, d_low + own_low, d_high + own_high, SIZES
        )
        mean = softmax_mean(means, context, d_context)
        sums = (zero_sums(SIZES), zero_sums(SIZES))
        for start in range(0, length, SIZES.block_source):
            saved = load_positions(view, weights, start, length, SIZES)
            tile = load_source_tile(memory, row, start, length, source, SIZES)
            sums = tile_backward(
                sums, tile, saved, view, weights, terms, d_context, mean, start, length, SIZES
            )

        gates, earlier_cell, gate_weight = load_cell(weights, trace, step, step > first, SIZES)
        d_hidden = load_vector(d_states + step * SIZES.state, SIZES.hidden, SIZES.block)
        query_weight = load_tile(weights.query, units, units < SIZES.key, units, SIZES.hidden)
        d_query, d_gate_logit = query_gradients(sums, terms)
        store_query_gradients(gradients, d_query, d_gate_logit, step, SIZES)
        hidden_sums += sum_own_rows(query_weight.to(tl.float32) * d_query[:, None], SIZES)
        d_hidden += tl.sum(hidden_sums, 0) + d_gate_logit * gate_weight
        d_activated, d_cell = lstm_cell_backward(gates, earlier_cell, d_hidden, d_cell, SIZES.approximate)
        d_gates = gradients.gates + step * 4 * SIZES.hidden
        store_gates(d_gates + units, d_activated, units < SIZES.hidden, SIZES.hidden)
        tl.debug_barrier()  # the gates' and the coverage's gradients are stored
        hidden_sums, low_sums, high_sums = _state_gradient(inputs.recurrent, d_gates, SIZES)

    d_initial = gradients.initial + row * SIZES.state
    store_vector(d_initial, tl.sum(hidden_sums, 0), SIZES.hidden)
    store_halves(d_initial + SIZES.hidden, tl.sum(low_sums, 0), tl.sum(high_sums, 0), SIZES)
    zero_rows(gradients.gates, first + taken, first + steps, 4 * SIZES.hidden)
    zero_rows(gradients.queries, first + taken, first + steps, SIZES.query)
