"""The config files behind a backbone's name."""

from functools import cached_property
from pathlib import Path
from typing import Any

from fastdims.io.files import peek_json

HUB_PREFIX, FOLDER_PREFIX = "hf-hub:", "local-dir:"


class ModelFiles:
    """Reads a folder's or a Hub repository's configs, each when it is first asked for.

    Args:
        name: A folder or a Hub name, with or without the `local-dir:` or `hf-hub:` of timm and open_clip.

    Example:
        >>> ModelFiles("timm/resnet18.a1_in1k").config["architecture"]
        'resnet18'
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.location = name.removeprefix(HUB_PREFIX).removeprefix(FOLDER_PREFIX)
        self.has_prefix = self.location != name
        is_folder = not name.startswith(HUB_PREFIX) and Path(self.location).is_dir()
        self.folder = Path(self.location) if is_folder else None
        self.complaint = "its files are not those of a timm model or of an image-text model such as CLIP"
        """What to tell the user if no kind of backbone takes it."""

    @property
    def prefixed_name(self) -> str:
        """The name as timm and open_clip take it."""
        return (FOLDER_PREFIX if self.folder else HUB_PREFIX) + self.location

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config of transformers or timm, or an empty one."""
        return self._read("config.json")

    @cached_property
    def open_clip_config(self) -> dict[str, Any]:
        """The config of open_clip, or an empty one."""
        return self._read("open_clip_config.json")

    def _read(self, file: str) -> dict[str, Any]:
        if self.folder:
            return peek_json(self.folder / file)
        if self.name.startswith(FOLDER_PREFIX) or self.location.count("/") != 1 or self.location[0] in "./":
            self.complaint = "no such folder"
            return {}
        from huggingface_hub import errors, hf_hub_download

        repository, _, revision = self.location.partition("@")
        try:
            return peek_json(Path(hf_hub_download(repository, file, revision=revision or None)))
        except Exception as error:  # the hub and its HTTP client each raise their own
            lacks_the_file = isinstance(error, errors.EntryNotFoundError) and not isinstance(
                error, errors.LocalEntryNotFoundError
            )
            if not lacks_the_file:
                self.complaint = f"no such folder, and the hub gave {type(error).__name__}"
            return {}
