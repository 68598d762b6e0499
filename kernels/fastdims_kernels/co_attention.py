"""Co-attention between a long and a short sequence, both ways in one launch. Scores stay on chip.

The score of a pair is `long . keys + offset`: the short side carries both projections.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    ALL_REGISTERS,
    dot_precision,
    launcher,
    load_tile,
    row_products,
    size_of,
    store_tile,
    tile_size,
    unspecialized,
)
from fastdims_kernels.products import Product, linear_gradients, products


class Side(NamedTuple):
    """One sequence [B, N, D] with its projection, and what it reads of the other."""

    states: Tensor
    weight: Tensor
    bias: Tensor
    lengths: Tensor | None
    output: Tensor
    lse: Tensor


class Projections(NamedTuple):
    """Of the short side's rows: by its own weights, then by the long side's weight and bias."""

    projected: Tensor
    keys: Tensor
    offset: Tensor


class SideGradients(NamedTuple):
    states: Tensor
    weight: Tensor
    bias: Tensor


class _KernelSide(NamedTuple):
    """On the long side the keys are the states, and there is no offset. `positions` is `unspecialized`."""

    states: Tensor
    keys: Tensor
    offset: Tensor | None
    lengths: Tensor | None
    output: Tensor
    lse: Tensor
    positions: int


class _KeyGradients(NamedTuple):
    d_keys: Tensor
    d_offset: Tensor
    long_bias: Tensor
    through_offset: Tensor
    """The offset's share of the gradient of the short side's projection."""


@launcher
def forward(*, long: Side, short: Side, softmax: bool) -> Projections:
    """Fills each side's output and log-sum-exp."""
    projected = torch.addmm(short.bias, short.states.flatten(0, 1), short.weight.T)
    keys, offset = products(Product(projected, long.weight), Product(projected, long.bias[:, None]))
    projections = Projections(projected=projected, keys=keys.product, offset=offset.product)
    grid, plan = _plan(long, short, projections, softmax, long_rows=64, depth=64)
    _forward[grid](SIZE=long.states.shape[2], num_stages=2, **plan)
    return projections


@launcher
def backward(
    *,
    long: Side,
    short: Side,
    projections: Projections,
    d_long_output: Tensor,
    d_short_output: Tensor,
    softmax: bool,
) -> tuple[SideGradients, SideGradients]:
    """The long side's gradients, and the short side's."""
    d_long, d_short_values = torch.empty_like(long.states), torch.empty_like(projections.keys)
    of_keys = _KeyGradients(
        d_keys=torch.empty_like(projections.keys),
        d_offset=torch.empty_like(projections.offset),
        long_bias=long.bias,
        through_offset=torch.empty_like(projections.keys),
    )
    grid, plan = _plan(long, short, projections, softmax, long_rows=16 if softmax else 32, depth=256)
    # Here the size is no constant: ptxas would interleave the three products over it, and spill.
    _backward[grid](
        d_long_output=d_long_output, d_short_output=d_short_output, d_long=d_long, d_short=d_short_values,
        of_keys=of_keys, size=long.states.shape[2], num_stages=1, **plan,
    )  # fmt: skip
    projected, long_weight, long_bias = products(
        Product(of_keys.d_keys, long.weight.T, addend=of_keys.through_offset),
        Product(projections.projected.T, of_keys.d_keys),
        Product(projections.projected.T, of_keys.d_offset),
    )
    short_states, short_linear = products(
        Product(projected.product, short.weight, addend=d_short_values),
        linear_gradients(projected.product, short.states.flatten(0, 1)),
    )
    d_short = short_states.product.view_as(short.states)
    return (
        SideGradients(states=d_long, weight=long_weight.product, bias=long_bias.product.flatten()),
        SideGradients(states=d_short, weight=short_linear.product, bias=short_linear.sums),
    )


