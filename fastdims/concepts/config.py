"""The settings of Phase I."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, one_of, require, within

FRAMES_PER_SEGMENT = 3
PLAIN: dict[str, Any] = {"views": False, "discount": 0.0}
"""Frames and cosines as they come: in the paper, with no training, and in models of format 1."""


@dataclass(frozen=True)
class ConceptConfig:
    encoder: str = DEFAULT_IMAGE_TEXT_MODEL
    views: bool = True
    """Mirror a segment's first frame and crop its last. As they come, the three are nearly one picture."""
    pooling: Literal["pretrained", "learned", "resampler"] = "resampler"
    residual: bool = True
    """Add the new pooling to the pretrained one, starting from zero. The paper replaces it."""
    width: int = 256
    latents: int = 8
    layers: int = 1
    dropout: float = 0.2
    discount: float = 0.6
    """The share of what a sentence scores with any training segment that is taken off its cosines."""

    batches: Literal["frames", "text", "random"] = "frames"
    """Whose k-means clusters each batch is drawn across."""
    clusters: int = 20
    batch_size: int = 64
    epochs: int = 8
    """Of the pooling, on cached features."""
    learning_rate: float = 5e-5
    logit_scale: float = 60.0
    """Multiplies the cosines in the loss of the pooling."""
    tune_epochs: int = 0
    """Of the encoders, before they are frozen."""
    tune_batch_size: int = 20
    tune_learning_rate: float = 1e-6
    seed: int = 0

    def __post_init__(self) -> None:
        one_of(self, "pooling", "pretrained", "learned", "resampler")
        one_of(self, "batches", "frames", "text", "random")
        require(self, "width", lambda value: value > 0 and value % 32 == 0, "a multiple of 32")
        within(self, "latents layers clusters epochs", 1)
        within(self, "batch_size tune_batch_size", 2)
        require(self, "learning_rate logit_scale tune_learning_rate", lambda value: value > 0, "above 0")
        within(self, "discount tune_epochs seed", 0)
        require(self, "dropout", lambda value: 0 <= value < 1, "in [0, 1)")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        as_printed: dict[str, Any] = {
            "encoder": "hf-hub:timm/resnet50_clip.openai",
            "residual": False,
            "tune_epochs": 1,
            "tune_learning_rate": 5e-6,
            "batch_size": 20,
            "epochs": 5,
            "learning_rate": 3e-4,
            "logit_scale": 1 / 0.07,  # where CLIP's own training starts
        }
        return cls(**PLAIN | as_printed | changes)
