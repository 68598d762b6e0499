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

    Args:
        size: D, the width of the input and the output.
        heads: Must divide `size`.
        layers: How many Transformer layers.
        feedforward_size: Twice `size` by default.

    Example:
        >>> attend = ConditionalSelfAttention(16, heads=2)
        >>> gated = attend(torch.randn(2, 3, 16), torch.randn(2, 16), torch.tensor([3, 2]))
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
        """Runs the layers, and gates their output.

        Args:
            x: [B, G, D].
            condition: [B, D].
            lengths: [B], or None for whole rows.

        Returns:
            [B, G, D], zero on padding.
        """
        layers, gate = [_weights_of(layer) for layer in self.layers], self.gate
        return conditional_self_attention(x, condition, lengths, layers, gate.weight, gate.bias, self.heads)


def _weights_of(layer: Any) -> LayerWeights:
    attention = layer.self_attn
    return LayerWeights(
        qkv_weight=attention.in_proj_weight,
        qkv_bias=attention.in_proj_bias,
        output_weight=attention.out_proj.weight,
        output_bias=attention.out_proj.bias,
        expand_weight=layer.linear1.weight,
        expand_bias=layer.linear1.bias,
        reduce_weight=layer.linear2.weight,
        reduce_bias=layer.linear2.bias,
        norm1_weight=layer.norm1.weight,
        norm1_bias=layer.norm1.bias,
        norm2_weight=layer.norm2.weight,
        norm2_bias=layer.norm2.bias,
    )


class CoAttention(nn.Module):
    """Eq. 8-10: two sequences attend to each other.

    Args:
        size: D, the width of both.
        normalize: "softmax", or "none" for the paper's form.

    Example:
        >>> words, segments = CoAttention(16)(torch.randn(2, 9, 16), torch.randn(2, 3, 16))
    """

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
        """Lets each sequence read the other.

        Args:
            text: [B, S, D].
            video: [B, G, D].
            text_lengths: [B], or None for whole rows.
            video_lengths: [B], or None.

        Returns:
            What each word reads [B, S, D], and what each segment reads [B, G, D]. Zero on padding.
        """
        return co_attention(
            text=text,
            video=video,
            text_weight=self.text.weight,
            text_bias=self.text.bias,
            video_weight=self.video.weight,
            video_bias=self.video.bias,
            text_lengths=text_lengths,
            video_lengths=video_lengths,
            normalize=self.normalize,
        )

    def scores(self, text: Tensor, video: Tensor) -> Tensor:
        """The dense scores, for pictures.

        Args:
            text: [B, S, D].
            video: [B, G, D].

        Returns:
            [B, S, G], before any softmax and mask.
        """
        scale = text.shape[-1] ** -0.5 if self.normalize == "softmax" else 1.0
        return self.text(text) @ self.video(video).mT * scale

    def extra_repr(self) -> str:
        return f"normalize={self.normalize!r}"


class AdditiveAttention(nn.Module):
    """Eq. 14-15: Bahdanau attention of one or many queries over a memory, with optional coverage.

    Args:
        query_size: Q.
        memory_size: M.
        attention_size: A, the width at which they meet; M by default.
        coverage: Whether `forward` takes the earlier steps' attention.

    Example:
        >>> context, attention = AdditiveAttention(8, 16)(torch.randn(2, 4, 8), torch.randn(2, 9, 16))
    """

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
        """Attends over the memory.

        Args:
            query: [B, T, Q]; or [B, Q], which drops T everywhere.
            memory: [B, S, M].
            mask: Boolean [B, S], true where attention may go; or None.
            coverage: [B, T, S], the sum of the earlier steps' attention; or None.
            keys: `self.key(memory)`, which a decoder computes once and passes at every step; or None.

        Returns:
            The context [B, T, M] and the attention [B, T, S].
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
            query=self.query(query.unsqueeze(1) if single else query),
            keys=self.key(memory) if keys is None else keys,
            vector=self.score.weight.flatten(),
            values=memory,
            mask=mask,
            coverage=coverage,
            coverage_weight=coverage_weight,
        )
        return (context.squeeze(1), attention.squeeze(1)) if single else (context, attention)
