"""Co-attention between a long and a short sequence, both ways in one launch. Scores stay on chip.

The score of a pair is `long . keys + offset`: the short side carries both projections.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, dot_precision, launcher, load_tile, store_tile, tile_size
from fastdims_kernels.products import Product, linear_gradients, products


class _Side(NamedTuple):
    """On the long side the keys are the states, and there is no offset."""

    states: Tensor
    keys: Tensor
    offset: Tensor | None
    lengths: Tensor | None
    output: Tensor
    log_sums: Tensor
    places: int


def new_results(long: Tensor, short: Tensor) -> list[Tensor]:
    """Room for both outputs and both softmaxes' log sums."""
    outputs = [side.new_empty(side.shape) for side in (long, short)]
    return outputs + [side.new_empty(side.shape[:2], dtype=torch.float32) for side in (long, short)]


@launcher
def forward(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
) -> list[Tensor]:  # fmt: skip
    """Both outputs, both log sums, and the short side's projection, keys and offset."""
    projected = torch.addmm(short_bias, short.flatten(0, 1), short_weight.T)
    keys, offset = products(Product(projected, long_weight), Product(projected, long_bias[:, None]))
    results = [*new_results(long, short), projected, keys, offset]
    grid, options = _plan(long, short, softmax, 64)
    _forward[grid](*_sides(long, long_lengths, short, short_lengths, results), **options)
    return results


