"""The decoder over a whole summary in one launch: a program runs one row to its own length."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, store_vector
from fastdims_kernels.decoder.attention import attend, decoder_sizes, matvec, zero_rows
from fastdims_kernels.lstm_cell import add_gates, load_gates, lstm_cell, store_gates


@launcher
def forward(
    inputs: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    *trace: Tensor,
) -> None:
    """`trace` is states, attention, gates, cells, queries and coverage, to be filled."""
    rows, steps, _ = inputs.shape
    spare = trace[1].new_empty(rows, values.shape[2])
    _decode[(rows,)](
        *(inputs, lengths, initial, recurrent, values, keys, source_lengths, query, query_bias, score),
        *(coverage_weight, *trace, spare, steps, values.shape[2]),
        **decoder_sizes(values, keys, query),
    )


@triton.jit(do_not_specialize=["steps", "size"])
def _decode(
    inputs, lengths, initial, recurrent, values, keys, source_lengths, query_weight, query_bias, score_weight,
    coverage_weight, states, attention, gates, cells, queries, coverage, last_coverage, steps, size,
    HIDDEN: tl.constexpr, VALUE: tl.constexpr, KEY: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr, GATED: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    STATE: tl.constexpr = HIDDEN + VALUE
    VERSIONS: tl.constexpr = 2 if GATED else 1
    QUERY: tl.constexpr = KEY + VERSIONS - 1
    row = tl.program_id(0).to(tl.int64)
    first = row * steps
    last = first + tl.maximum(tl.minimum(tl.load(lengths + row), steps), 0)
    source_length = tl.minimum(tl.load(source_lengths + row), size).to(tl.int32)
    if coverage_weight is not None:
        zero_rows(coverage, first, first + steps, size)
        tl.debug_barrier()

    units = tl.arange(0, BLOCK_HIDDEN)
    cell = tl.zeros([BLOCK_HIDDEN], tl.float32)
    earlier = initial + row * STATE
    for step in range(first, last):
        from_state = (
            matvec(recurrent, earlier, HIDDEN, STATE, BLOCK_HIDDEN),
            matvec(recurrent + HIDDEN * STATE, earlier, HIDDEN, STATE, BLOCK_HIDDEN),
            matvec(recurrent + 2 * HIDDEN * STATE, earlier, HIDDEN, STATE, BLOCK_HIDDEN),
            matvec(recurrent + 3 * HIDDEN * STATE, earlier, HIDDEN, STATE, BLOCK_HIDDEN),
        )
        from_word = load_gates(inputs + step * 4 * HIDDEN + units, units < HIDDEN, HIDDEN)
        hidden, cell, activated = lstm_cell(add_gates(from_state, from_word), cell)  # eq. 11
        earlier = states + step * STATE
        store_vector(earlier, hidden, HIDDEN)
        store_vector(cells + step * HIDDEN, cell, HIDDEN)
        store_gates(gates + step * 4 * HIDDEN + units, activated, units < HIDDEN, HIDDEN)
        tl.debug_barrier()
        next_coverage = last_coverage + row * size
        if step + 1 < last:
            next_coverage = coverage + (step + 1) * size
        attend(
            earlier, values + row * VERSIONS * size * VALUE, keys + row * VERSIONS * size * KEY,
            source_length, size, query_weight, query_bias, score_weight, coverage_weight,
            coverage + step * size, next_coverage, queries + step * QUERY, attention + step * size,
            HIDDEN, VALUE, KEY, BLOCK_HIDDEN, BLOCK_VALUE, BLOCK_KEY, GATED, PLACES,
        )  # fmt: skip

    zero_rows(states, last, first + steps, STATE)
    zero_rows(attention, last, first + steps, size)
    zero_rows(gates, last, first + steps, 4 * HIDDEN)
    zero_rows(cells, last, first + steps, HIDDEN)
    zero_rows(queries, last, first + steps, QUERY)
