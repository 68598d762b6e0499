"""The decoder's gradient. One launch runs each row's recurrence backwards; a second, parallel over the
article, sums what the steps owe to its keys and values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, load_vector, sigmoid, store_tile, store_vector
from fastdims_kernels.decoder.attention import TILE, activations, decoder_sizes, edited, zero_rows
from fastdims_kernels.lstm_cell import load_gates, lstm_cell_backward, store_gates


@launcher
def backward(
    recurrent: Tensor,
    lengths: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    attention: Tensor,
    gates: Tensor,
    cells: Tensor,
    queries: Tensor,
    coverage: Tensor,
    d_states: Tensor,
    d_attention: Tensor,
    d_gates: Tensor,
    d_queries: Tensor,
    d_initial: Tensor,
    d_values: Tensor,
    d_keys: Tensor,
    d_vectors: Tensor,
) -> None:
    (rows, steps, size), sizes = attention.shape, decoder_sizes(values, keys, query)
    d_scores, d_contexts = torch.empty_like(attention), attention.new_empty(rows, steps, values.shape[3])
    d_weights, d_coverage = attention.new_empty(rows, size), attention.new_empty(rows, 2, size)
    shared = (
        lengths,
        keys,
        source_lengths,
        score,
        coverage_weight,
        attention,
        queries,
        coverage,
        d_scores,
        d_contexts,
    )
    _decode_backward[(rows,)](
        *(*shared, recurrent, values, query, gates, cells, d_states, d_attention, d_weights, d_coverage),
        *(d_gates, d_queries, d_initial, steps, size),
        **sizes,
    )
    places = max(1, sizes["PLACES"] // 2)
    tiles = triton.cdiv(size, places)
    parts = attention.new_empty(rows * tiles, *d_vectors.shape)
    widths = {
        name: sizes[name] for name in ("VALUE", "KEY", "BLOCK_VALUE", "BLOCK_KEY", "GATED", "num_warps")
    }
    _memory_gradients[(rows, tiles)](*shared, d_values, d_keys, parts, steps, size, PLACES=places, **widths)
    d_vectors.copy_(parts.sum(0))


@triton.jit
def _vecmat(vector, matrix, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    STEP: tl.constexpr = max(TILE // BLOCK_COLUMNS, 1)
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    products = tl.zeros([STEP, BLOCK_COLUMNS], tl.float32)
    for start in tl.range(0, ROWS, STEP, loop_unroll_factor=2):
        rows = start + tl.arange(0, STEP)[:, None]
        tile = tl.load(matrix + rows * stride + columns, (rows < ROWS) & (columns < COLUMNS), other=0.0)
        products += tile.to(tl.float32) * tl.load(vector + rows, rows < ROWS, other=0.0).to(tl.float32)
    return tl.sum(products, 0)


@triton.jit
def _editing_gate(query, KEY: tl.constexpr, GATED: tl.constexpr):
    gate = 1.0
    if GATED:
        gate = sigmoid(tl.load(query + KEY))
    return gate


@triton.jit(do_not_specialize=["steps", "size"])
def _decode_backward(
    lengths, keys, source_lengths, score_weight, coverage_weight, attention, queries, coverage, d_scores,
    d_contexts, recurrent, values, query_weight, gates, cells, d_states, d_attention, d_weights, d_coverage,
    d_gates, d_queries, d_initial, steps, size, HIDDEN: tl.constexpr, VALUE: tl.constexpr, KEY: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr, BLOCK_VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr, GATED: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    STATE: tl.constexpr = HIDDEN + VALUE
    VERSIONS: tl.constexpr = 2 if GATED else 1
    QUERY: tl.constexpr = KEY + VERSIONS - 1
    row = tl.program_id(0).to(tl.int64)
    first, length = row * steps, tl.maximum(tl.minimum(tl.load(lengths + row), steps), 0).to(tl.int32)
    source_length = tl.minimum(tl.load(source_lengths + row), size).to(tl.int32)
    values += row * VERSIONS * size * VALUE
    keys += row * VERSIONS * size * KEY
    d_weights += row * size
    units = tl.arange(0, BLOCK_HIDDEN)

    d_hidden, d_cell = tl.zeros([BLOCK_HIDDEN], tl.float32), tl.zeros([BLOCK_HIDDEN], tl.float32)
    d_context = tl.zeros([BLOCK_VALUE], tl.float32)
    for back in range(length):
        step = first + length - 1 - back
        d_context += load_vector(d_states + step * STATE + HIDDEN, VALUE, BLOCK_VALUE)
        store_vector(d_contexts + step * VALUE, d_context, VALUE)
        gate = _editing_gate(queries + step * QUERY, KEY, GATED)
        # The coverage's gradient alternates between two buffers, so no thread reads what another is writing.
        d_later, d_covered = (
            d_coverage + (2 * row + back % 2) * size,
            d_coverage + (2 * row + 1 - back % 2) * size,
        )

        # Eq. 15: the gradient of the attention, and its mean under the attention.
        means, d_gate = tl.zeros([PLACES], tl.float32), tl.zeros([PLACES], tl.float32)
        for start in range(0, source_length, PLACES):
            places = start + tl.arange(0, PLACES)
            inside = places < source_length
            value_tile, value_change = edited(values, places, inside, gate, size, VALUE, BLOCK_VALUE, GATED)
            weights = tl.load(attention + step * size + places, inside, other=0.0)
            d_weight = tl.sum(value_tile * d_context[None, :], 1) + tl.load(
                d_attention + step * size + places, inside, other=0.0
            )
            if coverage_weight is not None:
                d_weight += tl.load(d_later + places, inside & (back > 0), other=0.0)
            tl.store(d_weights + places, d_weight, inside)
            means += weights * d_weight
            if GATED:
                d_gate += weights * tl.sum(value_change * d_context[None, :], 1)
        mean = tl.sum(means)
        tl.debug_barrier()

        # Eq. 14: through the softmax and the tanh to the query, the editing gate and the coverage.
        query, score_vector = (
            load_vector(queries + step * QUERY, KEY, BLOCK_KEY),
            load_vector(score_weight, KEY, BLOCK_KEY),
        )
        d_query = tl.zeros([PLACES, BLOCK_KEY], tl.float32)
        for start in range(0, source_length, PLACES):
            places = start + tl.arange(0, PLACES)
            inside = places < source_length
            key_tile, key_change = edited(keys, places, inside, gate, size, KEY, BLOCK_KEY, GATED)
            inner = activations(key_tile, query, coverage + step * size, coverage_weight, places, inside, KEY)
            d_score = tl.load(attention + step * size + places, inside, other=0.0)
            d_score *= tl.load(d_weights + places, inside, other=0.0) - mean
            tl.store(d_scores + step * size + places, d_score, inside)
            d_inner = d_score[:, None] * score_vector[None, :] * (1.0 - inner * inner)
            d_query += d_inner
            if GATED:
                d_gate += tl.sum(d_inner * key_change, 1)
            if coverage_weight is not None:
                d_now = tl.sum(d_inner * load_vector(coverage_weight, KEY, BLOCK_KEY)[None, :], 1)
                tl.store(
                    d_covered + places,
                    d_now + tl.load(d_later + places, inside & (back > 0), other=0.0),
                    inside,
                )
        store_vector(d_queries + step * QUERY, tl.sum(d_query, 0), KEY)
        if GATED:
            d_gate_logit = tl.sum(d_gate) * gate * (1.0 - gate)
            tl.store(d_queries + step * QUERY + KEY, d_gate_logit)
            d_hidden += d_gate_logit * load_vector(query_weight + KEY * HIDDEN, HIDDEN, BLOCK_HIDDEN)
        tl.debug_barrier()

        # Eq. 11: through the cell to the earlier state.
        d_hidden += load_vector(d_states + step * STATE, HIDDEN, BLOCK_HIDDEN)
        d_hidden += _vecmat(d_queries + step * QUERY, query_weight, HIDDEN, KEY, HIDDEN, BLOCK_HIDDEN)
        activated = load_gates(gates + step * 4 * HIDDEN + units, units < HIDDEN, HIDDEN)
        earlier_cell = tl.load(
            cells + (step - 1) * HIDDEN + units, (units < HIDDEN) & (step > first), other=0.0
        )
        d_activated, d_cell = lstm_cell_backward(activated, earlier_cell, d_hidden, d_cell)
        d_step = d_gates + step * 4 * HIDDEN
        store_gates(d_step + units, d_activated, units < HIDDEN, HIDDEN)
        tl.debug_barrier()
        d_hidden = _vecmat(d_step, recurrent, STATE, 4 * HIDDEN, HIDDEN, BLOCK_HIDDEN)
        d_context = _vecmat(d_step, recurrent + HIDDEN, STATE, 4 * HIDDEN, VALUE, BLOCK_VALUE)

    store_vector(d_initial + row * STATE, d_hidden, HIDDEN)
    store_vector(d_initial + row * STATE + HIDDEN, d_context, VALUE)
    zero_rows(d_gates, first + length, first + steps, 4 * HIDDEN)
    zero_rows(d_queries, first + length, first + steps, QUERY)


@triton.jit(do_not_specialize=["steps", "size"])
def _memory_gradients(
    lengths, keys, source_lengths, score_weight, coverage_weight, attention, queries, coverage, d_scores,
    d_contexts, d_values, d_keys, d_vectors, steps, size, VALUE: tl.constexpr, KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr, GATED: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    VERSIONS: tl.constexpr = 2 if GATED else 1
    QUERY: tl.constexpr = KEY + VERSIONS - 1
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * PLACES + tl.arange(0, PLACES)
    inside = places < tl.minimum(tl.load(source_lengths + row), size)
    aware, change = edited(
        keys + row * VERSIONS * size * KEY, places, inside, 0.0, size, KEY, BLOCK_KEY, GATED
    )
    score_vector = load_vector(score_weight, KEY, BLOCK_KEY)

    # "mixed" sums the gradient of eq. 13's result, and "plain" the part of it that the gate sends to h.
    d_mixed_keys, d_mixed_values = (
        tl.zeros([PLACES, BLOCK_KEY], tl.float32),
        tl.zeros([PLACES, BLOCK_VALUE], tl.float32),
    )
    d_plain_keys, d_plain_values = d_mixed_keys, d_mixed_values
    d_score_weight, d_coverage_weight = d_mixed_keys, d_mixed_keys
    for step in range(row * steps, row * steps + tl.minimum(tl.load(lengths + row), steps)):
        gate, query = (
            _editing_gate(queries + step * QUERY, KEY, GATED),
            load_vector(queries + step * QUERY, KEY, BLOCK_KEY),
        )
        inner = activations(
            aware + gate * change, query, coverage + step * size, coverage_weight, places, inside, KEY
        )
        d_score = tl.load(d_scores + step * size + places, inside, other=0.0)[:, None]
        d_inner = d_score * score_vector[None, :] * (1.0 - inner * inner)
        d_value = tl.load(attention + step * size + places, inside, other=0.0)[:, None]
        d_value *= load_vector(d_contexts + step * VALUE, VALUE, BLOCK_VALUE)[None, :]
        d_mixed_keys += d_inner
        d_mixed_values += d_value
        d_plain_keys += gate * d_inner
        d_plain_values += gate * d_value
        d_score_weight += d_score * inner
        if coverage_weight is not None:
            d_coverage_weight += (
                d_inner * tl.load(coverage + step * size + places, inside, other=0.0)[:, None]
            )

    plain, key_dims, value_dims = (
        row * VERSIONS * size + places,
        tl.arange(0, BLOCK_KEY),
        tl.arange(0, BLOCK_VALUE),
    )
    store_tile(d_keys, plain, places < size, key_dims, KEY, d_plain_keys)
    store_tile(d_values, plain, places < size, value_dims, VALUE, d_plain_values)
    if GATED:
        store_tile(d_keys, plain + size, places < size, key_dims, KEY, d_mixed_keys - d_plain_keys)
        store_tile(d_values, plain + size, places < size, value_dims, VALUE, d_mixed_values - d_plain_values)
    d_vectors += (row * tl.num_programs(1) + tl.program_id(1)) * 2 * KEY
    store_vector(d_vectors, tl.sum(d_score_weight, 0), KEY)
    store_vector(d_vectors + KEY, tl.sum(d_coverage_weight, 0), KEY)