def _plan(
    long: Side, short: Side, projections: Projections, softmax: bool, long_rows: int, depth: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    def kernel_side(side: Side, keys: Tensor, offset: Tensor | None) -> _KernelSide:
        positions = unspecialized(side.states.shape[1])
        return _KernelSide(side.states, keys, offset, side.lengths, side.output, side.lse, positions)

    (batch, many, size), few = long.states.shape, short.states.shape[1]
    narrow = long.states.element_size() == 2
    long_tile = tile_size(many, long_rows if narrow else max(16, long_rows // 2))
    short_tile, width = tile_size(few, 32 if narrow else 16), tile_size(size, 256 if narrow else 128)
    tiles = triton.cdiv(many, long_tile) + triton.cdiv(few, short_tile)
    return (batch, tiles, triton.cdiv(size, width)), {
        "long": kernel_side(long, keys=long.states, offset=None),
        "short": kernel_side(short, keys=projections.keys, offset=projections.offset),
        "BLOCK_LONG": long_tile,
        "BLOCK_SHORT": short_tile,
        "BLOCK_D": width,
        "BLOCK_K": tile_size(size, depth if narrow else 32),
        "SCALE": size**-0.5 if softmax else None,
        "PRECISION": dot_precision(long.states),
        "num_warps": 8,
        "maxnreg": ALL_REGISTERS,
    }


@triton.jit
def _length(side):
    length = size_of(side.positions)
    if side.lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(side.lengths + tl.program_id(0)), 0), length).to(tl.int32)
    return length


@triton.jit
def _tile(side, first, length, BLOCK: tl.constexpr):
    """Rows of the flattened batch, which of them are no padding, and which are in this sample."""
    positions, count = first + tl.arange(0, BLOCK), size_of(side.positions)
    return tl.program_id(0).to(tl.int64) * count + positions, positions < length, positions < count


@triton.jit
def _scores(own, rows, real, other, others, seen, size, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr):
    """Zero where either is padding."""
    scores = row_products(own.keys, rows, real, other.keys, others, seen, size, BLOCK_K, PRECISION)
    if own.offset is not None:
        scores += tl.load(own.offset + rows, real, 0.0).to(tl.float32)[:, None]
    else:
        scores += tl.load(other.offset + others, seen, 0.0).to(tl.float32)[None, :]
    return tl.where(real[:, None] & seen[None, :], scores, 0.0)


@triton.jit
def _forward(
    long, short, BLOCK_LONG: tl.constexpr, BLOCK_SHORT: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr, SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of one side. SCALE is None when there is no softmax."""
    long_tile = tl.program_id(1) - tl.cdiv(size_of(short.positions), BLOCK_SHORT)
    if long_tile < 0:
        _read(
            short,
            long,
            tl.program_id(1) * BLOCK_SHORT,
            BLOCK_SHORT,
            BLOCK_LONG,
            SIZE,
            BLOCK_D,
            BLOCK_K,
            SCALE,
            PRECISION,
        )
    else:
        _read(
            long,
            short,
            long_tile * BLOCK_LONG,
            BLOCK_LONG,
            BLOCK_SHORT,
            SIZE,
            BLOCK_D,
            BLOCK_K,
            SCALE,
            PRECISION,
        )


@triton.jit
def _read(
    own, other, first, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr, SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    own_length, length = _length(own), _length(other)
    rows, real, inside = _tile(own, first, own_length, BLOCK_M)
    columns = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    running_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, tl.where(first < own_length, length, 0), BLOCK_N):
        others, seen, _ = _tile(other, start, length, BLOCK_N)
        weights = _scores(own, rows, real, other, others, seen, SIZE, BLOCK_K, PRECISION)
        if SCALE is not None:
            scores = tl.where(real[:, None] & seen[None, :], weights * SCALE, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
            running_max, running_sum, total = (
                new_max,
                running_sum * rescale + tl.sum(weights, 1),
                total * rescale[:, None],
            )
        values = load_tile(other.states, others, seen, columns, SIZE)
        total = tl.dot(weights.to(values.dtype), values, total, PRECISION)
    running_sum = tl.where(running_sum == 0, 1.0, running_sum)
    store_tile(own.output, rows, inside, columns, SIZE, total * (1.0 / running_sum)[:, None])
    tl.store(own.lse + rows, running_max + tl.log(running_sum), inside & (tl.program_id(2) == 0))


@triton.jit
def _backward(
    long, short, d_long_output, d_short_output, d_long, d_short, of_keys,
    BLOCK_LONG: tl.constexpr, BLOCK_SHORT: tl.constexpr,
    size, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr, SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    long_tile = tl.program_id(1) - tl.cdiv(size_of(short.positions), BLOCK_SHORT)
    if long_tile < 0:
        _read_backward(
            short, long, d_short_output, d_long_output, d_short, of_keys, tl.program_id(1) * BLOCK_SHORT,
            BLOCK_SHORT, BLOCK_LONG, size, BLOCK_D, BLOCK_K, SCALE, PRECISION,
        )  # fmt: skip
    else:
        _read_backward(
            long, short, d_long_output, d_short_output, d_long, None, long_tile * BLOCK_LONG,
            BLOCK_LONG, BLOCK_SHORT, size, BLOCK_D, BLOCK_K, SCALE, PRECISION,
        )  # fmt: skip


@triton.jit
def _softmax_terms(side, d_output, rows, real, size, BLOCK_K: tl.constexpr):
    """Each row's log-sum-exp, and flash attention's delta: the mean gradient of its weights."""
    delta = tl.zeros((rows.shape[0],), tl.float32)
    for start in range(0, size, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        upstream = load_tile(d_output, rows, real, inner, size).to(tl.float32)
        delta += tl.sum(upstream * load_tile(side.output, rows, real, inner, size).to(tl.float32), 1)
    return tl.load(side.lse + rows, real, 0.0), delta


@triton.jit
def _read_backward(
    own, other, d_own_output, d_other_output, d_own, of_keys, first,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    size, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr, SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    own_length, length = _length(own), _length(other)
    rows, real, inside = _tile(own, first, own_length, BLOCK_M)
    columns = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    if SCALE is not None:
        own_lse, own_delta = _softmax_terms(own, d_own_output, rows, real, size, BLOCK_K)
    d_values = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    d_keys = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    d_offset = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, tl.where(first < own_length, length, 0), BLOCK_N):
        others, seen, _ = _tile(other, start, length, BLOCK_N)
        given = _scores(own, rows, real, other, others, seen, size, BLOCK_K, PRECISION)
        d_taken = row_products(d_own_output, rows, real, other.states, others, seen, size, BLOCK_K, PRECISION)
        d_given = row_products(own.states, rows, real, d_other_output, others, seen, size, BLOCK_K, PRECISION)
        if SCALE is not None:
            lse, delta = _softmax_terms(other, d_other_output, others, seen, size, BLOCK_K)
            visible = real[:, None] & seen[None, :]
            taken = tl.where(visible, tl.exp(given * SCALE - own_lse[:, None]), 0.0)
            given = tl.where(visible, tl.exp(given * SCALE - lse[None, :]), 0.0)
            d_taken = taken * (d_taken - own_delta[:, None]) * SCALE
            d_given = given * (d_given - delta[None, :]) * SCALE
        d_scores = d_taken + d_given

        upstream = load_tile(d_other_output, others, seen, columns, size)
        d_values = tl.dot(given.to(upstream.dtype), upstream, d_values, PRECISION)
        keys = load_tile(other.keys, others, seen, columns, size)
        if of_keys is None:
            d_values = tl.dot(d_scores.to(keys.dtype), keys, d_values, PRECISION)
        else:
            d_keys = tl.dot(d_scores.to(keys.dtype), keys, d_keys, PRECISION)
            d_offset += tl.sum(d_scores, 1)

    store_tile(d_own, rows, inside, columns, size, d_values)
    if of_keys is not None:
        store_tile(of_keys.d_keys, rows, inside, columns, size, d_keys)
        tl.store(of_keys.d_offset + rows, d_offset, inside & (tl.program_id(2) == 0))
        bias = tl.load(of_keys.long_bias + columns, columns < size, 0.0).to(tl.float32)
        store_tile(of_keys.through_offset, rows, inside, columns, size, d_offset[:, None] * bias[None, :])
