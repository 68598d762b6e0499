"""How close an embedding lies to everything: some frames match any text, and some texts any frame."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor, nn


class Hubness(nn.Module):
    """The mean, plus some deviations, of a unit vector's cosines with a corpus. Zero until it is fitted.

    It stays in float32 when its model goes to 16 bits: the cosines that it corrects differ by thousandths.
    """

    mean: Tensor
    covariance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("covariance", torch.zeros(size, size))

    def fit(self, corpus: Tensor) -> None:
        """From unit vectors [N, D]."""
        corpus = corpus.to(self.mean.dtype)
        with _without_autocast(corpus):
            self.mean.copy_(corpus.mean(0))
            self.covariance.copy_(corpus.T.cov(correction=0))

    def level(self, unit: Tensor, deviations: float) -> Tensor:
        """From [..., D] to [...], in float32 or wider."""
        unit = unit.to(self.mean.dtype)
        with _without_autocast(unit):
            variance = ((unit @ self.covariance) * unit).sum(-1)
            return unit @ self.mean + deviations * variance.clamp(min=0).sqrt()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_rounding(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device, torch.float32) if converted.itemsize < 4 else converted

        return super()._apply(without_rounding, recurse)


def _without_autocast(tensor: Tensor) -> torch.autocast | nullcontext[None]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
