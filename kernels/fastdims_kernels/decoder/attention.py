"""The decoder's gated additive attention for one row (eq. 12-15), which training and search share.

A program holds one row, so its products are matrix-vector ones that stream the weights from the L2 cache.
Vectors pass between phases through memory, behind a barrier.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    inner_product,
    load_tile,
    load_vector,
    sigmoid,
    store_vector,
    tanh,
    tile_size,
)

TILE = tl.constexpr(8192)
"""The elements of a tile of weights or memory: 32 for each thread of 8 warps."""


def decoder_sizes(values: Tensor, keys: Tensor, query: Tensor) -> dict[str, Any]:
    sizes = {"HIDDEN": query.shape[1], "VALUE": values.shape[3], "KEY": keys.shape[3]}
    blocks = {f"BLOCK_{name}": tile_size(size) for name, size in sizes.items()}
    places = max(1, min(64, TILE.value // max(blocks["BLOCK_VALUE"], blocks["BLOCK_KEY"])))
    return sizes | blocks | {"GATED": values.shape[1] == 2, "PLACES": places, "num_warps": 8, "num_stages": 1}


@triton.jit
def zero_rows(matrix, first, last, width):
    for start in range(first * width, last * width, 1024):
        places = start + tl.arange(0, 1024)
        tl.store(matrix + places, 0.0, places < last * width)


@triton.jit
def matvec(matrix, vector, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    STEP: tl.constexpr = max(TILE // BLOCK_ROWS, 1)
    rows = tl.arange(0, BLOCK_ROWS)
    products = tl.zeros([BLOCK_ROWS, STEP], tl.float32)
    for start in tl.range(0, COLUMNS, STEP, loop_unroll_factor=2):
        columns = start + tl.arange(0, STEP)
        part = tl.load(vector + columns, columns < COLUMNS, other=0.0).to(tl.float32)
        products += load_tile(matrix, rows, rows < ROWS, columns, COLUMNS).to(tl.float32) * part[None, :]
    return tl.sum(products, 1)


@triton.jit
def edited(memory, places, inside, gate, size, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr):
    """Rows of gate * h + (1 - gate) * h' (eq. 13), and of its slope h - h'. `memory` is [G, size, WIDTH]."""
    plain = load_tile(memory, places, inside, tl.arange(0, BLOCK), WIDTH).to(tl.float32)
    mixed, change = plain, tl.zeros_like(plain)
    if GATED:
        aware = load_tile(memory, size + places, inside, tl.arange(0, BLOCK), WIDTH).to(tl.float32)
        change = plain - aware
        mixed = aware + gate * change
    return mixed, change


@triton.jit
def activations(keys, query, coverage, coverage_weight, places, inside, KEY: tl.constexpr):
    """The tanh inside F_a, for a tile of keys."""
    inner = keys + query[None, :]
    if coverage_weight is not None:
        covered = tl.load(coverage + places, inside, other=0.0)
        inner += covered[:, None] * load_vector(coverage_weight, KEY, query.shape[0])[None, :]
    return tanh(inner)


@triton.jit
def attend(
    state, values, keys, length, size, query_weight, query_bias, score_weight, coverage_weight,
    coverage, next_coverage, queries, attention,
    HIDDEN: tl.constexpr, VALUE: tl.constexpr, KEY: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr, GATED: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    """From the hidden state at `state`, writes the context after it, and attention, coverage and queries."""
    query = matvec(query_weight, state, KEY, HIDDEN, BLOCK_KEY) + load_vector(query_bias, KEY, BLOCK_KEY)
    gate = 1.0
    if GATED:
        gate_logit = inner_product(query_weight + KEY * HIDDEN, state, HIDDEN, BLOCK_HIDDEN)
        gate_logit += tl.load(query_bias + KEY).to(tl.float32)
        gate = sigmoid(gate_logit)  # eq. 12
        if queries is not None:
            tl.store(queries + KEY, gate_logit)
    if queries is not None:
        store_vector(queries, query, KEY)

    score_vector = load_vector(score_weight, KEY, BLOCK_KEY)
    peak, total = -1e38, 0.0
    context = tl.zeros([BLOCK_VALUE], tl.float32)
    for start in range(0, length, PLACES):
        places = start + tl.arange(0, PLACES)
        inside = places < length
        key_tile, _ = edited(keys, places, inside, gate, size, KEY, BLOCK_KEY, GATED)
        value_tile, _ = edited(values, places, inside, gate, size, VALUE, BLOCK_VALUE, GATED)
        inner = activations(key_tile, query, coverage, coverage_weight, places, inside, KEY)
        scores = tl.where(inside, tl.sum(inner * score_vector[None, :], 1), float("-inf"))
        tl.store(attention + places, scores, inside)
        higher = tl.maximum(peak, tl.max(scores))
        decay, odds = tl.exp(peak - higher), tl.exp(scores - higher)
        total = total * decay + tl.sum(odds)
        context = context * decay + tl.sum(odds[:, None] * value_tile, 0)
        peak = higher
    total = tl.maximum(total, 1.0)  # 0 for an empty article, and otherwise at least 1
    store_vector(state + HIDDEN, context / total, VALUE)  # eq. 15
    tl.debug_barrier()

    for start in range(0, size, 256):
        everywhere = start + tl.arange(0, 256)
        weights = (
            tl.exp(tl.load(attention + everywhere, everywhere < length, other=float("-inf")) - peak) / total
        )
        tl.debug_barrier()  # every thread that holds a score has read it
        tl.store(attention + everywhere, weights, everywhere < size)  # eq. 14
        if coverage_weight is not None:
            covered = tl.load(coverage + everywhere, everywhere < size) + weights
            tl.store(next_coverage + everywhere, covered, everywhere < size)
    tl.debug_barrier()
