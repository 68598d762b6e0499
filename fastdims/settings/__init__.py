"""Every setting and preset. Nothing here needs torch, and pydantic loads only to read a value from text."""

from fastdims.settings.base import ADDED, Range, Section
from fastdims.settings.concepts import ConceptConfig, ConceptSummarySettings
from fastdims.settings.dims import (
    PRECOMPUTED,
    DIMSConfig,
    FrameSettings,
    OptimizerSettings,
    SearchSettings,
    Settings,
    TextSettings,
    TrainingSettings,
)
from fastdims.settings.pretrained import (
    DEFAULT_HEADLINE_MODEL,
    DEFAULT_IMAGE_TEXT_MODEL,
    DEFAULT_SPEECH_MODEL,
    DEFAULT_SUMMARIZER,
    Decoding,
)

__all__ = [
    "ADDED",
    "DEFAULT_HEADLINE_MODEL",
    "DEFAULT_IMAGE_TEXT_MODEL",
    "DEFAULT_SPEECH_MODEL",
    "DEFAULT_SUMMARIZER",
    "PRECOMPUTED",
    "ConceptConfig",
    "ConceptSummarySettings",
    "DIMSConfig",
    "Decoding",
    "FrameSettings",
    "OptimizerSettings",
    "Range",
    "SearchSettings",
    "Section",
    "Settings",
    "TextSettings",
    "TrainingSettings",
]
