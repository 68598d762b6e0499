"""A cover score that starts from an image-text model's match of the frame and the article."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SCALE = 100.0  # about the temperature at which CLIP and SigLIP were trained
_DEVIATIONS = 2.0


class PretrainedMatch(nn.Module):
    """100 (cosine - what the frame scores with unrelated articles) + trust * the learned logit.

    Some frames are close to every text. A frame's cosines with the training articles have a mean and a
    deviation that follow from those articles' mean and covariance, and only the excess over them counts.
    """

    mean: Tensor
    covariance: Tensor
    trust: Tensor
    """Chosen on validation rows, since a small corpus is learned by heart. Training ignores it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("covariance", torch.zeros(size, size))
        self.register_buffer("trust", torch.ones(()))
        self.register_load_state_dict_pre_hook(_keep_what_is_not_stored)

    def calibrate(self, articles: Tensor) -> None:
        """From the embeddings [N, F] of a corpus's articles."""
        self.mean.copy_(articles.mean(0))
        self.covariance.copy_(articles.T.cov(correction=0))

    def forward(self, learned: Tensor, frames: Tensor, similarity: Tensor) -> Tensor:
        """learned and similarity are [B, N], and frames [B, N, F]. The -inf of padding stays."""
        unit = F.normalize(frames.to(self.mean.dtype), dim=2, eps=1e-6)
        variance = ((unit @ self.covariance) * unit).sum(2, dtype=learned.dtype).clamp(min=0)
        excess = similarity - (unit @ self.mean).to(learned.dtype) - _DEVIATIONS * variance.sqrt()
        trusted = learned if self.training else (self.trust * learned).where(learned > -torch.inf, learned)
        return trusted.add(excess, alpha=_SCALE)


def _keep_what_is_not_stored(match: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Models of format 1 have none of these. The first values give the plain cosine that they used."""
    if not any(name.startswith(prefix) for name in weights):
        weights |= match.state_dict(prefix=prefix)
