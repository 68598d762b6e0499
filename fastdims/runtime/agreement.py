"""Whether two ways of computing the same tensors agree, up to rounding."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.02, torch.float32: 0.02}
"""Of a result's norm. float32 leaves room for cuDNN's TF32. A broken kernel differs by about 1."""

_FEW_NUMBERS = 16


def disagreement(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float,
    rounded: Sequence[Tensor] | None = None,
) -> str | None:
    """How `actual` differs from `expected`, or None.

    `rounded` is the trusted way at the precision of `actual`. Twice its error is allowed, as for a sum
    that mostly cancels.
    """
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "its results have other shapes"
    got, wanted = _vectors(actual), _vectors(expected)
    # A gradient that is zero in theory is rounding noise in practice, so it gets a share of the others' size.
    least_size = 0.1 * median(_size(vector) for vector in wanted)
    for ours, theirs, plain in zip(got, wanted, _vectors(rounded) if rounded else wanted, strict=True):
        if not all(torch.equal(kind(ours), kind(theirs)) for kind in (torch.isnan, torch.isinf)):
            return "its results are not finite in the same positions"
        error, size = _size(ours - theirs), max(_size(theirs), least_size)
        if error > max(tolerance * size, 2 * _size(plain - theirs)):
            return f"its results differ by {error / max(size, 1e-30):.0%}"
    return None


def _vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A few numbers can be near zero by chance, so they are judged with the tensor before them."""
    vectors: list[Tensor] = []
    for tensor in tensors:
        vector = tensor.detach().float().flatten()
        if vectors and len(vector) < _FEW_NUMBERS:
            vector = torch.cat([vectors.pop(), vector])
        vectors.append(vector)
    return vectors


def _size(vector: Tensor) -> float:
    """The root mean square of the finite elements."""
    return vector.nan_to_num(0, 0, 0).norm().item() / max(len(vector), 1) ** 0.5
