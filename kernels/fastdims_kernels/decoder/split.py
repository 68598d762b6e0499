"""One decoder step spread over the GPU, in two launches, which training by step and the search share.

In the first, a program advances a few units of the LSTM for a tile of rows on tensor cores, and gives their
part of the query. In the second, a program attends to a split of an article for several beams, which read it
once; the last of an article's programs to finish merges the splits, always in the same order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import load_tile, maximum, sigmoid, store_tile, tanh
from fastdims_kernels.decoder.tiles import Sizes, edited, load_versions, values_of
from fastdims_kernels.lstm_cell import add_gates, lstm_cell
from fastdims_kernels.pointer.mixture import FLOOR, NEVER

UNITS = tl.constexpr(16)
"""Of the LSTM, for a program of the first launch."""
SPLIT = tl.constexpr(32)
"""Source positions, for a program of the second."""


class Parts(NamedTuple):
    """What the programs of a step hand to each other, for R rows. All but `arrivals` is fp32."""

    queries: Tensor  # [R, H / UNITS, A]
    gate_logits: Tensor  # [R, H / UNITS], of the editing gate
    scores: Tensor  # [R, S]
    maxima: Tensor  # [R, splits]
    totals: Tensor  # [R, splits], of exp(score - the split's maximum)
    contexts: Tensor  # [R, splits, M], under those same weights
    arrivals: Tensor  # [R]


def unit_tiles(sizes: Sizes) -> int:
    return triton.cdiv(sizes.hidden, UNITS.value)


def split_count(source: int) -> int:
    return max(1, triton.cdiv(source, SPLIT.value))


def empty_parts(like: Tensor, *, rows: int, source: int, sizes: Sizes) -> Parts:
    def new(*shape: int) -> Tensor:
        return like.new_empty(rows, *shape, dtype=torch.float32)

    return Parts(
        queries=new(unit_tiles(sizes), sizes.key),
        gate_logits=new(unit_tiles(sizes)),
        scores=new(source),
        maxima=new(split_count(source)),
        totals=new(split_count(source)),
        contexts=new(split_count(source), sizes.context),
        arrivals=like.new_empty(rows, dtype=torch.int32),
    )


@triton.jit
def zero_gates(ROWS: tl.constexpr):
    """Two tiles, each with two gates of a unit side by side: on tensor cores, a thread then has all four."""
    zeros = tl.zeros([ROWS, 2 * UNITS], tl.float32)
    return zeros, zeros


@triton.jit
def add_products(gates, table, rows, inside, weight, WIDTH: tl.constexpr, SIZES: tl.constexpr):
    """Adds `table[rows] @ weight.T` to `zero_gates`, for this program's units."""
    first_two, last_two = gates
    columns = tl.arange(0, 2 * UNITS)
    units = tl.program_id(1) * UNITS + columns // 2
    weight_rows, real = columns % 2 * SIZES.hidden + units, units < SIZES.hidden
    for start in range(0, WIDTH, SIZES.block_depth):
        depth = start + tl.arange(0, SIZES.block_depth)
        left = load_tile(table, rows, inside, depth, WIDTH)
        of_first = load_tile(weight, weight_rows, real, depth, WIDTH)
        of_last = load_tile(weight, 2 * SIZES.hidden + weight_rows, real, depth, WIDTH)
        first_two = tl.dot(left, tl.trans(of_first), first_two, input_precision=SIZES.precision)
        last_two = tl.dot(left, tl.trans(of_last), last_two, input_precision=SIZES.precision)
    return first_two, last_two


@triton.jit
def advance_units(gates, addends, cell, SIZES: tl.constexpr):
    """`lstm_cell` (eq. 11), of the result of `add_products` and one addend for each gate."""
    first_two, last_two = gates
    input_gate, forget_gate = tl.split(tl.reshape(first_two, [cell.shape[0], UNITS, 2]))
    candidate, output_gate = tl.split(tl.reshape(last_two, [cell.shape[0], UNITS, 2]))
    return lstm_cell(
        add_gates((input_gate, forget_gate, candidate, output_gate), addends), cell, SIZES.approximate
    )


