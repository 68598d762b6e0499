"""What the kernels and their launchers share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

PROGRAMS_TO_FILL_GPU = 264
"""Two for each multiprocessor of an H100. Fixed, so that sums keep one order on every GPU."""

LOG2_E = tl.constexpr(1.4426950408889634)

ALL_REGISTERS = 255
"""For `maxnreg`. Left to itself, ptxas may spill a few values to fit one more program on a multiprocessor."""


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run on the first tensor's GPU, with every tensor contiguous, also in named tuples and lists."""

    @wraps(function)
    def launch(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = tree_map_only(Tensor, Tensor.contiguous, (arguments, keywords))
        first = next(leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor))
        with torch.cuda.device(first.device if first.is_cuda else -1):
            return function(*arguments, **keywords)

    return launch


def dot_precision(tensor: Tensor) -> str:
    """For `tl.dot`: fp32 is rounded to TF32 only where torch's own products are."""
    exact = tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"


def unspecialized(size: int) -> int:
    """Hides a size that changes with the batch, for `size_of`.

    Triton compiles anew for an integer that is 1 or a multiple of 16, and inside a tuple it does so in spite
    of `do_not_specialize`. This one is always a multiple of 16.
    """
    return 16 * size


def tile_size(size: int, largest: int = 1 << 30) -> int:
    """The smallest tile that holds `size` and that `tl.dot` takes, up to `largest`."""
    return min(max(16, triton.next_power_of_2(size)), largest)


@triton.jit
def size_of(encoded):
    """Undoes `unspecialized`."""
    return encoded // 16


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
def row_products(
    left, rows, row_mask, right, others, other_mask, width, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr
):
    """`left[rows] @ right[others].T` of two row-major matrices, in float32."""
    total = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for start in range(0, width, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        factor = tl.trans(load_tile(right, others, other_mask, inner, width))
        total = tl.dot(load_tile(left, rows, row_mask, inner, width), factor, total, PRECISION)
    return total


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
def maximum(left, right):
    """As in torch, a NaN wins. `tl.maximum` drops it."""
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(left, right):
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x, APPROXIMATE: tl.constexpr = False):
    return 0.5 * tanh(0.5 * x, APPROXIMATE) + 0.5 if APPROXIMATE else _exact_sigmoid(x)


@triton.jit
def tanh(x, APPROXIMATE: tl.constexpr = False):
    """Of float32. The approximation is one instruction, with a relative error of up to 2^-11.

    That is the rounding of float16, so it is for results that go into a 16-bit type.
    """
    if APPROXIMATE:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 2.0 * _exact_sigmoid(2.0 * x) - 1.0
    return result


@triton.jit
def _exact_sigmoid(x):
    return tl.fdiv(1.0, 1.0 + tl.exp(minimum(-x, 80.0)))
