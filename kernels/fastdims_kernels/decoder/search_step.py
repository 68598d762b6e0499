"""One decoder step: the LSTM cell on tensor cores, then attention and readout with a program a beam."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    dot_precision,
    inner_product,
    launcher,
    load_tile,
    load_vector,
    sigmoid,
    store_tile,
    store_vector,
    tanh,
    tile_size,
)
from fastdims_kernels.decoder.attention import attend, decoder_sizes, matvec
from fastdims_kernels.lstm_cell import add_gates, load_gates, lstm_cell

UNITS = tl.constexpr(16)


@launcher
def step(
    state: Tensor,
    cell: Tensor,
    coverage: Tensor,
    words: Tensor,
    parents: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    embedding: Tensor,
    inputs: Tensor,
    inputs_bias: Tensor,
    recurrent: Tensor,
    readout: Tensor,
    readout_bias: Tensor,
    gate: Tensor,
    gate_bias: Tensor,
    next_state: Tensor,
    next_cell: Tensor,
    next_coverage: Tensor,
    attention: Tensor,
    hidden: Tensor,
    gate_logit: Tensor,
    unknown: int,
    sigmoid_readout: bool,
) -> None:
    rows, width, height = words.numel(), cell.shape[2], tile_size(words.numel(), 32)
    lookup = (words, parents, embedding, len(embedding), unknown)
    _advance_cells[(triton.cdiv(rows, height), triton.cdiv(width, UNITS.value))](
        *lookup, state, cell, inputs, inputs_bias, recurrent, next_state, next_cell, rows,
        EMBEDDING=embedding.shape[1], HIDDEN=width, STATE=state.shape[2], BLOCK_ROWS=height,
        BLOCK=128 // state.element_size(), PRECISION=dot_precision(state), num_stages=2,
    )  # fmt: skip
    _attend_and_read[(rows,)](
        *lookup, next_state, values, keys, source_lengths, query, query_bias, score, coverage_weight,
        coverage, readout, readout_bias, gate, gate_bias, next_coverage, attention, hidden, gate_logit,
        words.shape[1], values.shape[2],
        EMBEDDING=embedding.shape[1], BLOCK_EMBEDDING=tile_size(embedding.shape[1]), OUTPUT=len(readout),
        BLOCK_OUTPUT=tile_size(len(readout)), SIGMOID=sigmoid_readout, **decoder_sizes(values, keys, query),
    )  # fmt: skip


@triton.jit
def _add_products(
    gates, table, rows, inside, weight, units,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    enter, forget, candidate, leave = gates
    for start in range(0, WIDTH, BLOCK):
        dims = start + tl.arange(0, BLOCK)
        x = load_tile(table, rows, inside, dims, WIDTH)
        first, mask = (
            weight + units[None, :] * WIDTH + dims[:, None],
            (units < HIDDEN)[None, :] & (dims < WIDTH)[:, None],
        )
        enter = tl.dot(x, tl.load(first, mask, other=0.0), enter, input_precision=PRECISION)
        forget = tl.dot(
            x, tl.load(first + HIDDEN * WIDTH, mask, other=0.0), forget, input_precision=PRECISION
        )
        candidate = tl.dot(
            x, tl.load(first + 2 * HIDDEN * WIDTH, mask, other=0.0), candidate, input_precision=PRECISION
        )
        leave = tl.dot(
            x, tl.load(first + 3 * HIDDEN * WIDTH, mask, other=0.0), leave, input_precision=PRECISION
        )
    return enter, forget, candidate, leave


@triton.jit(do_not_specialize=["unknown", "total_rows"])
def _advance_cells(
    words, parents, embedding, vocabulary, unknown, state, cell, inputs, inputs_bias, recurrent, next_state,
    next_cell, total_rows, EMBEDDING: tl.constexpr, HIDDEN: tl.constexpr, STATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows, units = (
        tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS),
        tl.program_id(1) * UNITS + tl.arange(0, UNITS),
    )
    inside = rows < total_rows
    word, parent = tl.load(words + rows, inside, other=0), tl.load(parents + rows, inside, other=0)
    word = tl.where(word < vocabulary, word, unknown)
    zeros = tl.zeros([BLOCK_ROWS, UNITS], tl.float32)
    gates = (zeros, zeros, zeros, zeros)
    gates = _add_products(gates, embedding, word, inside, inputs, units, EMBEDDING, HIDDEN, BLOCK, PRECISION)
    gates = _add_products(gates, state, parent, inside, recurrent, units, STATE, HIDDEN, BLOCK, PRECISION)
    gates = add_gates(gates, load_gates(inputs_bias + units[None, :], (units < HIDDEN)[None, :], HIDDEN))
    hidden, new_cell, _ = lstm_cell(gates, load_tile(cell, parent, inside, units, HIDDEN))  # eq. 11
    store_tile(next_cell, rows, inside, units, HIDDEN, new_cell)
    tl.store(
        next_state + rows[:, None].to(tl.int64) * STATE + units[None, :],
        hidden,
        inside[:, None] & (units < HIDDEN)[None, :],
    )


@triton.jit(do_not_specialize=["unknown", "beams", "size"])
def _attend_and_read(
    words, parents, embedding, vocabulary, unknown, state, values, keys, source_lengths, query_weight,
    query_bias, score_weight, coverage_weight, coverage, readout, readout_bias, gate, gate_bias,
    next_coverage, attention, hidden, gate_logit, beams, size, EMBEDDING: tl.constexpr,
    BLOCK_EMBEDDING: tl.constexpr, OUTPUT: tl.constexpr, BLOCK_OUTPUT: tl.constexpr, SIGMOID: tl.constexpr,
    HIDDEN: tl.constexpr, VALUE: tl.constexpr, KEY: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr, GATED: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    STATE: tl.constexpr = HIDDEN + VALUE
    row = tl.program_id(0).to(tl.int64)
    first_place = row // beams * (2 if GATED else 1) * size
    state += row * STATE
    attend(
        state, values + first_place * VALUE, keys + first_place * KEY,
        tl.minimum(tl.load(source_lengths + row // beams), size).to(tl.int32), size,
        query_weight, query_bias, score_weight, coverage_weight, coverage + tl.load(parents + row) * size,
        next_coverage + row * size, None, attention + row * size,
        HIDDEN, VALUE, KEY, BLOCK_HIDDEN, BLOCK_VALUE, BLOCK_KEY, GATED, PLACES,
    )  # fmt: skip

    output = matvec(readout, state, OUTPUT, STATE, BLOCK_OUTPUT) + load_vector(
        readout_bias, OUTPUT, BLOCK_OUTPUT
    )
    store_vector(hidden + row * OUTPUT, sigmoid(output) if SIGMOID else tanh(output), OUTPUT)  # eq. 16
    word = tl.load(words + row)
    embedding += tl.where(word < vocabulary, word, unknown) * EMBEDDING
    logit = tl.load(gate_bias).to(tl.float32) + inner_product(gate, state, HIDDEN, BLOCK_HIDDEN)
    logit += inner_product(gate + HIDDEN, state + HIDDEN, VALUE, BLOCK_VALUE)
    tl.store(gate_logit + row, logit + inner_product(gate + STATE, embedding, EMBEDDING, BLOCK_EMBEDDING))
