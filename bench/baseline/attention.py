"""The textbook forms of the three kinds of attention, with the state dicts of those in fastdims.nn."""

import torch
from torch import Tensor, nn


def _real(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return sequence.new_ones(sequence.shape[:2], dtype=torch.bool)
    return torch.arange(sequence.shape[1], device=sequence.device) < lengths[:, None]


def _masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(dim) * mask


class ConditionalSelfAttention(nn.Module):
    def __init__(self, size: int, heads: int = 8, layers: int = 2, feedforward_size: int | None = None):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(size, heads, feedforward_size or 2 * size, 0.0, batch_first=True)
            for _ in range(layers)
        )
        self.gate = nn.Linear(size, 1)

    def forward(self, x: Tensor, condition: Tensor, lengths: Tensor | None = None) -> Tensor:
        gate = self.gate(x * condition[:, None]).sigmoid()  # eq. 7
        padding = None
        if lengths is not None:
            gate = gate * _real(x, lengths)[..., None]
            padding = ~_real(x, lengths.clamp(min=1))
        for layer in self.layers:  # eq. 5-6, through scaled_dot_product_attention
            x = layer(x, src_key_padding_mask=padding)
        return x * gate


class CoAttention(nn.Module):
    def __init__(self, size: int, normalize: str = "softmax"):
        super().__init__()
        self.normalize = normalize
        self.text = nn.Linear(size, size)
        self.video = nn.Linear(size, size)

    def scores(self, text: Tensor, video: Tensor) -> Tensor:
        scores = self.text(text) @ self.video(video).mT  # eq. 8
        return scores * text.shape[-1] ** -0.5 if self.normalize == "softmax" else scores

    def forward(
        self,
        text: Tensor,
        video: Tensor,
        text_lengths: Tensor | None = None,
        video_lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        scores = self.scores(text, video)
        mask = _real(text, text_lengths)[:, :, None] & _real(video, video_lengths)[:, None]
        if self.normalize == "softmax":
            over_segments, over_words = _masked_softmax(scores, mask, 2), _masked_softmax(scores, mask, 1)
        else:
            over_segments = over_words = scores * mask
        return over_segments @ video, over_words.mT @ text  # eq. 9-10


def additive_attention(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    coverage: Tensor | None = None,
    coverage_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    features = query[:, :, None] + keys[:, None]
    if coverage is not None:
        features = features + coverage[..., None] * coverage_weight
    scores = features.tanh() @ vector
    attention = scores.softmax(2) if mask is None else _masked_softmax(scores, mask[:, None], 2)
    return attention @ values, attention


class AdditiveAttention(nn.Module):
    def __init__(
        self, query_size: int, memory_size: int, attention_size: int | None = None, coverage: bool = False
    ):
        super().__init__()
        attention_size = attention_size or memory_size
        self.query = nn.Linear(query_size, attention_size)
        self.key = nn.Linear(memory_size, attention_size, bias=False)
        self.score = nn.Linear(attention_size, 1, bias=False)
        self.coverage = nn.Linear(1, attention_size, bias=False) if coverage else None

    def forward(
        self,
        query: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        coverage: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if query.dim() == 2:
            coverage = None if coverage is None else coverage[:, None]
            context, attention = self(query[:, None], memory, mask, coverage, keys)
            return context.squeeze(1), attention.squeeze(1)
        keys = self.key(memory) if keys is None else keys
        weight = None if coverage is None else self.coverage.weight.flatten()
        vector = self.score.weight.flatten()
        return additive_attention(self.query(query), keys, vector, memory, mask, coverage, weight)
