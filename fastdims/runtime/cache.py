"""Where fastdims keeps what it can make again."""

import os
from pathlib import Path


def cache_home() -> Path:
    """FASTDIMS_CACHE, or else `fastdims` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastdims")
    return Path(os.environ.get("FASTDIMS_CACHE") or default).expanduser()