@triton.jit
def store_query_parts(parts, weights, hidden, rows, inside, SIZES: tl.constexpr):
    """What this program's units add to the query and to the editing gate's logit. Resets `arrivals`."""
    units, is_first = tl.program_id(1) * UNITS + tl.arange(0, UNITS), tl.program_id(1) == 0
    slots, hidden = rows * tl.num_programs(1) + tl.program_id(1), hidden.to(weights.query.dtype.element_ty)
    if SIZES.versions == 2:
        gate_weight = tl.load(
            weights.query + SIZES.key * SIZES.hidden + units, units < SIZES.hidden, other=0.0
        )
        gate_bias = tl.load(weights.query_bias + SIZES.key, is_first, other=0.0).to(tl.float32)
    BLOCK_KEY: tl.constexpr = min(SIZES.block, 2 * SIZES.block_depth)
    for start in range(0, SIZES.key, BLOCK_KEY):
        columns = start + tl.arange(0, BLOCK_KEY)
        weight = load_tile(weights.query, columns, columns < SIZES.key, units, SIZES.hidden)
        bias = tl.load(weights.query_bias + columns, (columns < SIZES.key) & is_first, other=0.0)
        query = (
            tl.dot(hidden, tl.trans(weight), input_precision=SIZES.precision) + bias.to(tl.float32)[None, :]
        )
        store_tile(parts.queries, slots, inside, columns, SIZES.key, query)
    if SIZES.versions == 2:
        logits = tl.sum(hidden.to(tl.float32) * gate_weight.to(tl.float32)[None, :], 1)
        tl.store(parts.gate_logits + slots, logits + gate_bias, inside)
    tl.store(parts.arrivals + rows, 0, inside & is_first)


