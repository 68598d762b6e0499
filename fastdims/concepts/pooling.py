"""From an encoder's tokens to one vector: the three poolings of the paper's Table 2."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.backbones.image_text import Encoded
from fastdims.concepts.features import take
from fastdims.nn.hubness import Hubness
from fastdims.ops.masks import length_mask
from fastdims.settings.concepts import FRAMES_PER_SEGMENT, ConceptConfig

_DEVIATIONS = 3.0  # a wrong sentence must beat hundreds of others, so the tail of its cosines counts
_ROWS_PER_BATCH = 128


class Sizes(NamedTuple):
    """The widths of an image-text model's outputs."""

    frame_token: int
    word_token: int
    embedding: int


class LearnedPooling(nn.Module):
    """A mean whose weights are learned."""

    def __init__(self, config: ConceptConfig) -> None:
        super().__init__()
        self.score = nn.Linear(config.width, 1, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = self.score(tokens).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return (weights * tokens).sum(1)


class PerceiverResampler(nn.Module):
    """Learned queries attend to the tokens and to each other (Flamingo's, Alayrac et al. 2022)."""

    def __init__(self, config: ConceptConfig) -> None:
        super().__init__()
        self.latents = nn.Parameter(0.02 * torch.randn(config.latents, config.width))
        self.layers = nn.ModuleList(_ResamplerLayer(config.width) for _ in range(config.layers))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        latents = self.latents.expand(len(tokens), -1, -1)
        padding = F.pad(~mask, (0, len(self.latents)))
        for layer in self.layers:
            latents = layer(latents, tokens, padding)
        return latents.mean(1)


class _ResamplerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, width // 32, batch_first=True)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, latents: Tensor, tokens: Tensor, padding: Tensor) -> Tensor:
        queries = self.norm(latents)
        memory = torch.cat([tokens, queries], dim=1)
        # Asking for the weights takes plain products, which for so few queries beat the fused kernel.
        attended, _ = self.attention(queries, memory, memory, key_padding_mask=padding, need_weights=True)
        latents = latents + attended
        return latents + self.feedforward(latents)


class Pooling(nn.Module):
    """Unit vectors [N, size] of sentences, or of segments of up to three frames."""

    def __init__(self, config: ConceptConfig, token_size: int, size: int) -> None:
        super().__init__()
        self.residual = config.residual
        self.pool = None
        if config.pooling != "pretrained":
            self.project = nn.Linear(token_size, config.width)
            self.frame_order = nn.Parameter(torch.zeros(FRAMES_PER_SEGMENT, 1, config.width))
            self.norm = nn.Sequential(nn.LayerNorm(config.width), nn.Dropout(config.dropout))
            self.pool = (PerceiverResampler if config.pooling == "resampler" else LearnedPooling)(config)
            self.output = nn.Linear(config.width, size)
            if config.residual:
                nn.init.zeros_(self.output.weight)
                nn.init.zeros_(self.output.bias)

    def forward(self, encoded: Encoded) -> Tensor:
        pretrained = pretrained_embedding(encoded)
        if self.pool is None:
            return pretrained
        tokens = encoded.tokens
        of_frames = tokens.ndim == 4
        if not of_frames:
            tokens = tokens[:, : int(encoded.lengths.max())]
        tokens = self.project(tokens if torch.is_autocast_enabled(tokens.device.type) else tokens.float())
        if of_frames:
            tokens = (tokens + self.frame_order[: tokens.shape[1]]).flatten(1, 2)
        pooled = self.pool(self.norm(tokens), length_mask(encoded.lengths, tokens.shape[1]))
        learned = self.output(F.layer_norm(pooled, pooled.shape[1:])).float()
        if self.residual:
            learned = pretrained + learned / learned.shape[1] ** 0.5
        return F.normalize(learned, dim=-1)

    @torch.no_grad()
    def in_batches(self, encoded: Encoded, device: torch.device) -> Tensor:
        """The forward pass, for features that may not fit the device at once."""
        starts = range(0, len(encoded.pooled), _ROWS_PER_BATCH)
        return torch.cat(
            [self(take(encoded, slice(start, start + _ROWS_PER_BATCH), device)) for start in starts]
        )


def mean_of_frames(segments: Encoded) -> Tensor:
    """[N, D]. Its product with a sentence's pretrained embedding is the mean of the frames' cosines."""
    return F.normalize(segments.pooled.float(), dim=-1).mean(1)


def pretrained_embedding(encoded: Encoded) -> Tensor:
    """Unit vectors [N, D] of sentences or segments, by the encoder's own pooling."""
    of_frames = encoded.pooled.ndim == 3
    return F.normalize(mean_of_frames(encoded) if of_frames else encoded.pooled.float(), dim=-1)


class Matcher(nn.Module):
    """A pooling for each encoder, and the discount on sentences that lie close to every segment."""

    def __init__(self, config: ConceptConfig, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.discount = sizes, config.discount
        self.segments = Pooling(config, sizes.frame_token, sizes.embedding)
        self.sentences = Pooling(config, sizes.word_token, sizes.embedding)
        self.hubness = Hubness(sizes.embedding) if config.discount else None

    def embed_segments(self, encoded: Encoded, device: torch.device) -> Tensor:
        """Unit vectors [N, D]."""
        return self.segments.in_batches(encoded, device)

    def embed_sentences(self, encoded: Encoded, device: torch.device) -> Tensor:
        """Unit vectors [N, D]. A discount is one more column, which `scores` adds to the cosines."""
        unit = self.sentences.in_batches(encoded, device)
        if not self.hubness:
            return unit
        return torch.column_stack([unit, -self.discount * self.hubness.level(unit, _DEVIATIONS)])

    def scores(self, segments: Tensor, sentences: Tensor) -> Tensor:
        """[segments, sentences]: the cosines, less each sentence's discount."""
        if self.hubness:
            segments = F.pad(segments, (0, 1), value=1)
        return segments @ sentences.T
