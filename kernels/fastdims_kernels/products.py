"""Several small matrix products in one launch, such as a linear layer's three gradients."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import dot_precision, load_tile, size_of, store_tile, unspecialized

_BLOCK = 64
# Past these a launch no longer dominates, and cuBLAS has better tiles and can split a long sum.
_LARGEST_WORK = 1 << 28
_LARGEST_DEPTH = 2048


class Product(NamedTuple):
    """`left @ right + addend` if there is a `right`, and `left.sum(1)` if `sums` gives its type.

    `left` is a row-major matrix whose rows may change with the batch, or the transpose of one.
    """

    left: Tensor
    right: Tensor | None = None
    addend: Tensor | None = None
    sums: torch.dtype | None = None


class Result(NamedTuple):
    """Each is a tensor if the `Product` asked for it, and else None."""

    product: Any
    sums: Any


class _Job(NamedTuple):
    """Of `height` and `depth`, the one that changes with the batch is None, and `varying` has it."""

    left: Tensor
    right: Tensor | None
    addend: Tensor | None
    product: Tensor | None
    sums: Tensor | None
    varying: int
    height: int | None
    depth: int | None
    width: int
    left_row_stride: int
    left_depth_stride: int
    right_depth_stride: int
    right_column_stride: int


def linear_gradients(upstream: Tensor, inputs: Tensor) -> Product:
    """Its product is the gradient of a linear layer's weight, and its sums that of the bias."""
    return Product(upstream.T, inputs, sums=inputs.dtype)


def column_sums(matrix: Tensor, dtype: torch.dtype) -> Product:
    return Product(matrix.T, sums=dtype)


def products(*wanted: Product) -> list[Result]:
    """All factors have one type, and any strides; an addend is contiguous."""
    results, jobs, tiles = [], [], 0
    for left, right, addend, sums_type in wanted:
        (height, depth), width = left.shape, 1 if right is None else right.shape[1]
        result = Result(
            product=None if right is None else left.new_empty(height, width),
            sums=None if sums_type is None else left.new_empty(height, dtype=sums_type),
        )
        results.append(result)
        if depth > _LARGEST_DEPTH or height * depth * width > _LARGEST_WORK:
            _by_library(left, right, addend, result)
            continue
        tiles = max(tiles, triton.cdiv(height, _BLOCK) * triton.cdiv(width, _BLOCK))
        transposed = left.stride(0) == 1
        job = _Job(
            left=left, right=right, addend=addend, product=result.product, sums=result.sums,
            varying=unspecialized(depth if transposed else height),
            height=height if transposed else None, depth=None if transposed else depth, width=width,
            left_row_stride=left.stride(0), left_depth_stride=left.stride(1),
            right_depth_stride=0 if right is None else right.stride(0),
            right_column_stride=0 if right is None else right.stride(1),
        )  # fmt: skip
        jobs.append(job)
    if jobs:
        factor = next((product.left for product in wanted if product.right is not None), wanted[0].left)
        _products[tiles, len(jobs)](
            jobs=tuple(jobs), JOBS=len(jobs), BLOCK=_BLOCK, BLOCK_K=64 if factor.element_size() == 2 else 16,
            PRECISION=dot_precision(factor),
        )  # fmt: skip
    return results


def _by_library(left: Tensor, right: Tensor | None, addend: Tensor | None, result: Result) -> None:
    if right is not None and addend is not None:
        torch.addmm(addend, left, right, out=result.product)
    elif right is not None:
        torch.mm(left, right, out=result.product)
    if result.sums is not None and result.sums.dtype == left.dtype:
        torch.sum(left, 1, out=result.sums)
    elif result.sums is not None:
        result.sums.copy_(left.sum(1, dtype=torch.float32))


@triton.jit
def _products(jobs, JOBS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr):
    for index in tl.static_range(JOBS):  # triton 3.6 cannot take the len of a tuple that holds None
        if tl.program_id(1) == index:
            _product(jobs[index], BLOCK, BLOCK_K, PRECISION)


@triton.jit
def _product(job, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr):
    height = size_of(job.varying) if job.height is None else job.height
    depth = size_of(job.varying) if job.depth is None else job.depth
    width = job.width
    across = (width + BLOCK - 1) // BLOCK
    first_row = (tl.program_id(0) // across).to(tl.int64) * BLOCK
    first_column = (tl.program_id(0) % across).to(tl.int64) * BLOCK
    if first_row < height:
        rows, columns = first_row + tl.arange(0, BLOCK), first_column + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        row_sums = tl.zeros((BLOCK,), tl.float32)
        stop = tl.maximum(depth, 1)
        tl.assume(stop > 0)  # for a loop that may not run, ptxas waits after every wgmma
        for start in range(0, stop, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K).to(tl.int64)
            in_left = rows[:, None] * job.left_row_stride + inner[None, :] * job.left_depth_stride
            left = tl.load(job.left + in_left, (rows < height)[:, None] & (inner < depth)[None, :], 0.0)
            if job.sums is not None:
                row_sums += tl.sum(left.to(tl.float32), 1)
            if job.right is not None:
                in_right = (
                    inner[:, None] * job.right_depth_stride + columns[None, :] * job.right_column_stride
                )
                right = tl.load(
                    job.right + in_right, (inner < depth)[:, None] & (columns < width)[None, :], 0.0
                )
                total = tl.dot(left, right, total, input_precision=PRECISION)
        if job.addend is not None:
            total += load_tile(job.addend, rows, rows < height, columns, width).to(tl.float32)
        if job.right is not None:
            store_tile(job.product, rows, rows < height, columns, width, total)
        if job.sums is not None:
            tl.store(job.sums + rows, row_sums, (rows < height) & (first_column == 0))
