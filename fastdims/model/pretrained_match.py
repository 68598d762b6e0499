"""A cover score that starts from an image-text model's match of the frame and the article."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.nn.hubness import Hubness

_SCALE = 100.0  # about the temperature at which CLIP and SigLIP were trained
_DEVIATIONS = 2.0


class PretrainedMatch(Hubness):
    """100 (cosine - what the frame scores with any training article) + trust * the learned logit.

    Args:
        size: F, of the image-text model's embeddings.

    Example:
        >>> match = PretrainedMatch(768)
        >>> match.fit(article_embeddings)
        >>> logits = match(learned, frames, similarity)
    """

    trust: Tensor
    """Chosen on validation rows, since a small corpus is learned by heart. Training ignores it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("trust", torch.ones(()))

    def forward(self, learned: Tensor, frames: Tensor, similarity: Tensor) -> Tensor:
        """learned and similarity are [B, N], and frames [B, N, F]. The -inf of padding stays."""
        excess = similarity - self.level(F.normalize(frames.to(learned.dtype), dim=2), _DEVIATIONS)
        trusted = learned if self.training else (self.trust * learned).where(learned > -torch.inf, learned)
        return trusted.add(excess, alpha=_SCALE)
