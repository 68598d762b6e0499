"""The settings of Phase I."""

from fastdims.settings.concepts import PLAIN as PLAIN
from fastdims.settings.concepts import ConceptConfig as ConceptConfig

FRAMES_PER_SEGMENT = 3
