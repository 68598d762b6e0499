"""The decoder's sizes, and the tiles that its kernels have in common."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl

from fastdims_kernels.common import dot_precision, load_tile, load_vector, store_vector, tile_size

if TYPE_CHECKING:
    from fastdims.ops.decoder.bundles import AttentionWeights, Memory

ROW_WARPS = 8
"""Of a program that holds whole rows of keys and values in registers."""

_ONE_LOAD_BYTES = 16 * 32 * ROW_WARPS  # when each thread of such a program loads one vector


@dataclass(frozen=True)
class Sizes:
    """What is fixed when a kernel is compiled."""

    hidden: int
    context: int  # the width of a value; on a `tl.constexpr`, the name `value` is taken
    key: int
    state: int  # hidden + context
    query: int  # key, and one more with the editing gate
    versions: int
    block: int  # a power of two that holds the hidden state, a key, and half of a value
    block_source: int  # positions whose whole keys and values fit in registers
    block_depth: int  # of a step of a matrix product
    vector: int  # elements that a thread loads at once
    one_load: int  # elements that `ROW_WARPS` warps load at once
    approximate: bool  # the tanh; in fp16 its error would outweigh the rounding
    precision: str


def sizes_of(memory: "Memory", weights: "AttentionWeights") -> Sizes:
    (_, versions, _, value), key, (query, hidden) = (
        memory.values.shape,
        memory.keys.shape[3],
        weights.query.shape,
    )
    element = memory.values.element_size()
    one_load, block = _ONE_LOAD_BYTES // element, tile_size(max(64, hidden, key, triton.cdiv(value, 2)))
    return Sizes(
        hidden=hidden,
        context=value,
        key=key,
        state=hidden + value,
        query=query,
        versions=versions,
        block=block,
        block_source=max(1, min(64, 4 * one_load // block)),
        block_depth=128 if element == 2 else 32,
        vector=16 // element,
        one_load=one_load,
        approximate=memory.values.dtype == torch.bfloat16,
        precision=dot_precision(memory.values),
    )


def constants(sizes: Any) -> Any:
    """A dataclass for a `tl.constexpr` parameter. Triton 3.6's compiler needs each field wrapped too."""
    if triton.knobs.runtime.interpret:
        return sizes
    return replace(sizes, **{name: tl.constexpr(size) for name, size in vars(sizes).items()})


@triton.jit
def clamped_length(lengths, row, longest):
    return tl.maximum(tl.minimum(tl.load(lengths + row), longest), 0).to(tl.int32)


@triton.jit
def zero_rows(matrix, first, last, width):
    for start in range(first * width, last * width, 1024):
        offsets = start + tl.arange(0, 1024)
        tl.store(matrix + offsets, 0.0, offsets < last * width)


@triton.jit
def values_of(memory):
    """In a kernel, `memory.values` would be Triton's own list of the tuple's items."""
    values, _keys, _lengths = memory
    return values


@triton.jit
def load_versions(
    table, article, positions, inside, columns, source, WIDTH: tl.constexpr, VERSIONS: tl.constexpr
):
    """A tile of the plain and the video-aware version of `table` [B, G, S, WIDTH]; with G = 1, the same."""
    table += article * VERSIONS * source * WIDTH
    plain = load_tile(table, positions, inside, columns, WIDTH)
    aware = plain
    if VERSIONS == 2:
        aware = load_tile(table + source * WIDTH, positions, inside, columns, WIDTH)
    return plain, aware


@triton.jit
def load_source_tile(memory, article, start, length, source, SIZES: tl.constexpr):
    """`load_versions` of the keys, and of the low and the high half of the values.

    All three have one shape, so that a thread holds the same positions of each.
    """
    positions, columns = start + tl.arange(0, SIZES.block_source), tl.arange(0, SIZES.block)
    inside, values = positions < length, values_of(memory)
    high_columns = SIZES.block + columns
    low = load_versions(values, article, positions, inside, columns, source, SIZES.context, SIZES.versions)
    high = load_versions(
        values, article, positions, inside, high_columns, source, SIZES.context, SIZES.versions
    )
    keys = load_versions(memory.keys, article, positions, inside, columns, source, SIZES.key, SIZES.versions)
    return keys, low, high


@triton.jit
def load_halves(vector, SIZES: tl.constexpr):
    """Of a vector as wide as a value."""
    low = load_vector(vector, SIZES.context, SIZES.block)
    return low, load_vector(vector + SIZES.block, SIZES.context - SIZES.block, SIZES.block)


@triton.jit
def store_halves(vector, low, high, SIZES: tl.constexpr):
    store_vector(vector, low, SIZES.context)
    store_vector(vector + SIZES.block, high, SIZES.context - SIZES.block)


@triton.jit
def edited(versions, gate, VERSIONS: tl.constexpr):
    """gate * h + (1 - gate) * h' (eq. 13), and its slope h - h'."""
    plain, aware = versions
    mixed = aware.to(tl.float32)
    slope = plain.to(tl.float32) - mixed
    if VERSIONS == 2:
        mixed += gate * slope
    return mixed, slope


@triton.jit
def attention_vectors(weights, SIZES: tl.constexpr):
    """The score's weights and the coverage's, which are zero in a model without it."""
    coverage_weight = tl.zeros([SIZES.block], tl.float32)
    if weights.coverage is not None:
        coverage_weight = load_vector(weights.coverage, SIZES.key, SIZES.block)
    return load_vector(weights.score, SIZES.key, SIZES.block), coverage_weight


@triton.jit
def sum_own_rows(tile, SIZES: tl.constexpr):
    """Adds up the rows that each thread holds, with no exchange. `tl.sum(..., 0)` finishes the sum."""
    ROWS: tl.constexpr = tile.shape[0]
    SLOTS: tl.constexpr = min(ROWS, max(1, SIZES.one_load // tile.shape[1]))
    return tl.sum(tl.reshape(tile, [ROWS // SLOTS, SLOTS, tile.shape[1]]), 0)


@triton.jit
def zero_sums(SIZES: tl.constexpr):
    """To accumulate `sum_own_rows` of tiles [block_source, block]."""
    return sum_own_rows(tl.zeros([SIZES.block_source, SIZES.block], tl.float32), SIZES)


@triton.jit
def is_last_to_arrive(counter, programs):
    """Counts this program in. The last of `programs` then sees what all have stored, if it loads with ".cg".

    Nothing waits, so the programs need not run at the same time. `counter` starts at zero.
    """
    tl.debug_barrier()  # one thread releases the stores of all
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
