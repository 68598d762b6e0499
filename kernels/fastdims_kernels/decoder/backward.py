"""What both designs share of the decoder's gradient: a row's step backwards, and the sums over steps."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    load_tile,
    load_vector,
    sigmoid,
    store_tile,
    store_vector,
    tanh,
)
from fastdims_kernels.decoder.tiles import (
    attention_vectors,
    clamped_length,
    constants,
    edited,
    load_versions,
    sizes_of,
    sum_own_rows,
)
from fastdims_kernels.lstm_cell import load_gates
from fastdims_kernels.products import Product, products

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import DecoderInputs, Gradients, Trace

_BLOCK_SOURCE = 16


class Workspace(NamedTuple):
    """In fp32. Only what lies within a row's lengths is written."""

    d_states: Tensor  # [B, T, H + M], with what later steps add
    d_scores: Tensor  # [B, T, S]
    d_coverage: Tensor  # [B, 2, S]: steps take turns, so that none writes what it reads


def empty_workspace(trace: "Trace") -> Workspace:
    rows, _, source = trace.attention.shape
    return Workspace(
        d_states=trace.attention.new_empty(trace.states.shape),
        d_scores=torch.empty_like(trace.attention),
        d_coverage=trace.attention.new_empty(rows, 2, source),
    )