@triton.jit
def _summed_parts(table, rows, real, columns, WIDTH: tl.constexpr, SIZES: tl.constexpr):
    """Of `table` [R, H / UNITS, WIDTH], the sum over its second axis."""
    PARTS: tl.constexpr = (SIZES.hidden + UNITS - 1) // UNITS
    SOME: tl.constexpr = min(16, SIZES.block // UNITS)
    total = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for first in tl.range(0, PARTS, SOME, num_stages=1):
        some, wide = first + tl.arange(0, SOME)[:, None, None], columns[None, None, :]
        mask = (some < PARTS) & real[None, :, None] & (wide < WIDTH)
        total += tl.sum(
            tl.load(table + (rows[None, :, None] * PARTS + some) * WIDTH + wide, mask, other=0.0), 0
        )
    return total


@triton.jit
def attend_to_split(
    memory, weights, parts, coverage, queries, article, rows, real, length, source, SIZES: tl.constexpr
):
    """Fills this program's split of `parts`, for `rows` [beams] of which some are `real` (eq. 12-15).

    `coverage` points to each row's own, and so does `queries`, where they are to be saved.
    """
    split = tl.program_id(1)
    positions = split * SPLIT + tl.arange(0, SPLIT)
    inside = positions < length
    gate = tl.full(rows.shape, 1.0, tl.float32)
    if SIZES.versions == 2:
        gate_logit = tl.sum(_summed_parts(parts.gate_logits, rows, real, tl.arange(0, 1), 1, SIZES), 1)
        gate = sigmoid(gate_logit)  # eq. 12
        if queries is not None:
            tl.store(queries + SIZES.key, gate_logit, real & (split == 0))
    if weights.coverage is not None:
        covered = tl.load(coverage[:, None] + positions[None, :], real[:, None] & inside[None, :], other=0.0)

    BLOCK_VALUE: tl.constexpr = min(2 * SIZES.block, 2 * SIZES.block_depth)
    values, value_columns = values_of(memory), tl.arange(0, BLOCK_VALUE)
    scores = tl.zeros([rows.shape[0], SPLIT], tl.float32)
    BLOCK_KEY: tl.constexpr = min(SIZES.block, 16 * SIZES.vector * max(1, 2 // rows.shape[0]))
    for start in tl.static_range(0, SIZES.key, BLOCK_KEY):
        columns = start + tl.arange(0, BLOCK_KEY)
        mask = real[:, None] & (columns < SIZES.key)[None, :]
        query = _summed_parts(parts.queries, rows, real, columns, SIZES.key, SIZES)
        # The axes are the beam, the position and the key's column.
        wide = columns[None, None, :]
        score_weight = tl.load(weights.score + wide, wide < SIZES.key, other=0.0)
        if weights.coverage is not None:
            coverage_weight = tl.load(weights.coverage + wide, wide < SIZES.key, other=0.0)
        first = (
            memory.keys + (article * SIZES.versions * source + positions[None, :, None]) * SIZES.key + wide
        )
        plain = tl.load(first, inside[None, :, None] & (wide < SIZES.key), other=0.0)
        aware = plain
        if SIZES.versions == 2:
            aware = tl.load(first + source * SIZES.key, inside[None, :, None] & (wide < SIZES.key), other=0.0)
        if start + BLOCK_KEY >= SIZES.key:
            upcoming = load_versions(
                values, article, positions, inside, value_columns, source, SIZES.context, SIZES.versions
            )
        if queries is not None:
            tl.store(queries[:, None] + columns[None, :], query, mask & (split == 0))
        inner, _ = edited((plain, aware), gate[:, None, None], SIZES.versions)
        if weights.coverage is not None:
            inner += covered[:, :, None] * coverage_weight.to(tl.float32)
        scores += tl.sum(tanh(inner + query[:, None, :], SIZES.approximate) * score_weight.to(tl.float32), 2)

    scores = tl.where(inside[None, :], scores, NEVER)
    split_max = tl.maximum(tl.max(scores, 1), FLOOR)
    odds, slots = tl.exp(scores - split_max[:, None]), rows * tl.num_programs(1) + split
    store_tile(parts.scores, rows, real, positions, source, scores)
    tl.store(parts.maxima + slots, split_max, real)
    tl.store(parts.totals + slots, tl.sum(odds, 1), real)

    dtype: tl.constexpr = values_of(memory).dtype.element_ty
    on_plain, on_aware = (odds * gate[:, None]).to(dtype), (odds - odds * gate[:, None]).to(dtype)
    for start in tl.static_range(0, SIZES.context, BLOCK_VALUE):
        plain_values, aware_values = upcoming
        if start + BLOCK_VALUE < SIZES.context:
            later_columns = start + BLOCK_VALUE + value_columns
            upcoming = load_versions(
                values, article, positions, inside, later_columns, source, SIZES.context, SIZES.versions
            )
        if rows.shape[0] == 1:  # in fp32, since the gradient relies on the context matching the attention
            mixed, _ = edited((plain_values, aware_values), tl.sum(gate), SIZES.versions)
            context = tl.sum(tl.reshape(odds, [SPLIT, 1]) * mixed, 0, keep_dims=True)
        else:
            context = tl.dot(on_plain, plain_values, input_precision=SIZES.precision)
            if SIZES.versions == 2:
                context = tl.dot(on_aware, aware_values, context, input_precision=SIZES.precision)
        store_tile(parts.contexts, slots, real, start + value_columns, SIZES.context, context)


@triton.jit
def splits_in_use(length):
    """An empty article has one, which writes its zeros."""
    return tl.maximum(tl.cdiv(length, SPLIT), 1)


@triton.jit
def merge_splits(
    parts, states, exact_contexts, attention, coverage, next_coverage, keeps_coverage, rows, real, length,
    source, SIZES: tl.constexpr,
):  # fmt: skip
    """Stores the context, the attention and the next coverage, given a pointer for each row to each."""
    BLOCK: tl.constexpr = min(2 * SIZES.block, 1024 // rows.shape[0])
    SOME: tl.constexpr = 16 // rows.shape[0]
    splits = splits_in_use(length)
    for start in tl.static_range(0, SIZES.context, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        row_max, total = (
            tl.full([rows.shape[0], 1], FLOOR, tl.float32),
            tl.zeros([rows.shape[0], 1], tl.float32),
        )
        context = tl.zeros([rows.shape[0], BLOCK], tl.float32)
        for first in tl.range(
            0, splits, SOME, num_stages=1
        ):  # the axes are the split, the beam and the column
            some = first + tl.arange(0, SOME)[:, None, None]
            slots, used = (
                rows[None, :, None] * tl.num_programs(1) + some,
                real[None, :, None] & (some < splits),
            )
            maxima = tl.load(parts.maxima + slots, used, other=FLOOR, cache_modifier=".cg")
            totals = tl.load(parts.totals + slots, used, other=0.0, cache_modifier=".cg")
            contexts = parts.contexts + slots * SIZES.context + columns[None, :, :]
            contexts = tl.load(
                contexts, used & (columns < SIZES.context)[None, :, :], other=0.0, cache_modifier=".cg"
            )
            new_max = tl.maximum(row_max, tl.max(maxima, 0))
            decay, shares = tl.exp(row_max - new_max), tl.exp(maxima - new_max[None, :, :])
            total = total * decay + tl.sum(shares * totals, 0)
            context = context * decay + tl.sum(shares * contexts, 0)
            row_max = new_max
        scale = 1.0 / maximum(total, 1.0)  # the total is 0 for an empty article, and otherwise at least 1
        mask = real[:, None] & (columns < SIZES.context)
        tl.store(states[:, None] + SIZES.hidden + columns, context * scale, mask)
        if exact_contexts is not None:
            tl.store(exact_contexts[:, None] + columns, context * scale, mask)

    for begin in tl.range(0, source, 512 // rows.shape[0], num_stages=1):
        positions = begin + tl.arange(0, 512 // rows.shape[0])[None, :]
        inside, stored = real[:, None] & (positions < length), real[:, None] & (positions < source)
        scores = tl.load(
            parts.scores + rows[:, None] * source + positions, inside, other=NEVER, cache_modifier=".cg"
        )
        weights = tl.exp(scores - row_max) * scale  # eq. 14
        if next_coverage is not None:
            covered = tl.load(coverage[:, None] + positions, inside, other=0.0) + weights
            tl.store(next_coverage[:, None] + positions, covered, stored & keeps_coverage)
        tl.store(attention[:, None] + positions, weights, stored)
        tl.debug_barrier()  # only so that ptxas does not unroll a loop that mostly runs once
