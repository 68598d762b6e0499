"""Matrix products with their gradients. On the CPU, torch's own choice, MKL, is half as fast on AMD."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fastdims import native
from fastdims.ops.dispatch import custom_op, runs_natively

# Under these, the call from Python or the packing of the right side costs more than the kernel saves.
_FEWEST_MULTIPLY_ADDS = 1 << 22
_FEWEST_ROWS = 16


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _suits_kernel(rows, weight) or rows.numel() < _FEWEST_ROWS * weight.shape[-1]:
        return F.linear(rows, weight, bias)
    if rows.numel() * len(weight) < _FEWEST_MULTIPLY_ADDS:
        return F.linear(rows, weight, bias)
    return _Product.apply(rows.flatten(0, -2), weight.T, bias).unflatten(0, rows.shape[:-1])


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`."""
    if _suits_kernel(left, right) and left.numel() * right.shape[-1] >= _FEWEST_MULTIPLY_ADDS:
        return _Product.apply(left, right, None)
    return torch.bmm(left, right)


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return runs_natively(left) and runs_natively(right)


def _empty_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


@custom_op(_empty_product)
def _native_matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`, of two matrices or two batches of them, in any layout."""
    out = _empty_product(left, right)
    native.call("matmul", left=left, right=right, bias=bias, out=out)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(left, right)
        return _native_matmul(left, right, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), (needs_left, needs_right, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _laid_out_as(left, upstream, right.mT) if needs_left else None,
            _laid_out_as(right, left.mT, upstream) if needs_right else None,
            upstream.sum(0) if needs_bias else None,
        )


def _laid_out_as(tensor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. A transposed input gets a transposed gradient, so that no sum of them is strided."""
    if tensor.stride(-1) == 1:
        return _native_matmul(left, right, None)
    return _native_matmul(right.mT, left.mT, None).mT
