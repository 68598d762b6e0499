"""The settings of summarising with pretrained models."""

from dataclasses import dataclass
from typing import Annotated

from fastdims.settings.base import Range, Section

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_SUMMARIZER = "facebook/bart-large-cnn"


@dataclass(frozen=True)
class Decoding(Section):
    """How a pretrained summariser searches. None takes the model's own setting.

    Example:
        >>> Decoding(beams=2, max_tokens=60)
    """

    table = "search"

    beams: Annotated[int | None, Range(1)] = None
    min_tokens: Annotated[int | None, Range(0)] = None
    """Lowered for a short text, to a quarter of its length."""
    max_tokens: Annotated[int | None, Range(4)] = None
