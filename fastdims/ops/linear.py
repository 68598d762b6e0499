"""Matrix products with their gradients, by the fastest library at hand."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fastdims.ops.products import project, project_each

_FEWEST_ROWS = 32  # under it, an autograd node in Python costs more than the faster products save


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _has_choice(rows) or rows.dim() < 2:
        return F.linear(rows, weight, bias)
    if rows.dim() > 2:
        return linear(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    if not torch.is_grad_enabled():
        return project(rows, weight, bias)
    return (_Linear.apply if len(rows) >= _FEWEST_ROWS else F.linear)(rows, weight, bias)


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`. A transposed input gets a transposed gradient, so that no sum of them is strided."""
    return (_Batched.apply if _has_choice(left) else torch.bmm)(left, right)


def _has_choice(tensor: Tensor) -> bool:
    in_fp32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return not torch.compiler.is_compiling() and tensor.is_cpu and in_fp32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return project(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (needs_rows, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            project(upstream, weight.T) if needs_rows else None,
            project(upstream.T, rows.T) if needs_weight else None,
            upstream.sum(0) if needs_bias else None,
        )


class _Batched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return project_each(left, right.mT)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def laid_out_as(tensor: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
            return project_each(rows, weights) if tensor.stride(2) == 1 else project_each(weights, rows).mT

        (left, right), (needs_left, needs_right) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            laid_out_as(left, upstream, right) if needs_left else None,
            laid_out_as(right, left.mT, upstream.mT) if needs_right else None,
        )
