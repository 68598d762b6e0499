"""Matrix products by the fastest library at hand."""

import torch
from torch import Tensor
from torch.nn import functional as F

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_SMALLEST_ONEDNN_PRODUCT = 1 << 22  # multiply-adds; under it, the call costs more than it saves


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of a matrix, with no gradient. Torch's own CPU choice, MKL, is half as fast on AMD."""
    if _suits_onednn(rows, rows.shape[0] * weight.numel()) and (
        weight.is_contiguous() or weight.T.is_contiguous()
    ):
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def project_each(rows: Tensor, weights: Tensor) -> Tensor:
    """`project` for each of a batch of matrices."""
    # One call of MKL takes the whole batch, so oneDNN must gain more to be worth one each.
    if len(rows) and _suits_onednn(rows, rows.shape[1] * weights.shape[1:].numel() // 8):
        return torch.stack([project(*pair) for pair in zip(rows, weights, strict=True)])
    return rows.bmm(weights.mT)


def _suits_onednn(rows: Tensor, multiply_adds: int) -> bool:
    return (
        _HAS_ONEDNN
        and rows.is_cpu
        and rows.dtype == torch.float32
        and multiply_adds >= _SMALLEST_ONEDNN_PRODUCT
        and bool(torch.backends.mkldnn.enabled)
    )


def row_products(matrices: Tensor, vector: Tensor) -> Tensor:
    """`matrices @ vector`, from [N, R, C] to [N, 1, R].

    As a batch, each thread reads the matrices that it just wrote. MKL would give the plain product to one.
    """
    return vector.expand(len(matrices), 1, -1).bmm(matrices.mT)
