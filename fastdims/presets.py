"""Names whose home is `fastdims.settings`."""

from fastdims.io.config import read_changes
from fastdims.settings import PRECOMPUTED, FrameSettings, Settings, TextSettings

__all__ = ["PRECOMPUTED", "FrameSettings", "Settings", "TextSettings", "preset", "read_changes"]

preset = Settings.preset
