"""From an encoder's tokens to one vector: the three poolings of the paper's Table 2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.backbones.image_text import Encoded
from fastdims.concepts.config import FRAMES_PER_SEGMENT, ConceptConfig
from fastdims.concepts.features import take
from fastdims.nn.hubness import Hubness
from fastdims.ops.masks import length_mask

_DEVIATIONS = 3.0  # a wrong sentence must beat hundreds of others, so the tail of its cosines counts


class LearnedPooling(nn.Module):
    """A mean whose weights are learned."""

    def __init__(self, config: ConceptConfig) -> None:
        super().__init__()
        self.score = nn.Linear(config.width, 1, bias=False)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        weights = self.score(tokens).masked_fill(~real[..., None], -torch.inf).softmax(1)
        return (weights * tokens).sum(1)


class PerceiverResampler(nn.Module):
    """Learned queries attend to the tokens and to each other (Flamingo's, Alayrac et al. 2022)."""

    def __init__(self, config: ConceptConfig) -> None:
        super().__init__()
        self.latents = nn.Parameter(0.02 * torch.randn(config.latents, config.width))
        self.layers = nn.ModuleList(_ResamplerLayer(config.width) for _ in range(config.layers))

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        latents = self.latents.expand(len(tokens), -1, -1)
        padding = F.pad(~real, (0, len(self.latents)))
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
        latents = latents + self.attention(queries, memory, memory, padding, need_weights=True)[0]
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
        if tokens.ndim == 3:
            tokens = tokens[:, : int(encoded.lengths.max())]
        tokens = self.project(tokens if torch.is_autocast_enabled(tokens.device.type) else tokens.float())
        if tokens.ndim == 4:
            tokens = (tokens + self.frame_order[: tokens.shape[1]]).flatten(1, 2)
        pooled = self.pool(self.norm(tokens), length_mask(encoded.lengths, tokens.shape[1]))
        learned = self.output(F.layer_norm(pooled, pooled.shape[1:])).float()
        return F.normalize(
            pretrained + learned / learned.shape[1] ** 0.5 if self.residual else learned, dim=-1
        )


def pretrained_embedding(encoded: Encoded) -> Tensor:
    """Of a segment, the mean direction of its frames."""
    unit = F.normalize(encoded.pooled.float(), dim=-1)
    return F.normalize(unit.mean(1), dim=-1) if unit.ndim == 3 else unit


class Matcher(nn.Module):
    """A pooling for each encoder. `sizes` are those of a frame token, a word token and an embedding."""

    def __init__(self, config: ConceptConfig, sizes: tuple[int, int, int]) -> None:
        super().__init__()
        self.sizes = sizes
        self.segments = Pooling(config, sizes[0], sizes[2])
        self.sentences = Pooling(config, sizes[1], sizes[2])
        self.discount, self.hubness = config.discount, Hubness(sizes[2]) if config.discount else None

    def fit_discount(self, segments: Encoded, device: torch.device) -> None:
        if self.hubness:
            self.hubness.fit(_pooled(self.segments, segments, device))

    def embed(self, encoded: Encoded, device: torch.device) -> Tensor:
        """Of segments or sentences. The product of one of each is their cosine, less the discount."""
        of_segments = encoded.pooled.ndim == 3
        unit = _pooled(self.segments if of_segments else self.sentences, encoded, device)
        if not self.hubness:
            return unit
        if of_segments:
            return F.pad(unit, (0, 1), value=1)
        return torch.column_stack([unit, -self.discount * self.hubness.level(unit, _DEVIATIONS)])


@torch.no_grad()
def _pooled(pooling: Pooling, encoded: Encoded, device: torch.device) -> Tensor:
    starts = range(0, len(encoded.pooled), 128)
    return torch.cat([pooling(take(encoded, slice(start, start + 128), device)) for start in starts])