@launcher
def backward(
    d_long_output: Tensor, d_short_output: Tensor,
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_lengths: Tensor | None, results: list[Tensor], softmax: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the long side, its weight and its bias, then the same of the short side."""
    projected, keys, offset = results[4:]
    d_long, d_offset = torch.empty_like(long), torch.empty_like(offset)
    d_values, d_keys, through_offset = (torch.empty_like(keys) for _ in range(3))
    grid, options = _plan(long, short, softmax, 16 if softmax else 32)
    _backward[grid](
        *_sides(long, long_lengths, short, short_lengths, results), d_long_output, d_short_output,
        d_long, d_values, (d_keys, d_offset, long_bias, through_offset), **options,
    )  # fmt: skip
    d_projected, d_long_weight, d_long_bias = products(
        Product(d_keys, long_weight.T, through_offset),
        Product(projected.T, d_keys),
        Product(projected.T, d_offset),
    )
    d_short, *d_short_weights = products(
        Product(d_projected, short_weight, d_values), linear_gradients(d_projected, short.flatten(0, 1))
    )
    return [d_long, d_long_weight, d_long_bias.flatten(), d_short.view_as(short), *d_short_weights]


def _sides(
    long: Tensor, long_lengths: Tensor | None, short: Tensor, short_lengths: Tensor | None, kept: list[Tensor]
) -> tuple[_Side, _Side]:
    long_output, short_output, long_log_sums, short_log_sums, _, keys, offset = kept
    return (
        _Side(long, long, None, long_lengths, long_output, long_log_sums, long.shape[1]),
        _Side(short, keys, offset, short_lengths, short_output, short_log_sums, short.shape[1]),
    )


def _plan(
    long: Tensor, short: Tensor, softmax: bool, rows: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    (batch, many, size), few, narrow = long.shape, short.shape[1], long.element_size() == 2
    long_tile, short_tile = (
        tile_size(many, rows if narrow else max(16, rows // 2)),
        tile_size(few, 32 if narrow else 16),
    )
    width = tile_size(size, 256 if narrow else 128)
    tiles = triton.cdiv(many, long_tile) + triton.cdiv(few, short_tile)
    return (batch, tiles, triton.cdiv(size, width)), {
        "LONG": long_tile,
        "SHORT": short_tile,
        "SIZE": size,
        "WIDTH": width,
        "STEP": tile_size(size, 64 if narrow else 32),
        "SCALE": size**-0.5 if softmax else None,
        "PRECISION": dot_precision(long),
        "num_warps": 8,
        "maxnreg": ALL_REGISTERS,
        "num_stages": 2,
    }


@triton.jit
def _length(side):
    length = side.places
    if side.lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(side.lengths + tl.program_id(0)), 0), side.places).to(tl.int32)
    return length


@triton.jit
def _tile(side, first, length, TILE: tl.constexpr):
    """Rows of the flattened batch, which of them are no padding, and which are in this sample."""
    places = first + tl.arange(0, TILE)
    return tl.program_id(0).to(tl.int64) * side.places + places, places < length, places < side.places


@triton.jit
def _pair_products(
    left, rows, real, right, others, seen, SIZE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr
):
    total = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for start in range(0, SIZE, STEP):
        inner = start + tl.arange(0, STEP)
        factor = tl.trans(load_tile(right, others, seen, inner, SIZE))
        total = tl.dot(load_tile(left, rows, real, inner, SIZE), factor, total, PRECISION)
    return total


@triton.jit
def _scores(
    own, rows, real, other, others, seen, SIZE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr
):
    """Zero where either is padding."""
    scores = _pair_products(own.keys, rows, real, other.keys, others, seen, SIZE, STEP, PRECISION)
    if own.offset is not None:
        scores += tl.load(own.offset + rows, real, 0.0).to(tl.float32)[:, None]
    else:
        scores += tl.load(other.offset + others, seen, 0.0).to(tl.float32)[None, :]
    return tl.where(real[:, None] & seen[None, :], scores, 0.0)


@triton.jit
def _forward(
    long, short, LONG: tl.constexpr, SHORT: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of one side. SCALE is None when there is no softmax."""
    long_tile = tl.program_id(1) - (short.places + SHORT - 1) // SHORT
    if long_tile < 0:
        _read(short, long, tl.program_id(1) * SHORT, SHORT, LONG, SIZE, WIDTH, STEP, SCALE, PRECISION)
    else:
        _read(long, short, long_tile * LONG, LONG, SHORT, SIZE, WIDTH, STEP, SCALE, PRECISION)


@triton.jit
def _read(
    own, other, first, OWN: tl.constexpr, OTHER: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    own_length, length = _length(own), _length(other)
    rows, real, inside = _tile(own, first, own_length, OWN)
    columns = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    peak = tl.full((OWN,), -1e30, tl.float32)
    mass = tl.zeros((OWN,), tl.float32)
    total = tl.zeros((OWN, WIDTH), tl.float32)
    for start in range(0, tl.where(first < own_length, length, 0), OTHER):
        others, seen, _ = _tile(other, start, length, OTHER)
        weights = _scores(own, rows, real, other, others, seen, SIZE, STEP, PRECISION)
        if SCALE is not None:
            scores = tl.where(real[:, None] & seen[None, :], weights * SCALE, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            peak, mass, total = new_peak, mass * decay + tl.sum(weights, 1), total * decay[:, None]
        values = load_tile(other.states, others, seen, columns, SIZE)
        total = tl.dot(weights.to(values.dtype), values, total, PRECISION)
    mass = tl.where(mass > 0, mass, 1.0)
    store_tile(own.output, rows, inside, columns, SIZE, total * (1.0 / mass)[:, None])
    tl.store(own.log_sums + rows, peak + tl.log(mass), inside & (tl.program_id(2) == 0))


@triton.jit
def _backward(
    long, short, d_long_output, d_short_output, d_long, d_short, d_projections,
    LONG: tl.constexpr, SHORT: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    long_tile = tl.program_id(1) - (short.places + SHORT - 1) // SHORT
    if long_tile < 0:
        _read_backward(
            short, long, d_short_output, d_long_output, d_short, d_projections, tl.program_id(1) * SHORT,
            SHORT, LONG, SIZE, WIDTH, STEP, SCALE, PRECISION,
        )  # fmt: skip
    else:
        _read_backward(
            long, short, d_long_output, d_short_output, d_long, None, long_tile * LONG,
            LONG, SHORT, SIZE, WIDTH, STEP, SCALE, PRECISION,
        )  # fmt: skip


@triton.jit
def _softmax_terms(side, d_output, rows, real, SIZE: tl.constexpr, STEP: tl.constexpr):
    """Each row's log sum, and the mean gradient of its weights."""
    expected = tl.zeros((rows.shape[0],), tl.float32)
    for start in range(0, SIZE, STEP):
        inner = start + tl.arange(0, STEP)
        upstream = load_tile(d_output, rows, real, inner, SIZE).to(tl.float32)
        expected += tl.sum(upstream * load_tile(side.output, rows, real, inner, SIZE).to(tl.float32), 1)
    return tl.load(side.log_sums + rows, real, 0.0), expected


@triton.jit
def _read_backward(
    own, other, d_own_output, d_other_output, d_own, d_projections, first,
    OWN: tl.constexpr, OTHER: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    own_length, length = _length(own), _length(other)
    rows, real, inside = _tile(own, first, own_length, OWN)
    columns = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    if SCALE is not None:
        own_log_sum, own_expected = _softmax_terms(own, d_own_output, rows, real, SIZE, STEP)
    d_values = tl.zeros((OWN, WIDTH), tl.float32)
    d_keys = tl.zeros((OWN, WIDTH), tl.float32)
    d_offset = tl.zeros((OWN,), tl.float32)
    for start in range(0, tl.where(first < own_length, length, 0), OTHER):
        others, seen, _ = _tile(other, start, length, OTHER)
        given = _scores(own, rows, real, other, others, seen, SIZE, STEP, PRECISION)
        d_taken = _pair_products(d_own_output, rows, real, other.states, others, seen, SIZE, STEP, PRECISION)
        d_given = _pair_products(own.states, rows, real, d_other_output, others, seen, SIZE, STEP, PRECISION)
        if SCALE is not None:
            log_sum, expected = _softmax_terms(other, d_other_output, others, seen, SIZE, STEP)
            visible = real[:, None] & seen[None, :]
            taken = tl.where(visible, tl.exp(given * SCALE - own_log_sum[:, None]), 0.0)
            given = tl.where(visible, tl.exp(given * SCALE - log_sum[None, :]), 0.0)
            d_taken = taken * (d_taken - own_expected[:, None]) * SCALE
            d_given = given * (d_given - expected[None, :]) * SCALE
        d_scores = d_taken + d_given

        upstream = load_tile(d_other_output, others, seen, columns, SIZE)
        d_values = tl.dot(given.to(upstream.dtype), upstream, d_values, PRECISION)
        keys = load_tile(other.keys, others, seen, columns, SIZE)
        if d_projections is None:
            d_values = tl.dot(d_scores.to(keys.dtype), keys, d_values, PRECISION)
        else:
            d_keys = tl.dot(d_scores.to(keys.dtype), keys, d_keys, PRECISION)
            d_offset += tl.sum(d_scores, 1)

    store_tile(d_own, rows, inside, columns, SIZE, d_values)
    if d_projections is not None:
        keys_gradient, offset_gradient, long_bias, through_offset = d_projections
        store_tile(keys_gradient, rows, inside, columns, SIZE, d_keys)
        tl.store(offset_gradient + rows, d_offset, inside & (tl.program_id(2) == 0))
        bias = tl.load(long_bias + columns, columns < SIZE, 0.0).to(tl.float32)
        store_tile(through_offset, rows, inside, columns, SIZE, d_offset[:, None] * bias[None, :])
