"""oneDNN for large fp32 products on a CPU. On AMD's it is twice as fast as torch's own choice, MKL."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LARGE = 1 << 22  # multiply-adds
_FEW_ROWS = 16


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    count = rows.numel() // rows.shape[-1]
    eager_fp32 = rows.is_cpu and rows.dtype == torch.float32 and not torch.compiler.is_compiling()
    if not (eager_fp32 and count * weight.numel() >= _LARGE):
        return F.linear(rows, weight, bias)
    matrix = rows.flatten(0, -2)
    if count < _FEW_ROWS:  # MKL streams the weights once only with them on the left
        product = (weight @ matrix.T).T.contiguous().add_(0 if bias is None else bias)
    else:
        product = (_OneDNN.apply if _HAS_ONEDNN else F.linear)(matrix, weight, bias)
    return product.unflatten(0, rows.shape[:-1])


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (of_rows, _, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        upstream = upstream.contiguous()
        # oneDNN copies a transposed first factor, so the smaller one goes there.
        if rows.shape[1] < upstream.shape[1]:
            d_weight = _product(rows.T, upstream.T).T.contiguous()
        else:
            d_weight = _product(upstream.T, rows.T)
        return (
            _product(upstream, weight.T) if of_rows else None,
            d_weight,
            upstream.sum(0) if of_bias else None,
        )
