"""Several small matrix products in one launch, such as a linear layer's three gradients."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import dot_precision, load_tile, store_tile

_TILE = 64
# Past these a launch no longer dominates, and cuBLAS has better tiles and can split a long sum.
_LARGEST_WORK = 1 << 28
_LARGEST_DEPTH = 2048


class Product(NamedTuple):
    """`left @ right + addend` if there is a `right`, then `left.sum(1)` if `sums` gives its type."""

    left: Tensor
    right: Tensor | None = None
    addend: Tensor | None = None
    sums: torch.dtype | None = None


def linear_gradients(upstream: Tensor, inputs: Tensor) -> Product:
    """Gives the gradients of a linear layer's weight and bias."""
    return Product(upstream.T, inputs, sums=inputs.dtype)


def products(*jobs: Product) -> list[Tensor]:
    """Every job's results, in order. All factors have one type, and any strides; an addend is contiguous."""
    results, small, tiles = [], [], 0
    for left, right, addend, sums_type in jobs:
        (rows, depth), columns = left.shape, 1 if right is None else right.shape[1]
        product = None if right is None else left.new_empty(rows, columns)
        sums = None if sums_type is None else left.new_empty(rows, dtype=sums_type)
        results += [result for result in (product, sums) if result is not None]
        if depth <= _LARGEST_DEPTH and rows * depth * columns <= _LARGEST_WORK:
            strides = (*left.stride(), *((0, 0) if right is None else right.stride()))
            small.append((left, right, addend, product, sums, rows, depth, columns, *strides))
            tiles = max(tiles, triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE))
            continue
        if right is not None and addend is not None:
            torch.addmm(addend, left, right, out=product)
        elif right is not None:
            torch.mm(left, right, out=product)
        if sums_type == left.dtype:
            torch.sum(left, 1, out=sums)
        elif sums is not None:
            sums.copy_(left.sum(1, dtype=torch.float32))
    if small:
        first = jobs[0].left
        step = 64 if first.element_size() == 2 else 16
        _products[tiles, len(small)](tuple(small), len(small), _TILE, step, dot_precision(first))
    return results


@triton.jit
def _products(jobs, JOBS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    for index in tl.static_range(JOBS):  # triton 3.6 cannot take the len of a tuple that holds None
        if tl.program_id(1) == index:
            _product(TILE, STEP, PRECISION, *jobs[index])


@triton.jit
def _product(
    TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
    left, right, addend, product, sums, height, depth, width,
    left_row_stride, left_depth_stride, right_depth_stride, right_column_stride,
):  # fmt: skip
    across = (width + TILE - 1) // TILE
    first_row = (tl.program_id(0) // across).to(tl.int64) * TILE
    first_column = (tl.program_id(0) % across).to(tl.int64) * TILE
    if first_row < height:
        rows, columns = first_row + tl.arange(0, TILE), first_column + tl.arange(0, TILE)
        total = tl.zeros((TILE, TILE), tl.float32)
        row_sums = tl.zeros((TILE,), tl.float32)
        for start in range(0, depth, STEP):
            inner = start + tl.arange(0, STEP).to(tl.int64)
            places = rows[:, None] * left_row_stride + inner[None, :] * left_depth_stride
            factor = tl.load(left + places, (rows < height)[:, None] & (inner < depth)[None, :], 0.0)
            if sums is not None:
                row_sums += tl.sum(factor.to(tl.float32), 1)
            if right is not None:
                where = inner[:, None] * right_depth_stride + columns[None, :] * right_column_stride
                other = tl.load(right + where, (inner < depth)[:, None] & (columns < width)[None, :], 0.0)
                total = tl.dot(factor, other, total, input_precision=PRECISION)
        if addend is not None:
            total += load_tile(addend, rows, rows < height, columns, width).to(tl.float32)
        if right is not None:
            store_tile(product, rows, rows < height, columns, width, total)
        if sums is not None:
            tl.store(sums + rows, row_sums, (rows < height) & (first_column == 0))
