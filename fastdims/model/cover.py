"""The cover frame selector (eq. 19-23)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.model.batch import Batch
from fastdims.model.config import DIMSConfig
from fastdims.model.encoding import Encoding
from fastdims.model.pretrained_match import PretrainedMatch
from fastdims.ops.cover_logits import cover_logits
from fastdims.ops.masks import length_mask


class CoverSelector(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config = config
        width = 2 * config.hidden_size
        self.fusion_gates = nn.Linear(width, 2)
        self.score = nn.Linear(width, 1)
        if config.frame_matching:
            self.wanted = nn.Linear(config.embedding_size, width)
        self.match = PretrainedMatch(config.frame_feature_size) if config.pretrained_similarity else None

    def forward(self, encoding: Encoding, batch: Batch) -> Tensor:
        """[B, N]: the logit of eq. 20, and -inf on padding."""
        assert encoding.frames is not None and encoding.conditional_segments is not None
        assert batch.frames is not None and batch.frame_count is not None
        wanted = None
        if self.config.frame_matching:
            mask = length_mask(batch.source_length, batch.source.shape[1])
            total = (encoding.embedded * mask[..., None]).sum(1)
            wanted = self.wanted(total / batch.source_length.clamp(min=1)[:, None])
        logits = cover_logits(
            encoding.frames,
            batch.frame_count,
            encoding.conditional_segments,
            encoding.article_aware_segments,
            self.fusion_gates(encoding.article),  # eq. 21-22
            self.score.weight,
            self.score.bias,
            wanted,
        )[:, : batch.frames.shape[1]]
        if self.match and batch.similarity is not None:
            return self.match(logits, batch.frames, batch.similarity)
        return logits

    def loss(self, logits: Tensor, cover: Tensor) -> Tensor:
        if self.config.cover_loss == "softmax":
            finite = logits.clamp(min=torch.finfo(logits.dtype).min)  # a row with no frames must not give NaN
            return F.cross_entropy(finite, cover, ignore_index=-1, reduction="sum")
        scores, negative = logits.sigmoid(), (logits > -torch.inf) & (cover >= 0)[:, None]
        negative.scatter_(1, cover.clamp(min=0)[:, None], False)
        minus_positive = F.nll_loss(scores, cover, ignore_index=-1, reduction="none")[:, None]
        return ((scores + minus_positive + self.config.margin).relu() * negative).sum()  # eq. 23
