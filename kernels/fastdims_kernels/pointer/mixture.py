"""The pointer-generator's mixture of generating and copying, in log space."""

import triton
import triton.language as tl

from fastdims_kernels.common import load_tile

NEVER = tl.constexpr(float("-inf"))
FLOOR = tl.constexpr(-1e38)
"""The start of a running maximum: finite, so that subtracting it from -inf gives no NaN."""


@triton.jit
def log_sigmoid(x):
    return tl.minimum(x, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def mix(generated, gate, mass):
    """log(exp(generated) + sigmoid(-gate) * mass)."""
    copied = log_sigmoid(-gate) + tl.log(mass)
    larger = tl.maximum(tl.maximum(generated, copied), FLOOR)
    return larger + tl.log(tl.exp(generated - larger) + tl.exp(copied - larger))


@triton.jit
def load_ids(ids, positions, length):
    """As int32, with -1 for what is past the end or no id."""
    wide = tl.load(ids + positions, positions < length, other=-1)
    return tl.where((wide >= 0) & (wide <= 0x7FFFFFFF), wide, -1).to(tl.int32)


@triton.jit
def summed_attention(words, positions, source, attention, length, BLOCK: tl.constexpr):
    """The whole attention on each of `words`, and whether `positions` is where the source first has it."""
    mass = tl.zeros(words.shape, tl.float32)
    first = positions
    for start in range(0, length, BLOCK):
        others = start + tl.arange(0, BLOCK)
        same = words[:, None] == load_ids(source, others, length)[None, :]
        weights = tl.load(attention + others, others < length, other=0.0).to(tl.float32)
        mass += tl.sum(tl.where(same, weights[None, :], 0.0), 1)
        first = tl.minimum(first, tl.min(tl.where(same, others[None, :], length), 1))
    return mass, first == positions


@triton.jit
def word_logits(hidden, weight, bias, words, known, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The logits of a few words for one row."""
    logits = tl.zeros(words.shape, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        dims = start + tl.arange(0, BLOCK)
        row = tl.load(hidden + dims, dims < WIDTH, other=0.0).to(tl.float32)
        logits += tl.sum(load_tile(weight, words, known, dims, WIDTH).to(tl.float32) * row[None, :], 1)
    if bias is not None:
        logits += tl.load(bias + words, known, other=0.0).to(tl.float32)
    return logits
