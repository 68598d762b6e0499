"""What a backbone is, found once from its files. Models and prepared data store the answer."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from fastdims.backbones.backbone import KINDS, Backbone
from fastdims.backbones.files import FOLDER_PREFIX, ModelFiles
from fastdims.errors import InputError
from fastdims.io.keys import file_state, model_state
from fastdims.settings import FrameSettings

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of a file of weights, so that hashing it takes milliseconds


@dataclass(frozen=True)
class BackboneDescription:
    """A backbone's kind, and where it comes from.

    Example:
        >>> description = BackboneDescription.of("google/siglip-base-patch16-224")
        >>> description.kind, description.network.reads_text
        ('image-text', True)
        >>> backbone = description.load(FrameSettings(), torch.device("cpu"))
    """

    kind: str
    """A key of `KINDS`."""
    source: str
    """The name by which its library loads it."""
    weights: str | None = None
    """A hash of its weights, if it came from a folder."""
    commit: str | None = None
    """If it came from the Hub."""
    copy: Path | None = field(default=None, compare=False)
    """The file in a model's folder that it is loaded from instead. It is not stored."""

    @classmethod
    def of(cls, name: str) -> Self:
        """Describes what a user's `--backbone` names. Of a Hub model, this fetches only the configs."""
        files = ModelFiles(name)
        if name in KINDS and not KINDS[name].has_files:
            return cls(name, name)
        for kind, network in KINDS.items():
            if source := network.source_in(files):
                described = cls(kind, source)
                if described.folder:
                    described = described._at(described.folder) if network.reads_text else described
                    return replace(described, weights=_weights_hash(Path(files.location)))
                return replace(described, commit=model_state(source)) if "/" in source else described
        raise InputError(f"cannot load the backbone {name}: {files.complaint}")

    @property
    def network(self) -> type[Backbone]:
        """Its class, which says what it can do."""
        return KINDS[self.kind]

    @property
    def folder(self) -> Path | None:
        """Its source, if that is a folder on this machine. One that only shares its name is not."""
        files = ModelFiles(self.source)
        return files.folder if files.has_prefix or self.network.reads_text else None

    def found_from(self, model: Path, name: str) -> Self:
        """A stored description, with the absolute path of a backbone that the model's folder has no copy of.

        Args:
            model: The model's folder.
            name: What the user named the backbone. If the stored folder is gone, this path is tried from each
                folder above the model, since the two may have been moved together.
        """
        if not self.network.reads_text:
            return self
        if self.folder:
            return self._at(self.folder)
        nearby = (parent / ModelFiles(name).location for parent in model.resolve().parents)
        for folder in filter(Path.is_dir, nearby) if self.weights else ():
            if _weights_hash(folder) == self.weights:
                return self._at(folder)
        return self

    def _at(self, folder: Path) -> Self:
        prefix = FOLDER_PREFIX if self.source.startswith(FOLDER_PREFIX) else ""
        return replace(self, source=f"{prefix}{folder.absolute()}")

    def stored(self) -> dict[str, Any]:
        """JSON from which the constructor makes it again."""
        return {"kind": self.kind, "source": self.source, "weights": self.weights, "commit": self.commit}

    def as_key(self) -> list[Any]:
        """JSON that changes when its features would."""
        if self.copy:
            origin_unknown = ModelFiles(self.source).has_prefix and not (self.weights or self.commit)
            return [self.kind, self.weights, file_state(self.copy) if origin_unknown else self.commit]
        on_the_hub = "/" in self.source and not (self.weights or self.folder)
        return [self.kind, self.weights, model_state(self.source) if on_the_hub else None]

    def matches(self, stored: dict[str, Any]) -> bool:
        """False if a stored description is known to give other features."""
        weights = {self.weights, stored.get("weights")} - {None}
        return self.kind == stored["kind"] and len(weights) < 2

    def load(self, frames: FrameSettings, device: torch.device) -> Backbone:
        """The network, ready to run on `device`, for frames of the size in `frames`."""
        if self.copy:
            return self.network.restore(self.copy, device)
        if self.weights and self.folder and _weights_hash(self.folder) != self.weights:
            raise InputError(
                f"{self.folder}: the backbone's weights have changed since they made the features"
            )
        return self.network.load(self.source, frames, device)


def _weights_hash(folder: Path) -> str:
    found = hashlib.sha256()
    for path in sorted(
        file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES and file.is_file()
    ):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()[:24]
