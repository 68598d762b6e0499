"""What the kernels and their launchers share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS_TO_FILL_GPU = 264
"""Two for each multiprocessor of an H100. Fixed, so that sums keep one order on every GPU."""

LOG2_E = tl.constexpr(1.4426950408889634)

ALL_REGISTERS = 255
"""For `maxnreg`. Left to itself, ptxas may spill a few values to fit one more program on a multiprocessor."""


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run on the first argument's GPU, with every positional tensor contiguous."""

    @wraps(function)
    def launch(*arguments: Any, **options: Any) -> Any:
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
        with torch.cuda.device(dense[0].device if dense[0].is_cuda else -1):
            return function(*dense, **options)

    return launch


def dot_precision(tensor: Tensor) -> str:
    """For `tl.dot`: fp32 is rounded to TF32 only where torch's own products are."""
    exact = tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"


def tile_size(size: int, largest: int = 1 << 30) -> int:
    """The smallest tile that holds `size` and that `tl.dot` takes, up to `largest`."""
    return min(max(16, triton.next_power_of_2(size)), largest)


@triton.jit
def load_tile(matrix, rows, row_mask, columns, width):
    """`matrix[rows, columns]` of a row-major matrix, zero outside it."""
    mask = row_mask[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], mask, other=0.0)


@triton.jit
def store_tile(matrix, rows, row_mask, columns, width, values):
    mask = row_mask[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], values, mask)


@triton.jit
def load_vector(vector, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return tl.load(vector + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_vector(vector, values, WIDTH: tl.constexpr):
    tl.store(vector + tl.arange(0, values.shape[0]), values, tl.arange(0, values.shape[0]) < WIDTH)


@triton.jit
def inner_product(left, right, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return tl.sum(load_vector(left, WIDTH, BLOCK) * load_vector(right, WIDTH, BLOCK))


@triton.jit
def sigmoid(x):
    return tl.fdiv(1.0, 1.0 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def tanh(x):
    return 2.0 * sigmoid(2.0 * x) - 1.0
