"""The weights of additive attention. The tanh lives in registers, and the backward pass computes it again."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastdims_kernels.common import launcher, load_tile, maximum, store_tile, tanh, tile_size
from fastdims_kernels.products import Product, products

if TYPE_CHECKING:
    from fastdims.ops.additive_attention_torch import Terms

_BLOCK_M = 16  # source positions


@launcher
def forward(terms: "Terms", mask: Tensor | None) -> Tensor:
    (batch, steps, width), source = terms.query.shape, terms.keys.shape[1]
    scores = terms.query.new_empty(batch, steps, source, dtype=torch.float32)
    attention = terms.query.new_empty(batch, steps, source)
    _scores[(batch * steps * triton.cdiv(source, _BLOCK_M),)](
        **terms._asdict(), mask=mask, scores=scores, steps=steps, source=source,
        WIDTH=width, BLOCK_M=_BLOCK_M, BLOCK_N=tile_size(width, 128),
    )  # fmt: skip
    _softmax[(batch * steps,)](scores=scores, attention=attention, source=source, BLOCK_M=512)
    return attention


@launcher
def backward(terms: "Terms", d_scores: Tensor) -> "Terms":
    """The terms' gradients."""
    (batch, steps, width), source = terms.query.shape, terms.keys.shape[1]
    block_n = tile_size(width, 128)
    slices, key_programs = triton.cdiv(width, block_n), batch * triton.cdiv(source, _BLOCK_M)
    d = tree_map_only(Tensor, torch.empty_like, terms)
    vector_parts = terms.query.new_empty(batch * steps, width, dtype=torch.float32)
    coverage_parts = weight_parts = None
    if d.coverage is not None and d.coverage_weight is not None:
        coverage_parts = vector_parts.new_empty(d.coverage.numel(), slices)
        weight_parts = torch.empty_like(vector_parts)
        sums = [
            Product(coverage_parts, sums=d.coverage.dtype),
            Product(weight_parts.T, sums=d.coverage_weight.dtype),
        ]
    _backward[key_programs + batch * steps, slices](
        **terms._asdict(), d_scores=d_scores, d_query=d.query, d_keys=d.keys, vector_parts=vector_parts,
        coverage_parts=coverage_parts, weight_parts=weight_parts, key_programs=key_programs, steps=steps,
        source=source, WIDTH=width, BLOCK_M=_BLOCK_M, BLOCK_N=block_n,
    )  # fmt: skip
    vector_sum = Product(vector_parts.T, sums=d.vector.dtype)
    if d.coverage is None:
        [of_vector] = products(vector_sum)
        return d._replace(vector=of_vector.sums)
    of_vector, of_coverage, of_weight = products(vector_sum, *sums)
    return d._replace(
        vector=of_vector.sums, coverage=of_coverage.sums.view_as(d.coverage), coverage_weight=of_weight.sums
    )


@triton.jit
def _load(vector, offsets, size):
    return tl.load(vector + offsets, offsets < size, 0.0).to(tl.float32)


@triton.jit
def _features(
    query, key_tile, coverage, coverage_weight, row, positions, source, columns, WIDTH: tl.constexpr
):
    total = key_tile.to(tl.float32) + _load(query + row * WIDTH, columns, WIDTH)[None, :]
    if coverage is not None:
        covered = _load(coverage + row * source, positions, source)
        total += covered[:, None] * _load(coverage_weight, columns, WIDTH)[None, :]
    return tanh(total)


@triton.jit(do_not_specialize=["steps", "source"])
def _scores(
    query, keys, vector, mask, coverage, coverage_weight, scores, steps, source,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(source, BLOCK_M)
    row, positions = (
        (tl.program_id(0) // tiles).to(tl.int64),
        tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M),
    )
    key_rows, seen = row // steps * source + positions, positions < source
    if mask is not None:
        seen = seen & (tl.load(mask + key_rows, seen, 0) != 0)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, WIDTH, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        key_tile = load_tile(keys, key_rows, seen, columns, WIDTH)
        features = _features(
            query, key_tile, coverage, coverage_weight, row, positions, source, columns, WIDTH
        )
        total += features * _load(vector, columns, WIDTH)[None, :]
    tl.store(
        scores + row * source + positions, tl.where(seen, tl.sum(total, 1), float("-inf")), positions < source
    )


@triton.jit(do_not_specialize=["source"])
def _softmax(scores, attention, source, BLOCK_M: tl.constexpr):
    """Zero on a row with no finite score."""
    first = tl.program_id(0).to(tl.int64) * source
    maxima = tl.full((BLOCK_M,), -1e30, tl.float32)
    masses = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, source, BLOCK_M):
        positions = start + tl.arange(0, BLOCK_M)
        tile = tl.load(scores + first + positions, positions < source, float("-inf"))
        new_maxima = tl.maximum(maxima, tile)
        maxima, masses = new_maxima, masses * tl.exp(maxima - new_maxima) + tl.exp(tile - new_maxima)
    row_max = tl.max(maxima, 0)
    mass = maximum(tl.sum(masses * tl.exp(maxima - row_max), 0), 1e-30)
    for start in range(0, source, BLOCK_M):
        positions = start + tl.arange(0, BLOCK_M)
        tile = tl.load(scores + first + positions, positions < source, float("-inf"))
        tl.store(attention + first + positions, tl.exp(tile - row_max) / mass, positions < source)


@triton.jit(do_not_specialize=["key_programs", "steps", "source"])
def _backward(
    d_scores, query, keys, vector, coverage, coverage_weight,
    d_query, d_keys, vector_parts, coverage_parts, weight_parts, key_programs, steps, source,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The first programs own a tile of keys and sum over queries; the rest own a query and sum over keys."""
    program, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    scale = _load(vector, columns, WIDTH)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if program < key_programs:
        tiles = tl.cdiv(source, BLOCK_M)
        sample, positions = program // tiles, tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M)
        key_tile = load_tile(keys, sample * source + positions, positions < source, columns, WIDTH)
        for step in range(steps):
            row = sample * steps + step
            features = _features(
                query, key_tile, coverage, coverage_weight, row, positions, source, columns, WIDTH
            )
            slope = _load(d_scores + row * source, positions, source)[:, None] * (1.0 - features * features)
            total += slope
            if coverage is not None:
                part = tl.sum(slope * (scale * _load(coverage_weight, columns, WIDTH))[None, :], 1)
                offsets = (row * source + positions) * tl.num_programs(1) + tl.program_id(1)
                tl.store(coverage_parts + offsets, part, positions < source)
        store_tile(
            d_keys, sample * source + positions, positions < source, columns, WIDTH, total * scale[None, :]
        )
    else:
        row = program - key_programs
        d_vector = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        d_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, source, BLOCK_M):
            positions = start + tl.arange(0, BLOCK_M)
            key_tile = load_tile(keys, row // steps * source + positions, positions < source, columns, WIDTH)
            features = _features(
                query, key_tile, coverage, coverage_weight, row, positions, source, columns, WIDTH
            )
            upstream = _load(d_scores + row * source, positions, source)[:, None]
            slope = upstream * (1.0 - features * features)
            total, d_vector = total + slope, d_vector + upstream * features
            if coverage is not None:
                d_weight += slope * _load(coverage + row * source, positions, source)[:, None]
        tl.store(d_query + row * WIDTH + columns, tl.sum(total, 0) * scale, columns < WIDTH)
        tl.store(vector_parts + row * WIDTH + columns, tl.sum(d_vector, 0), columns < WIDTH)
        if coverage is not None:
            tl.store(weight_parts + row * WIDTH + columns, tl.sum(d_weight, 0) * scale, columns < WIDTH)
