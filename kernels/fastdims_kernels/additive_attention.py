"""The weights of additive attention. The tanh lives in registers, and the backward pass computes it again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, load_tile, store_tile, tanh, tile_size
from fastdims_kernels.products import Product, products

_TILE = 16


@launcher
def forward(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    mask: Tensor | None,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
) -> Tensor:
    (batch, steps, size), source = query.shape, keys.shape[1]
    scores = query.new_empty(batch, steps, source, dtype=torch.float32)
    attention = query.new_empty(batch, steps, source)
    _scores[(batch * steps * triton.cdiv(source, _TILE),)](
        query, keys, vector, mask, coverage, coverage_weight, scores, steps, source,
        size, _TILE, tile_size(size, 128),
    )  # fmt: skip
    _softmax[(batch * steps,)](scores, attention, source, 512)
    return attention


@launcher
def backward(
    d_scores: Tensor,
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
) -> list[Tensor]:
    """The gradients of the tensors after `d_scores`, leaving out those that are None."""
    (batch, steps, size), source = query.shape, keys.shape[1]
    width = tile_size(size, 128)
    slices, key_programs = triton.cdiv(size, width), batch * triton.cdiv(source, _TILE)
    d_query, d_keys = torch.empty_like(query), torch.empty_like(keys)
    vector_shares = query.new_empty(batch * steps, size, dtype=torch.float32)
    sums, coverage_shares, weight_shares = [Product(vector_shares.T, sums=vector.dtype)], None, None
    if coverage is not None and coverage_weight is not None:
        coverage_shares = vector_shares.new_empty(coverage.numel(), slices)
        weight_shares = torch.empty_like(vector_shares)
        sums.append(Product(coverage_shares, sums=coverage.dtype))
        sums.append(Product(weight_shares.T, sums=coverage_weight.dtype))
    _backward[key_programs + batch * steps, slices](
        d_scores, query, keys, vector, coverage, coverage_weight,
        d_query, d_keys, vector_shares, coverage_shares, weight_shares,
        key_programs, steps, source, size, _TILE, width,
    )  # fmt: skip
    gradients = [d_query, d_keys, *products(*sums)]
    if coverage is not None:
        gradients[3] = gradients[3].view_as(coverage)
    return gradients


@triton.jit
def _load(vector, places, size):
    return tl.load(vector + places, places < size, 0.0).to(tl.float32)


@triton.jit
def _features(query, key_tile, coverage, coverage_weight, row, words, source, columns, SIZE: tl.constexpr):
    total = key_tile.to(tl.float32) + _load(query + row * SIZE, columns, SIZE)[None, :]
    if coverage is not None:
        covered = _load(coverage + row * source, words, source)
        total += covered[:, None] * _load(coverage_weight, columns, SIZE)[None, :]
    return tanh(total)


@triton.jit(do_not_specialize=["steps", "source"])
def _scores(
    query, keys, vector, mask, coverage, coverage_weight, scores, steps, source,
    SIZE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(source, TILE)
    row, words = (
        (tl.program_id(0) // tiles).to(tl.int64),
        tl.program_id(0) % tiles * TILE + tl.arange(0, TILE),
    )
    key_rows, seen = row // steps * source + words, words < source
    if mask is not None:
        seen = seen & (tl.load(mask + key_rows, seen, 0) != 0)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, SIZE, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        key_tile = load_tile(keys, key_rows, seen, columns, SIZE)
        features = _features(query, key_tile, coverage, coverage_weight, row, words, source, columns, SIZE)
        total += features * _load(vector, columns, SIZE)[None, :]
    tl.store(scores + row * source + words, tl.where(seen, tl.sum(total, 1), float("-inf")), words < source)


@triton.jit(do_not_specialize=["source"])
def _softmax(scores, attention, source, TILE: tl.constexpr):
    """Zero on a row with no finite score."""
    first = tl.program_id(0).to(tl.int64) * source
    peaks = tl.full((TILE,), -1e30, tl.float32)
    masses = tl.zeros((TILE,), tl.float32)
    for start in range(0, source, TILE):
        words = start + tl.arange(0, TILE)
        tile = tl.load(scores + first + words, words < source, float("-inf"))
        new_peaks = tl.maximum(peaks, tile)
        peaks, masses = new_peaks, masses * tl.exp(peaks - new_peaks) + tl.exp(tile - new_peaks)
    peak = tl.max(peaks, 0)
    mass = tl.maximum(tl.sum(masses * tl.exp(peaks - peak), 0), 1e-30)
    for start in range(0, source, TILE):
        words = start + tl.arange(0, TILE)
        tile = tl.load(scores + first + words, words < source, float("-inf"))
        tl.store(attention + first + words, tl.exp(tile - peak) / mass, words < source)


@triton.jit(do_not_specialize=["key_programs", "steps", "source"])
def _backward(
    d_scores, query, keys, vector, coverage, coverage_weight,
    d_query, d_keys, vector_shares, coverage_shares, weight_shares, key_programs, steps, source,
    SIZE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The first programs own a tile of keys and sum over queries; the rest own a query and sum over keys."""
    program, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    scale = _load(vector, columns, SIZE)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    if program < key_programs:
        tiles = tl.cdiv(source, TILE)
        sample, words = program // tiles, tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
        key_tile = load_tile(keys, sample * source + words, words < source, columns, SIZE)
        for step in range(steps):
            row = sample * steps + step
            features = _features(
                query, key_tile, coverage, coverage_weight, row, words, source, columns, SIZE
            )
            slope = _load(d_scores + row * source, words, source)[:, None] * (1.0 - features * features)
            total += slope
            if coverage is not None:
                share = tl.sum(slope * (scale * _load(coverage_weight, columns, SIZE))[None, :], 1)
                places = (row * source + words) * tl.num_programs(1) + tl.program_id(1)
                tl.store(coverage_shares + places, share, words < source)
        store_tile(d_keys, sample * source + words, words < source, columns, SIZE, total * scale[None, :])
    else:
        row = program - key_programs
        d_vector = tl.zeros((TILE, WIDTH), tl.float32)
        d_weight = tl.zeros((TILE, WIDTH), tl.float32)
        for start in range(0, source, TILE):
            words = start + tl.arange(0, TILE)
            key_tile = load_tile(keys, row // steps * source + words, words < source, columns, SIZE)
            features = _features(
                query, key_tile, coverage, coverage_weight, row, words, source, columns, SIZE
            )
            upstream = _load(d_scores + row * source, words, source)[:, None]
            slope = upstream * (1.0 - features * features)
            total, d_vector = total + slope, d_vector + upstream * features
            if coverage is not None:
                d_weight += slope * _load(coverage + row * source, words, source)[:, None]
        tl.store(d_query + row * SIZE + columns, tl.sum(total, 0) * scale, columns < SIZE)
        tl.store(vector_shares + row * SIZE + columns, tl.sum(d_vector, 0), columns < SIZE)
        if coverage is not None:
            tl.store(weight_shares + row * SIZE + columns, tl.sum(d_weight, 0) * scale, columns < SIZE)
