"""Opening a model of any kind and any released format, from a folder or the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import safetensors.torch
import torch
from torch import Tensor

from fastdims.errors import InputError
from fastdims.io.files import json_bytes, reading
from fastdims.io.migrations import migrated, migrated_weights, model_kind, stamped
from fastdims.store.hub import model_folder
from fastdims.store.layout import CONFIG, FILES, WEIGHTS

Kind = Literal["dims", "concepts"]
_COMMANDS = {"dims": "fastdims train", "concepts": "fastdims concepts train"}


@dataclass(frozen=True)
class StoredModel:
    """A model's folder, seen in today's format.

    Example:
        >>> stored = StoredModel.open("model", "concepts")
        >>> stored.header["config"], stored.weights()
    """

    path: Path
    kind: Kind
    version: int
    """Of the format that it was stored in."""
    header: dict[str, Any]
    """Its `config.json`."""

    @classmethod
    def open(cls, folder_or_hub_id: Path | str, kind: Kind) -> Self:
        """Finds a model, and refuses one of another kind or of a newer format.

        Args:
            folder_or_hub_id: A folder, or `owner/name` on the Hugging Face Hub.
            kind: The kind that is wanted.
        """
        path = model_folder(folder_or_hub_id, list(FILES[kind]))
        if not (config := path / CONFIG).is_file():
            raise InputError(f"{path}: not a model folder, as it has no {CONFIG}")
        with reading(config):
            header = json.loads(config.read_bytes())
            # A damaged or newer config of ours is better reported as that.
            found = model_kind(header) or (kind if "format_version" in header else None)
        if found != kind:
            origin = f", but by `{_COMMANDS[found]}`" if found in _COMMANDS else ""
            raise InputError(f"{path}: not a model made by `{_COMMANDS[kind]}`{origin}")
        return cls(path, kind, header["format_version"], migrated(kind, header, config))

    def weights(self, file: Path | None = None) -> dict[str, Tensor]:
        """The model's weights, or those in one of its other files, such as a kept epoch's."""
        with reading(file := file or self.path / WEIGHTS):
            weights = migrated_weights(
                self.kind, self.version, self.header, safetensors.torch.load_file(file)
            )
        if not all_finite(weights):
            raise InputError(f"{file}: damaged (a weight is not finite)")
        return weights


def config_bytes(kind: Kind, header: dict[str, Any]) -> bytes:
    """The content of a model's `config.json`: `header`, after the format's version and the kind."""
    return json_bytes(stamped(kind, {"kind": kind} | header))


def weights_bytes(weights: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file. Raises `Diverged` if a value is not finite."""
    if not all_finite(weights):
        raise Diverged
    return safetensors.torch.save(
        {name: value.cpu().contiguous() for name, value in weights.items()}, metadata
    )


def write_model(staged: Path, kind: Kind, header: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Writes a model's config and weights into the folder that `saving_model` yields."""
    (staged / WEIGHTS).write_bytes(weights_bytes(weights))
    (staged / CONFIG).write_bytes(config_bytes(kind, header))


def all_finite(tensors: dict[str, Tensor]) -> bool:
    """Whether no tensor holds NaN or an infinity."""
    extremes = (torch.stack(tensor.aminmax()) for tensor in tensors.values() if tensor.numel())
    return all(pair.isfinite().all() for pair in extremes)


class Diverged(InputError):
    """A loss or a weight is not finite."""

    def __str__(self) -> str:
        return "training diverged, and nothing that is not finite was saved; lower the learning_rate"
