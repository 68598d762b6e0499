"""One decoder step of the search: the two launches of `split`, of which the second ends with the readout."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, launcher, load_tile, sigmoid, store_tile, tanh, tile_size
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
from fastdims_kernels.decoder.tiles import clamped_length, constants, is_last_to_arrive, sizes_of
from fastdims_kernels.lstm_cell import load_gates

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import AttentionWeights, Carried, Memory, Step, StepWeights

_BLOCK_ROWS = 16
_MOST_BEAMS = 4  # for one program


@launcher
def advance(
    *,
    words: Tensor,
    parents: Tensor,
    carried: "Carried",
    memory: "Memory",
    attention: "AttentionWeights",
    weights: "StepWeights",
    step: "Step",
    unknown: int,
    sigmoid_readout: bool,
) -> None:
    """Fill `step`."""
    (articles, beams, source), sizes = step.attention.shape, sizes_of(memory, attention)
    (vocabulary, embedding), output = weights.embedding.shape, len(weights.readout)
    shared = {
        "words": words,
        "parents": parents,
        "carried": carried,
        "attention": attention,
        "weights": weights,
        "step": step,
        "parts": empty_parts(words, rows=articles * beams, source=source, sizes=sizes),
        "vocabulary": vocabulary,
        "unknown": unknown,
        "SIZES": constants(sizes),
        "EMBEDDING": embedding,
    }
    _advance_beams[triton.cdiv(articles * beams, _BLOCK_ROWS), unit_tiles(sizes)](
        **shared, total_rows=articles * beams, BLOCK_M=_BLOCK_ROWS, maxnreg=ALL_REGISTERS
    )
    block_beams = min(triton.next_power_of_2(beams), _MOST_BEAMS)
    _attend_and_read[articles * triton.cdiv(beams, block_beams), split_count(source)](
        **shared, memory=memory, source=source, BEAMS=beams, BLOCK_BEAMS=block_beams, OUTPUT=output,
        BLOCK_OUTPUT=tile_size(output, 128), SIGMOID=sigmoid_readout,
        num_warps=8, maxnreg=128,  # so that two programs share a multiprocessor
    )  # fmt: skip


@triton.jit
def _known_words(words, rows, inside, vocabulary, unknown):
    ids = tl.load(words + rows, inside, other=0)
    return tl.where(ids < vocabulary, ids, unknown)


@triton.jit(do_not_specialize=["vocabulary", "unknown", "total_rows"])
def _advance_beams(
    words, parents, carried, attention, weights, step, parts, vocabulary, unknown, total_rows,
    SIZES: tl.constexpr, EMBEDDING: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    units, inside = tl.program_id(1) * UNITS + tl.arange(0, UNITS), rows < total_rows
    ids = _known_words(words, rows, inside, vocabulary, unknown)
    earlier = tl.load(parents + rows, inside, other=0)
    bias = load_gates(weights.inputs_bias + units[None, :], (units < SIZES.hidden)[None, :], SIZES.hidden)
    cell = load_tile(carried.cell, earlier, inside, units, SIZES.hidden)
    gates = add_products(
        zero_gates(BLOCK_M), weights.embedding, ids, inside, weights.inputs, EMBEDDING, SIZES
    )
    gates = add_products(gates, carried.state, earlier, inside, weights.recurrent, SIZES.state, SIZES)
    hidden, cell, _ = advance_units(gates, bias, cell, SIZES)
    store_query_parts(parts, attention, hidden, rows, inside, SIZES)
    store_tile(step.cell, rows, inside, units, SIZES.hidden, cell)
    mask = inside[:, None] & (units < SIZES.hidden)[None, :]
    tl.store(step.state + rows[:, None] * SIZES.state + units[None, :], hidden, mask)


@triton.jit
def _row_products(table, rows, real, vector, WIDTH: tl.constexpr):
    """`table[rows] @ vector`, before its sum over the second axis."""
    products = tl.zeros([rows.shape[0], 512], tl.float32)
    for start in tl.static_range(0, WIDTH, 512):
        columns = start + tl.arange(0, 512)
        part = tl.load(vector + columns[None, :], (columns < WIDTH)[None, :] & real[:, None], other=0.0)
        products += load_tile(table, rows, real, columns, WIDTH).to(tl.float32) * part.to(tl.float32)
    return products


@triton.jit(do_not_specialize=["vocabulary", "unknown", "source"])
def _attend_and_read(
    words, parents, carried, memory, attention, weights, step, parts, vocabulary, unknown, source,
    SIZES: tl.constexpr, EMBEDDING: tl.constexpr, BEAMS: tl.constexpr, BLOCK_BEAMS: tl.constexpr,
    OUTPUT: tl.constexpr, BLOCK_OUTPUT: tl.constexpr, SIGMOID: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (BEAMS + BLOCK_BEAMS - 1) // BLOCK_BEAMS
    article, first_beam = tl.program_id(0).to(tl.int64) // GROUPS, tl.program_id(0) % GROUPS * BLOCK_BEAMS
    beams = first_beam + tl.arange(0, BLOCK_BEAMS)
    rows, real = article * BEAMS + beams, beams < BEAMS
    coverage = carried.coverage + tl.load(parents + rows, real, other=0) * source
    ids = _known_words(words, rows, real, vocabulary, unknown)
    length = clamped_length(memory.lengths, article, source)
    if tl.program_id(1) >= splits_in_use(length):
        return
    attend_to_split(memory, attention, parts, coverage, None, article, rows, real, length, source, SIZES)
    if not is_last_to_arrive(parts.arrivals + article * BEAMS + first_beam, splits_in_use(length)):
        return
    next_coverage = None if attention.coverage is None else step.coverage + rows * source
    merge_splits(
        parts, step.state + rows * SIZES.state, None, step.attention + rows * source, coverage,
        next_coverage, True, rows, real, length, source, SIZES,
    )  # fmt: skip
    tl.debug_barrier()  # the context is stored

    gate_terms = _row_products(step.state, rows, real, weights.gate, SIZES.state)
    gate_terms += _row_products(weights.embedding, ids, real, weights.gate + SIZES.state, EMBEDDING)
    gate_bias = tl.load(weights.gate_bias).to(tl.float32)
    for first in range(0, OUTPUT, BLOCK_OUTPUT):
        outputs = first + tl.arange(0, BLOCK_OUTPUT)
        bias = tl.load(weights.readout_bias + outputs, outputs < OUTPUT, other=0.0).to(tl.float32)
        readout = tl.zeros([BLOCK_BEAMS, BLOCK_OUTPUT], tl.float32)
        for start in range(0, SIZES.state, SIZES.block_depth):
            depth = start + tl.arange(0, SIZES.block_depth)
            state = load_tile(step.state, rows, real, depth, SIZES.state)
            weight = load_tile(weights.readout, outputs, outputs < OUTPUT, depth, SIZES.state)
            readout = tl.dot(state, tl.trans(weight), readout, input_precision=SIZES.precision)
        readout += bias[None, :]
        hidden = sigmoid(readout, SIZES.approximate) if SIGMOID else tanh(readout, SIZES.approximate)
        store_tile(step.hidden, rows, real, outputs, OUTPUT, hidden)  # eq. 16
    tl.store(step.gate_logit + rows, tl.sum(gate_terms, 1) + gate_bias, real)
