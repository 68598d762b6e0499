"""The sizes and switches of DIMS."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from fastdims.errors import InputError
from fastdims.settings import one_of, require, within

PAD, UNK, BOS, EOS = range(4)
"""The first four ids of every vocabulary."""


@dataclass(frozen=True)
class DIMSConfig:
    vocab_size: int = 50_000
    embedding_size: int = 128
    hidden_size: int = 128
    """Of one LSTM direction: words and segments are twice as wide."""
    frame_feature_size: int = 2048
    """Of the backbone's output; 0 for a model that sees no video."""
    segment_length: int = 5
    attention_layers: int = 2
    attention_heads: int = 8

    summary: bool = True
    """False is the paper's cover-only ablation."""
    cover: bool = True
    """False is the paper's text-only ablation: the video is still read, but no cover is chosen."""
    global_attention: bool = True
    """False is DIMS-G."""
    conditional_self_attention: bool = True
    """False is DIMS-S."""

    co_attention: Literal["none", "softmax"] = "softmax"
    output_activation: Literal["sigmoid", "tanh"] = "tanh"
    frame_matching: bool = True
    """Add a frame-article cosine to the cover score, which eq. 19-20 leave linear in the frame."""
    pretrained_similarity: bool = False
    """Start the cover score from `Batch.similarity`, an image-text model's match."""
    cover_loss: Literal["hinge", "softmax"] = "softmax"
    margin: float = 0.1
    coverage_weight: float = 0.5
    label_smoothing: float = 0.0
    dropout: float = 0.3
    word_dropout: float = 0.1
    """The share of words that training reads as unknown, so that the pointer learns from context."""

    def __post_init__(self) -> None:
        sizes = "embedding_size hidden_size segment_length attention_layers attention_heads"
        within(self, sizes, 1)
        require(self, "vocab_size", lambda value: value > EOS, f"above {EOS}")
        within(self, "frame_feature_size margin coverage_weight", 0)
        require(self, "dropout word_dropout label_smoothing", lambda value: 0 <= value < 1, "in [0, 1)")
        one_of(self, "co_attention", "none", "softmax")
        one_of(self, "output_activation", "sigmoid", "tanh")
        one_of(self, "cover_loss", "hinge", "softmax")
        if 2 * self.hidden_size % self.attention_heads:
            raise InputError("attention_heads must divide twice the hidden_size")
        if not (self.summary or self.chooses_cover):
            raise InputError("the model needs a task: a summary, or a cover with frames to choose from")

    @property
    def sees_video(self) -> bool:
        return self.frame_feature_size > 0 and (self.cover or self.global_attention)

    @property
    def chooses_cover(self) -> bool:
        return self.frame_feature_size > 0 and self.cover

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The model as the paper describes it."""
        as_printed: dict[str, Any] = {
            "co_attention": "none",
            "output_activation": "sigmoid",
            "frame_matching": False,
            "cover_loss": "hinge",
            "coverage_weight": 0.0,
            "dropout": 0.0,
            "word_dropout": 0.0,
        }
        return cls(**as_printed | changes)
