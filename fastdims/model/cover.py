"""The cover frame selector (eq. 19-23)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.model.batch import Batch
from fastdims.model.config import DIMSConfig
from fastdims.model.encoding import Encoding
from fastdims.ops.masks import length_mask

_SIMILARITY_SCALE = 100.0  # about the temperature at which CLIP and SigLIP were trained


class CoverSelector(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config = config
        width = 2 * config.hidden_size
        self.fusion_gates = nn.Linear(width, 2)
        self.score = nn.Linear(width, 1)
        if config.frame_matching:
            self.wanted = nn.Linear(config.embedding_size, width)

    def forward(self, encoding: Encoding, batch: Batch) -> Tensor:
        """[B, N]: the logit of eq. 20, and -inf on padding."""
        frames, conditional, aware = (
            encoding.frames,
            encoding.conditional_segments,
            encoding.article_aware_segments,
        )
        assert frames is not None and conditional is not None
        assert batch.frames is not None and batch.frame_count is not None
        first, second = self.fusion_gates(encoding.article).sigmoid()[:, None, None].split(1, 3)  # eq. 21-22
        fused = frames.lerp(conditional[:, :, None], first)  # eq. 19
        if aware is not None:
            fused = fused.addcmul(second, aware[:, :, None] - frames)
        logits = self.score(fused).flatten(1)
        if self.config.frame_matching:
            mask = length_mask(batch.source_length, batch.source.shape[1])
            mean_word = (encoding.embedded * mask[..., None]).sum(1) / batch.source_length.clamp(min=1)[
                :, None
            ]
            logits = logits + (frames.flatten(1, 2) @ self.wanted(mean_word)[..., None]).squeeze(2)
        logits = logits[:, : batch.frames.shape[1]].to(torch.promote_types(logits.dtype, torch.float32))
        if self.config.pretrained_similarity and batch.similarity is not None:
            logits = logits.add(batch.similarity, alpha=_SIMILARITY_SCALE)
        return logits.where(length_mask(batch.frame_count, logits.shape[1]), -torch.inf)

    def loss(self, logits: Tensor, cover: Tensor) -> Tensor:
        if self.config.cover_loss == "softmax":
            finite = logits.clamp(min=torch.finfo(logits.dtype).min)  # a row with no frames must not give NaN
            return F.cross_entropy(finite, cover, ignore_index=-1, reduction="sum")
        scores, positive = (
            logits.sigmoid(),
            torch.arange(logits.shape[1], device=cover.device) == cover[:, None],
        )
        hinge = (scores - (scores * positive).sum(1, keepdim=True) + self.config.margin).relu()  # eq. 23
        return hinge.where(~positive & (logits != -torch.inf) & (cover >= 0)[:, None], 0).sum()
