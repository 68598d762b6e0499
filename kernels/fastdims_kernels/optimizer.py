"""Clipping, AdamW or Adagrad, and the low-precision copy of the weights, in one pass over memory.

The state lies in flat buffers, and each gradient is read where the backward pass left it.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import maximum, minimum, size_of, unspecialized

_BLOCK = 2048
_MOST_GRADIENTS = 128  # of one launch, whose arguments may take 4 KB


class _Gradient(NamedTuple):
    """A gradient as a matrix. The strides are `unspecialized`."""

    values: Tensor
    row_stride: int
    column_stride: int


class _Blocks(NamedTuple):
    """For each program, int64: its gradient, and its part of that gradient and of the flat buffers."""

    gradient: Tensor
    columns: Tensor
    first: Tensor
    size: Tensor
    flat_start: Tensor


def step(
    *,
    gradients: list[Tensor],
    starts: list[int],
    master: Tensor,
    squares: Tensor,
    momenta: Tensor | None,
    working: Tensor | None,
    steps: Tensor,
    learning_rate: Tensor,
    clip_value: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """`starts` are the gradients' offsets in the flat buffers, multiples of 16. No `momenta` is Adagrad."""
    for first in range(0, len(gradients), _MOST_GRADIENTS):
        group = slice(first, first + _MOST_GRADIENTS)
        matrices = [torch.atleast_2d(gradient).flatten(1) for gradient in gradients[group]]
        blocks = _blocks(tuple(matrix.shape for matrix in matrices), tuple(starts[group]), master.device)
        strided = tuple(
            _Gradient(m, unspecialized(m.stride(0)), unspecialized(m.stride(1))) for m in matrices
        )
        with torch.cuda.device(master.device if master.is_cuda else -1):
            _update[(len(blocks.first),)](
                gradients=strided, blocks=blocks, master=master, squares=squares, momenta=momenta,
                working=working, steps=steps, learning_rate=learning_rate, clip_value=clip_value,
                weight_decay=weight_decay, momentum_rate=1 - beta1, square_rate=1 - beta2,
                log_beta1=math.log(beta1), log_beta2=math.log(beta2), epsilon=epsilon,
                SKIPS_ZEROS=momenta is None and not weight_decay, GRADIENTS=len(strided), BLOCK=_BLOCK,
                num_warps=8,
            )  # fmt: skip


@cache  # for good, since a CUDA graph may read it
def _blocks(shapes: tuple[torch.Size, ...], starts: tuple[int, ...], device: torch.device) -> _Blocks:
    table = [
        (index, columns, first, min(_BLOCK, rows * columns - first), start + first)
        for index, ((rows, columns), start) in enumerate(zip(shapes, starts, strict=True))
        for first in range(0, rows * columns, _BLOCK)
    ]
    return _Blocks._make(torch.tensor(column, device=device) for column in zip(*table, strict=True))


@triton.jit
def _load_gradient(gradients, blocks, GRADIENTS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's part, and zeros after it."""
    program = tl.program_id(0)
    own = tl.load(blocks.gradient + program).to(tl.int32)
    values, row_stride, column_stride = gradients[0]
    for index in tl.static_range(1, GRADIENTS):
        if own == index:
            values, row_stride, column_stride = gradients[index]
    first, columns = tl.load(blocks.first + program), tl.load(blocks.columns + program).to(tl.int32)
    from_row_start = (first % columns).to(tl.int32) + tl.arange(0, BLOCK)
    row, column = first // columns + from_row_start // columns, (from_row_start % columns).to(tl.int64)
    offsets = row * size_of(row_stride) + column * size_of(column_stride)
    return tl.load(values + offsets, tl.arange(0, BLOCK) < tl.load(blocks.size + program), 0.0).to(tl.float32)


@triton.jit
def _one_minus_exp(x):
    """Exact also near 0, where Adam's first steps are."""
    return tl.where(x > -0.03, -x * (1.0 + x * (0.5 + x / 6.0)), 1.0 - tl.exp(x))


@triton.jit
def _update(
    gradients, blocks, master, squares, momenta, working, steps, learning_rate,
    clip_value, weight_decay, momentum_rate, square_rate, log_beta1, log_beta2, epsilon,
    SKIPS_ZEROS: tl.constexpr, GRADIENTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    gradient = minimum(maximum(_load_gradient(gradients, blocks, GRADIENTS, BLOCK), -clip_value), clip_value)
    offsets = tl.multiple_of(tl.load(blocks.flat_start + tl.program_id(0)), 16) + tl.arange(0, BLOCK)
    # The flat buffers have room up to the next multiple of 16, so that they are read in whole vectors.
    inside = tl.arange(0, BLOCK) < tl.cdiv(tl.load(blocks.size + tl.program_id(0)), 16) * 16
    if SKIPS_ZEROS:  # which change nothing under Adagrad: most of an embedding's rows
        inside &= gradient != 0
    square, rate = tl.load(squares + offsets, inside), tl.load(learning_rate)
    if momenta is None:
        square += gradient * gradient
        update = gradient / (tl.sqrt(square) + epsilon)
    else:
        momentum, count = tl.load(momenta + offsets, inside), tl.load(steps)
        momentum += momentum_rate * (gradient - momentum)
        square += square_rate * (gradient * gradient - square)
        tl.store(momenta + offsets, momentum, inside)
        spread = tl.sqrt(square / _one_minus_exp(count * log_beta2)) + epsilon
        update = momentum / _one_minus_exp(count * log_beta1) / spread
    weight = tl.load(master + offsets, inside) * (1.0 - rate * weight_decay) - rate * update
    tl.store(squares + offsets, square, inside)
    tl.store(master + offsets, weight, inside)
    if working is not None:
        tl.store(working + offsets, weight, inside)
