"""`F.linear` of a matrix, with its gradient, by the fastest library at hand."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fastdims.ops.products import project

_FEWEST_ROWS = 32  # under it, an autograd node in Python costs more than the faster products save


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling() or not rows.is_cpu or rows.dtype != torch.float32:
        return F.linear(rows, weight, bias)
    if not torch.is_grad_enabled():
        return project(rows, weight, bias)
    return (_Linear.apply if len(rows) >= _FEWEST_ROWS else F.linear)(rows, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return project(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            project(upstream, weight.T) if wanted[0] else None,
            project(upstream.T, rows.T) if wanted[1] else None,
            upstream.sum(0) if wanted[2] else None,
        )
