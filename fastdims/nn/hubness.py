"""How close an embedding lies to everything: some frames match any text, and some texts any frame."""

import torch
from torch import Tensor, nn


class Hubness(nn.Module):
    """The mean, plus some deviations, of a unit vector's cosines with a corpus. Zero until it is fitted."""

    mean: Tensor
    covariance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("covariance", torch.zeros(size, size))

    def fit(self, corpus: Tensor) -> None:
        """From unit vectors [N, D]."""
        self.mean.copy_(corpus.mean(0))
        self.covariance.copy_(corpus.T.cov(correction=0))

    def level(self, unit: Tensor, deviations: float) -> Tensor:
        """From [..., D] to [...], in fp32 or wider."""
        unit, exact = unit.to(self.mean.dtype), torch.promote_types(self.mean.dtype, torch.float32)
        variance = ((unit @ self.covariance) * unit).sum(-1, dtype=exact)
        return unit @ self.mean + deviations * variance.clamp(min=0).sqrt()
