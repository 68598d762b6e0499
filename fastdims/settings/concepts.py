"""The settings of a concept model."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from fastdims.errors import InputError
from fastdims.settings.base import Count, Dropout, NotNegative, Positive, Range, Section
from fastdims.settings.pretrained import Decoding

DEFAULT_CONCEPT_ENCODER = "google/siglip-base-patch16-224"
"""The model whose scores the thresholds of `concepts.presence` were chosen on."""
FRAMES_PER_SEGMENT = 3
PLAIN: dict[str, Any] = {"views": False, "discount": 0.0}
"""Frames and cosines as they come: in the paper, and with no training."""


@dataclass(frozen=True)
class ConceptConfig(Section):
    """The sizes of a concept model, and how it is trained.

    Example:
        >>> ConceptConfig(pooling="learned", epochs=4)
        >>> ConceptConfig.paper(seed=1)
    """

    table = "concepts"

    encoder: str = DEFAULT_CONCEPT_ENCODER
    views: bool = True
    """Mirror a segment's first frame and crop its last. As they come, the three are nearly one picture."""
    pooling: Literal["pretrained", "learned", "resampler"] = "resampler"
    residual: bool = True
    """Add the new pooling to the pretrained one, starting from zero. The paper replaces it."""
    width: Count = 256
    latents: Count = 8
    layers: Count = 1
    dropout: Dropout = 0.2
    discount: NotNegative = 0.6
    """The share of what a sentence scores with any training segment that is taken off its cosines."""

    batches: Literal["frames", "text", "random"] = "frames"
    """Whose k-means clusters each batch is drawn across."""
    clusters: Count = 20
    batch_size: Annotated[int, Range(2)] = 64
    epochs: Count = 8
    """Of the pooling, on cached features."""
    learning_rate: Positive = 5e-5
    logit_scale: Positive = 60.0
    """Multiplies the cosines in the loss of the pooling."""
    tune_epochs: Annotated[int, Range(0)] = 0
    """Of the encoders, before they are frozen."""
    tune_batch_size: Annotated[int, Range(2)] = 20
    tune_learning_rate: Positive = 1e-6
    seed: Annotated[int, Range(0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 32:
            raise InputError(f"width must be a multiple of 32, not {self.width}")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The model as the paper describes it, with `changes` to its fields."""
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


@dataclass(frozen=True)
class ConceptSummarySettings(Section):
    """What `concepts summarize` and `concepts evaluate` can change, with any model.

    Example:
        >>> ConceptSummarySettings().change({"top": 2, "beams": 1})
    """

    table = "concepts"

    top: Annotated[int | None, Range(1, 20)] = None
    """The most concepts that a segment gets. None is 1, or up to 3 for a short video and a long list."""
    leniency: Annotated[float, Range(-1000, 1000)] = 0.0
    """Taken off the evidence that a concept needs to count as shown."""
    search: Decoding = field(default_factory=Decoding)
