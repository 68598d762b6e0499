"""The three kinds of attention in DIMS, as modules."""

from typing import Any

from torch import Tensor, nn

from fastdims.ops.additive_attention import additive_attention
from fastdims.ops.checks import Arguments
from fastdims.ops.co_attention import Normalize, check_normalize, co_attention
from fastdims.ops.self_attention import LayerWeights, conditional_self_attention


class ConditionalSelfAttention(nn.Module):
    """Eq. 5-7: post-LN Transformer layers, whose output a condition vector gates.

    `layers` has the state dict of a `torch.nn.TransformerEncoder`'s.
    """

    def __init__(self, size: int, heads: int = 8, layers: int = 2, feedforward_size: int | None = None):
        super().__init__()
        if heads < 1 or size % heads:
            raise ValueError(f"heads must divide the size {size}, and {heads} does not")
        self.heads = heads
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(size, heads, feedforward_size or 2 * size, 0.0, batch_first=True)
            for _ in range(layers)
        )
        self.gate = nn.Linear(size, 1)

    def forward(self, x: Tensor, condition: Tensor, lengths: Tensor | None = None) -> Tensor:
        """x [B, G, D], condition [B, D] and lengths [B] give [B, G, D], zero on padding."""
        layers, gate = [_weights_of(layer) for layer in self.layers], self.gate
        return conditional_self_attention(x, condition, lengths, layers, gate.weight, gate.bias, self.heads)


def _weights_of(layer: Any) -> LayerWeights:
    attention = layer.self_attn
    weights = [attention.in_proj_weight, attention.in_proj_bias]
    for part in (attention.out_proj, layer.linear1, layer.linear2, layer.norm1, layer.norm2):
        weights += [part.weight, part.bias]
    return LayerWeights(*weights)


class CoAttention(nn.Module):
    """Eq. 8-10: two sequences attend to each other. The paper's form is `normalize="none"`."""

    def __init__(self, size: int, normalize: Normalize = "softmax"):
        super().__init__()
        check_normalize(normalize)
        self.normalize = normalize
        self.text = nn.Linear(size, size)
        self.video = nn.Linear(size, size)

    def forward(
        self,
        text: Tensor,
        video: Tensor,
        text_lengths: Tensor | None = None,
        video_lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """text [B, S, D] and video [B, G, D] give what each word, then each segment, reads of the other."""
        weights = (self.text.weight, self.text.bias, self.video.weight, self.video.bias)
        return co_attention(text, video, *weights, text_lengths, video_lengths, normalize=self.normalize)

    def scores(self, text: Tensor, video: Tensor) -> Tensor:
        """The dense [B, S, G] scores before any softmax and mask, for pictures."""
        scale = text.shape[-1] ** -0.5 if self.normalize == "softmax" else 1.0
        return self.text(text) @ self.video(video).mT * scale

    def extra_repr(self) -> str:
        return f"normalize={self.normalize!r}"


class AdditiveAttention(nn.Module):
    """Eq. 14-15: Bahdanau attention of one or many queries over a memory, with optional coverage."""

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
        """query [B, T, Q], memory [B, S, M] and mask [B, S] give context [B, T, M] and attention [B, T, S].

        A query [B, Q] drops T everywhere. `coverage`, shaped as the attention, is the sum of earlier steps'.
        A decoder computes `keys = self.key(memory)` once and passes it at every step.
        """
        single = isinstance(query, Tensor) and query.dim() == 2
        steps = "" if single else "T"
        arguments = Arguments(Q=self.query.in_features, M=self.key.in_features)
        arguments.floating("the module's weight", self.query.weight, "A Q")
        arguments.floating("query", query, f"B {steps} Q")
        arguments.floating("memory", memory, "B S M")
        arguments.floating("coverage", coverage, f"B {steps} S", any_precision=True)
        coverage_weight = None
        if coverage is not None:
            if self.coverage is None:
                raise ValueError("coverage needs a module made with coverage=True")
            coverage = coverage.unsqueeze(1) if single else coverage
            coverage_weight = self.coverage.weight.flatten()

        context, attention = additive_attention(
            self.query(query.unsqueeze(1) if single else query),
            self.key(memory) if keys is None else keys,
            self.score.weight.flatten(),
            memory,
            mask,
            coverage,
            coverage_weight,
        )
        return (context.squeeze(1), attention.squeeze(1)) if single else (context, attention)
