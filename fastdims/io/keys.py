"""The keys of caches.

A key covers all that its result depends on: the settings, the state of every file that was read, and the
state of every model that was run. A failure that can pass is never stored under a key.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any


def digest(*parts: Any) -> str:
    """A short hash. Stored data is named by it, so it must never change.

    Args:
        *parts: Anything that JSON can hold.

    Returns:
        24 hexadecimal digits.

    Example:
        >>> len(digest("summary", {"beams": 4}))
        24
    """
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def file_state(file: Path | str) -> tuple[int, int] | None:
    """A value that changes when a file does.

    Args:
        file: Its path. Links are followed.

    Returns:
        Its size and its time of change in nanoseconds, or None if it cannot be reached.

    Example:
        >>> key = digest("video.mp4", file_state("video.mp4"))
    """
    try:
        state = Path(file).stat()
    except (OSError, ValueError):
        return None
    return state.st_size, state.st_mtime_ns


def model_state(name: Path | str) -> Any:
    """A value that changes when a pretrained model does. It uses no network.

    Args:
        name: A folder or a Hub name, with or without `local-dir:` or `hf-hub:`. Ask after the model has been
            loaded, as a Hub model's state is that of the copy on this machine.

    Returns:
        JSON: the name and state of each file directly in a folder, or the commit of a Hub model, or None.

    Example:
        >>> key = digest("t5-small", model_state("t5-small"))
    """
    location = os.fspath(name).removeprefix("local-dir:").removeprefix("hf-hub:")
    if (folder := Path(location).expanduser()).is_dir():
        files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
        return [(file.name, file_state(file)) for file in files]
    from huggingface_hub import constants

    repository, _, revision = location.partition("@")
    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    reference = cached / "refs" / (revision or "main")
    return reference.read_text("utf-8").strip() if reference.is_file() else revision or None
