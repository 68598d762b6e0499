"""Moved to `fastdims.settings.concepts`."""

from fastdims.settings.concepts import FRAMES_PER_SEGMENT as FRAMES_PER_SEGMENT
