"""Matrix products with their gradients.

Large float32 products on the CPU go to the C++ kernels, or without them to oneDNN: torch's own choice, MKL,
is half as fast on AMD.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fastdims import native
from fastdims.ops.dispatch import custom_op, runs_natively
from fastdims.ops.masks import length_mask

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST_MULTIPLY_ADDS = 1 << 22  # under it, the call from Python costs more than it saves
_ROWS_PER_READING = 16  # reading the weights takes as long as multiplying this many rows by them


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
    """`F.linear`.

    Given `lengths` [B], `rows` [B, ..., T, I] are padded sequences. The CPU kernels skip the padding, as if
    it were zeros that need no gradient.
    """
    multiply_adds = max(rows.numel(), _ROWS_PER_READING * rows.shape[-1]) * len(weight)
    if not _has_choice(rows, weight) or rows.dim() < 2 or multiply_adds < _FEWEST_MULTIPLY_ADDS:
        return F.linear(rows, weight, bias)
    product = _Product.apply(rows.flatten(0, -2), weight.T, bias, _real_rows(rows, lengths))
    return product.unflatten(0, rows.shape[:-1])


def weight_gradient(d_outputs: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """That of `linear`, from `rows` [B, T, I] and `d_outputs` [B, T, O], which are zero on padding."""
    left, right = d_outputs.flatten(0, 1).T, rows.flatten(0, 1)
    if not _has_choice(left, right) or len(left) * right.numel() < _FEWEST_MULTIPLY_ADDS:
        return left @ right
    return _matmul(left, right, real_depth=_real_rows(rows, lengths))


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`."""
    if _has_choice(left, right) and left.numel() * right.shape[-1] >= _FEWEST_MULTIPLY_ADDS:
        return _Product.apply(left, right, None, None)
    return torch.bmm(left, right)


def _has_choice(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return left.is_cpu and right.is_cpu and left.dtype == right.dtype == torch.float32


def _real_rows(rows: Tensor, lengths: Tensor | None) -> Tensor | None:
    """A flat mask of the rows that are not padding, if the kernels are there to use it."""
    if lengths is None or not runs_natively(rows):
        return None
    batch, *between, steps, _ = rows.shape
    return length_mask(lengths.view(batch, *(1 for _ in between)), steps).expand(rows.shape[:-1]).flatten()


def _matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    real_rows: Tensor | None = None,
    real_depth: Tensor | None = None,
) -> Tensor:
    """`left @ right + bias`, of two matrices or two batches of them, in any layout. See csrc/cpu/matmul.h."""
    if runs_natively(left):
        return _native_matmul(left, right, bias, real_rows, real_depth)
    if left.dim() > 2:
        return torch.bmm(left, right)
    if len(left) < _ROWS_PER_READING:  # MKL reads the weights once only with them on the left
        return torch.add((right.T @ left.T).T, 0 if bias is None else bias, out=_empty_product(left, right))
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if _HAS_ONEDNN and torch.backends.mkldnn.enabled and is_dense and left.numel() and right.numel():
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return F.linear(left, right.T, bias)


def _empty_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


@custom_op(_empty_product)
def _native_matmul(
    left: Tensor, right: Tensor, bias: Tensor | None, real_rows: Tensor | None, real_depth: Tensor | None
) -> Tensor:
    out = _empty_product(left, right)
    native.call(
        "matmul", left=left, right=right, bias=bias, real_rows=real_rows, real_depth=real_depth, out=out
    )
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, real: Tensor | None) -> Tensor:
        ctx.save_for_backward(left, right, real)
        return _matmul(left, right, bias, real_rows=real)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """A transposed input gets a transposed gradient, so that no sum of them is strided."""
        (left, right, real), (needs_left, needs_right, needs_bias, _) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        d_left = d_right = None
        if needs_left and (left.stride(-1) == 1 or real is not None):
            d_left = _matmul(upstream, right.mT, real_rows=real)
        elif needs_left:
            d_left = _matmul(right, upstream.mT).mT
        if needs_right and right.stride(-1) == 1:
            d_right = _matmul(left.mT, upstream, real_depth=real)
        elif needs_right:
            d_right = _matmul(upstream.mT, left, real_depth=real).mT
        return d_left, d_right, upstream.sum(0) if needs_bias else None, None
