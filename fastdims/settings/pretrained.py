"""The settings of summarising with pretrained models."""

from dataclasses import dataclass
from typing import Annotated

from fastdims.errors import InputError
from fastdims.settings.base import Range, Section

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip2-base-patch16-224"
DEFAULT_HEADLINE_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_SPEECH_MODEL = "openai/whisper-small"
DEFAULT_SUMMARIZER = "facebook/bart-large-cnn"


@dataclass(frozen=True)
class Decoding(Section):
    """How a pretrained summariser searches. None takes the model's own setting.

    Example:
        >>> Decoding(beams=2, max_length=60)
    """

    table = "search"

    beams: Annotated[int | None, Range(1, 32)] = None
    min_length: Annotated[int | None, Range(0)] = None
    """In tokens. It is lowered for a short text, to a quarter of that text's length."""
    max_length: Annotated[int | None, Range(4)] = None
    """In tokens, with the start and end marks."""
    length_penalty: Annotated[float | None, Range(0)] = None
    """A finished summary scores its log-probability over `tokens ** length_penalty`."""
    no_repeat_ngram: Annotated[int | None, Range(0)] = None
    """No run of this many tokens appears twice; 0 allows any."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length and self.max_length and self.min_length > self.max_length:
            raise InputError(f"min_length must be from 0 to max_length, not {self.min_length}")