def finish_gradients(
    inputs: "DecoderInputs", trace: "Trace", workspace: Workspace, gradients: "Gradients"
) -> "Gradients":
    """After the recurrence: sums what the steps owe to the keys, the values and the attention's vectors."""
    (rows, steps, source), sizes = trace.attention.shape, sizes_of(inputs.memory, inputs.weights)
    tiles = triton.cdiv(source, _BLOCK_SOURCE)
    score_parts, coverage_parts = (trace.attention.new_empty(rows * tiles, sizes.key) for _ in range(2))
    _memory_gradients[rows, tiles](
        inputs=inputs, trace=trace, workspace=workspace, d_keys=gradients.keys, d_values=gradients.values,
        score_parts=score_parts, coverage_parts=coverage_parts, steps=steps, source=source,
        SIZES=constants(sizes), BLOCK_SOURCE=_BLOCK_SOURCE, num_stages=1, maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    dtype = gradients.score.dtype
    score, coverage = products(Product(score_parts.T, sums=dtype), Product(coverage_parts.T, sums=dtype))
    return gradients._replace(score=score.sums, coverage=coverage.sums)


class StepView(NamedTuple):
    """In a kernel: pointers to one row's vectors over the source, at one step."""

    attention: Any
    coverage: Any
    d_attention: Any
    d_scores: Any
    d_coverage: Any  # before the step
    d_later_coverage: Any
    has_later: Any


@triton.jit
def step_view(trace, d_attention, workspace, row, step, has_later, source):
    """`step` counts over all rows."""
    return StepView(
        trace.attention + step * source,
        trace.coverage + step * source,
        d_attention + step * source,
        workspace.d_scores + step * source,
        workspace.d_coverage + (2 * row + step % 2) * source,
        workspace.d_coverage + (2 * row + 1 - step % 2) * source,
        has_later,
    )


@triton.jit
def attention_terms(weights, trace, step, SIZES: tl.constexpr):
    """A step's query and editing gate, and the `attention_vectors`."""
    queries, gate = trace.queries + step * SIZES.query, 1.0
    query = load_vector(queries, SIZES.key, SIZES.block)
    score_weight, coverage_weight = attention_vectors(weights, SIZES)
    if SIZES.versions == 2:
        gate = sigmoid(tl.load(queries + SIZES.key))
    return query, gate, score_weight, coverage_weight


@triton.jit
def _load_attention(view, weights, positions, length):
    """The attention, its own gradient, and that of the coverage after it."""
    attention = tl.load(view.attention + positions, positions < length, other=0.0)
    d_own = tl.load(view.d_attention + positions, positions < length, other=0.0)
    d_later = tl.zeros_like(d_own)
    if weights.coverage is not None:
        d_later = tl.load(view.d_later_coverage + positions, (positions < length) & view.has_later, other=0.0)
    return attention, d_own, d_later


@triton.jit
def direct_means(view, weights, length):
    """Partial sums for `softmax_mean`."""
    means = tl.zeros([512], tl.float32)
    for start in range(0, length, 512):
        attention, d_own, d_later = _load_attention(view, weights, start + tl.arange(0, 512), length)
        means += attention * (d_own + d_later)
        tl.debug_barrier()  # only so that ptxas does not unroll a loop that mostly runs once
    return means


@triton.jit
def softmax_mean(means, context, d_context):
    """The mean of the attention's gradient under the attention.

    As in flash attention, the part that comes through the context is context . d_context, so no pass over
    the values has to find it. That difference cancels, so the context is the one saved in fp32.
    """
    low, high = context
    d_low, d_high = d_context
    return tl.sum(means) + tl.sum(low * d_low + high * d_high)


@triton.jit
def load_positions(view, weights, start, length, SIZES: tl.constexpr):
    """What `tile_backward` needs of each position."""
    positions = start + tl.arange(0, SIZES.block_source)[:, None]
    attention, d_own, d_later = _load_attention(view, weights, positions, length)
    covered = tl.zeros_like(attention)
    if weights.coverage is not None:
        covered = tl.load(view.coverage + positions, positions < length, other=0.0)
    return attention, d_own, d_later, covered


@triton.jit
def tile_backward(
    sums, tile, saved, view, weights, terms, d_context, mean, start, length, SIZES: tl.constexpr
):
    """Eq. 13-15 backwards for a `load_source_tile`. Stores the gradients of its scores and coverage.

    Adds to `sums`, the partial sums for `query_gradients`.
    """
    query_sums, gate_sums = sums
    keys, low_values, high_values = tile
    attention, d_own, d_later, covered = saved
    query, gate, score_weight, coverage_weight = terms
    d_low, d_high = d_context
    low, low_slope = edited(low_values, gate, SIZES.versions)
    high, high_slope = edited(high_values, gate, SIZES.versions)
    through_context = tl.sum(low * d_low[None, :] + high * d_high[None, :], 1, keep_dims=True)
    d_scores = attention * (d_own + d_later + through_context - mean)
    if SIZES.versions == 2:
        gate_sums += sum_own_rows(attention * low_slope, SIZES) * d_low[None, :]
        gate_sums += sum_own_rows(attention * high_slope, SIZES) * d_high[None, :]
    inner, key_slope = edited(keys, gate, SIZES.versions)
    activations = tanh(inner + query[None, :] + covered * coverage_weight[None, :], SIZES.approximate)
    slope = 1.0 - activations * activations
    query_sums += sum_own_rows(d_scores * slope, SIZES)
    if SIZES.versions == 2:
        gate_sums += sum_own_rows(d_scores * slope * key_slope, SIZES) * score_weight[None, :]
    positions = start + tl.arange(0, SIZES.block_source)[:, None]
    if weights.coverage is not None:
        to_coverage = tl.sum(slope * (score_weight * coverage_weight)[None, :], 1, keep_dims=True)
        tl.store(view.d_coverage + positions, d_later + d_scores * to_coverage, positions < length)
    tl.store(view.d_scores + positions, d_scores, positions < length)
    return query_sums, gate_sums


@triton.jit
def query_gradients(sums, terms):
    """Those of the query and of the editing gate's logit (eq. 12)."""
    query_sums, gate_sums = sums
    _query, gate, score_weight, _coverage_weight = terms
    return tl.sum(query_sums, 0) * score_weight, tl.sum(tl.sum(gate_sums, 1)) * gate * (1.0 - gate)


@triton.jit
def store_query_gradients(gradients, d_query, d_gate_logit, step, SIZES: tl.constexpr):
    store_vector(gradients.queries + step * SIZES.query, d_query, SIZES.key)
    if SIZES.versions == 2:
        tl.store(gradients.queries + step * SIZES.query + SIZES.key, d_gate_logit)


@triton.jit
def load_cell(weights, trace, step, has_earlier, SIZES: tl.constexpr):
    """A step's activated gates, the cell before it, and the editing gate's weights or zeros."""
    units = tl.arange(0, SIZES.block)
    real, gate_weight = units < SIZES.hidden, tl.zeros([SIZES.block], tl.float32)
    gates = load_gates(trace.gates + step * 4 * SIZES.hidden + units, real, SIZES.hidden)
    earlier_cell = tl.load(trace.cells + (step - 1) * SIZES.hidden + units, real & has_earlier, other=0.0)
    if SIZES.versions == 2:
        gate_weight = load_vector(weights.query + SIZES.key * SIZES.hidden, SIZES.hidden, SIZES.block)
    return gates, earlier_cell, gate_weight


@triton.jit
def _load_step(
    trace, workspace, step, last, positions, inside, columns, source, COVERED, SIZES: tl.constexpr
):
    """What `_key_gradients` needs of a step: its query, gate logit, scores' gradient and coverage."""
    taken, queries = step < last, trace.queries + step * SIZES.query
    query = tl.load(queries + columns[None, :], taken & (columns < SIZES.key)[None, :], other=0.0)
    gate_logit = tl.load(queries + SIZES.query - 1, taken, other=0.0)
    offsets, mask = step * source + positions[:, None], taken & inside[:, None]
    d_scores = tl.load(workspace.d_scores + offsets, mask, other=0.0)
    covered = d_scores
    if COVERED:
        covered = tl.load(trace.coverage + offsets, mask, other=0.0)
    return query, gate_logit, d_scores, covered


@triton.jit
def _store_versions(table, row, positions, columns, source, d_plain, d_mixed, WIDTH, VERSIONS: tl.constexpr):
    """`d_mixed` is the gradient of eq. 13's result, and `d_plain` the part that the gate sends to h."""
    table += row * VERSIONS * source * WIDTH
    if VERSIONS == 2:
        store_tile(table, positions, positions < source, columns, WIDTH, d_plain)
        store_tile(table + source * WIDTH, positions, positions < source, columns, WIDTH, d_mixed - d_plain)
    else:
        store_tile(table, positions, positions < source, columns, WIDTH, d_mixed)


@triton.jit(do_not_specialize=["steps", "source"])
def _memory_gradients(
    inputs, trace, workspace, d_keys, d_values, score_parts, coverage_parts, steps, source,
    SIZES: tl.constexpr, BLOCK_SOURCE: tl.constexpr,
):  # fmt: skip
    """A program has a tile of one article, and sums over its steps."""
    weights = inputs.weights
    COVERED: tl.constexpr = weights.coverage is not None
    row, begin = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_SOURCE
    positions, length = begin + tl.arange(0, BLOCK_SOURCE), clamped_length(inputs.memory.lengths, row, source)
    inside, first = positions < length, row * steps
    last = first + tl.where(begin < length, clamped_length(inputs.lengths, row, steps), 0)
    part = (row * tl.num_programs(1) + tl.program_id(1)) * SIZES.key

    BLOCK_KEY: tl.constexpr = min(SIZES.block, 128)
    for start in range(0, SIZES.key, BLOCK_KEY):
        columns = start + tl.arange(0, BLOCK_KEY)
        real = columns < SIZES.key
        keys = load_versions(
            inputs.memory.keys, row, positions, inside, columns, source, SIZES.key, SIZES.versions
        )
        if COVERED:
            coverage_weight = tl.load(weights.coverage + columns, real, other=0.0).to(tl.float32)
        d_mixed = tl.zeros([BLOCK_SOURCE, BLOCK_KEY], tl.float32)
        d_plain, d_score_weight, d_coverage_weight = d_mixed, d_mixed, d_mixed
        upcoming = _load_step(
            trace, workspace, first, last, positions, inside, columns, source, COVERED, SIZES
        )
        for step in range(first, last):
            query, gate_logit, d_scores, covered = upcoming
            upcoming = _load_step(
                trace, workspace, step + 1, last, positions, inside, columns, source, COVERED, SIZES
            )
            gate = sigmoid(gate_logit)
            inner, _ = edited(keys, gate, SIZES.versions)
            if COVERED:
                inner += covered * coverage_weight[None, :]
            activations = tanh(inner + query, SIZES.approximate)
            d_inner = d_scores * (1.0 - activations * activations)
            d_mixed += d_inner
            d_plain += gate * d_inner
            d_score_weight += d_scores * activations
            if COVERED:
                d_coverage_weight += covered * d_inner
        scale = tl.load(weights.score + columns, real, other=0.0).to(tl.float32)[None, :]
        _store_versions(
            d_keys, row, positions, columns, source, d_plain * scale, d_mixed * scale, SIZES.key,
            SIZES.versions,
        )  # fmt: skip
        tl.store(score_parts + part + columns, tl.sum(d_score_weight, 0), real)
        tl.store(coverage_parts + part + columns, tl.sum(d_coverage_weight * scale, 0), real)

    dtype: tl.constexpr = d_values.dtype.element_ty
    BLOCK_VALUE: tl.constexpr = min(SIZES.block, 128)
    for start in range(0, SIZES.context, BLOCK_VALUE):
        value_columns = start + tl.arange(0, BLOCK_VALUE)
        d_mixed_values = tl.zeros([BLOCK_SOURCE, BLOCK_VALUE], tl.float32)
        d_plain_values = d_mixed_values
        for first_step in range(first, last, 16):
            some = first_step + tl.arange(0, 16)
            taken = some < last
            attention = tl.load(
                trace.attention + some[None, :] * source + positions[:, None],
                taken[None, :] & inside[:, None],
                other=0.0,
            )
            d_contexts = load_tile(workspace.d_states, some, taken, SIZES.hidden + value_columns, SIZES.state)
            d_contexts = d_contexts.to(dtype)
            d_mixed_values = tl.dot(
                attention.to(dtype), d_contexts, d_mixed_values, input_precision=SIZES.precision
            )
            if SIZES.versions == 2:
                gates = sigmoid(tl.load(trace.queries + some * SIZES.query + SIZES.key, taken, other=0.0))
                gated = (attention * gates[None, :]).to(dtype)
                d_plain_values = tl.dot(gated, d_contexts, d_plain_values, input_precision=SIZES.precision)
        _store_versions(
            d_values, row, positions, value_columns, source, d_plain_values, d_mixed_values, SIZES.context,
            SIZES.versions,
        )  # fmt: skip
