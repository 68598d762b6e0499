"""The cover frame selector (eq. 19-23)."""

from torch import Tensor, nn

from fastdims.model.batch import Batch
from fastdims.model.config import DIMSConfig
from fastdims.model.encoding import Encoding
from fastdims.model.pretrained_match import PretrainedMatch
from fastdims.ops.cover_logits import cover_logits
from fastdims.ops.cover_loss import cover_loss


class CoverSelector(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config = config
        width = 2 * config.hidden_size
        self.fusion_gates = nn.Linear(width, 2)
        self.score = nn.Linear(width, 1)
        if config.frame_matching:
            self.wanted = nn.Linear(config.embedding_size, width)  # the query; models store this name
        self.match = PretrainedMatch(config.frame_feature_size) if config.pretrained_similarity else None

    def forward(self, encoding: Encoding, batch: Batch) -> Tensor:
        """[B, N]: the logit of eq. 20, and -inf on padding."""
        assert encoding.frames is not None and encoding.conditional_segments is not None
        assert batch.frames is not None and batch.frame_count is not None
        logits = cover_logits(
            frames=encoding.frames,
            frame_count=batch.frame_count,
            conditional=encoding.conditional_segments,
            aware=encoding.article_aware_segments,
            fusion_logits=self.fusion_gates(encoding.article),  # eq. 21-22
            weight=self.score.weight,
            bias=self.score.bias,
            query=self.wanted(encoding.mean_word) if self.config.frame_matching else None,
        )[:, : batch.frames.shape[1]]
        if self.match and batch.similarity is not None:
            return self.match(logits, batch.frames, batch.similarity)
        return logits

    def loss(self, logits: Tensor, cover: Tensor) -> Tensor:
        margin = self.config.margin if self.config.cover_loss == "hinge" else None  # eq. 23
        return cover_loss(logits, cover, margin)
