"""A model as a folder: its settings, vocabulary, weights and backbone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from fastdims.backbones.backbone import Backbone, load_backbone
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.files import read_versioned, reading, write_bytes, write_json
from fastdims.model.batch import Batch
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Prediction, Predictor
from fastdims.settings import Settings
from fastdims.store.hub import model_folder
from fastdims.text.words import TOKENIZER

FORMAT_VERSION = 2
CONFIG, VOCABULARY = "config.json", "vocabulary.json"
WEIGHTS, BACKBONE = "model.safetensors", "backbone.safetensors"
TUNED = "backbone."
"""Starts the names of the weights of a backbone that was trained with the model."""


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    settings: Settings
    vocabulary: Vocabulary

    @classmethod
    def open(cls, folder_or_hub_id: Path | str) -> Self:
        path = model_folder(folder_or_hub_id, [CONFIG, VOCABULARY, WEIGHTS, BACKBONE])
        if not (path / CONFIG).is_file():
            raise InputError(f"{path}: not a model folder, as it has no {CONFIG}")
        config = read_versioned(path / CONFIG, FORMAT_VERSION)
        with reading(path / CONFIG):
            if config["tokenizer"] != TOKENIZER:
                raise InputError(
                    f"{path}: this release has no tokenizer {config['tokenizer']}; upgrade fastdims"
                )
            try:
                settings = Settings().change({name: config[name] for name in asdict(Settings())})
            except InputError as error:
                raise InputError(f"{path / CONFIG}: {error}") from None
        vocabulary = Vocabulary.load(path / VOCABULARY)
        if len(vocabulary) != settings.model.vocab_size:
            raise InputError(f"{path / VOCABULARY}: {len(vocabulary)} words, not {settings.model.vocab_size}")
        return cls(path, settings, vocabulary)

    def for_inference(self, changes: Mapping[str, Any]) -> Self:
        """With changes to the settings that the weights do not depend on."""
        free = (
            "search.",
            "text.source_length",
            "frames.sampler",
            "frames.count",
            "frames.step",
            "frames.tolerance",
        )
        if fixed := [key for key in Settings.flatten(changes) if not key.startswith(free)]:
            raise InputError(f"{fixed[0]} was fixed when the model was trained")
        return replace(self, settings=self.settings.change(changes))

    def save(self, backbone: bytes | None) -> None:
        """All but the weights."""
        if backbone:
            write_bytes(self.path / BACKBONE, backbone)
        self.vocabulary.save(self.path / VOCABULARY)
        header = {"format_version": FORMAT_VERSION, "tokenizer": TOKENIZER}
        write_json(self.path / CONFIG, header | asdict(self.settings))

    @property
    def saved_backbone(self) -> Path | None:
        return path if (path := self.path / BACKBONE).exists() else None

    def weights(self, file: Path | None = None) -> dict[str, Tensor]:
        with reading(file := file or self.path / WEIGHTS):
            weights = safetensors.torch.load_file(file)
        if not all_finite(weights):
            raise InputError(f"{file}: damaged (a weight is not finite)")
        return weights


class LoadedModel:
    """Weights, ready to predict on a device."""

    def __init__(self, folder: ModelFolder, weights: dict[str, Tensor], device: torch.device):
        settings, self.device, self._file = folder.settings, device, folder.path / WEIGHTS
        self.tuned_backbone: Backbone | None = None
        # Building a module draws random numbers, which are the caller's.
        with torch.random.fork_rng(devices=[]):
            self.predictor = Predictor(DIMS(settings.model).eval(), settings.search, device)
            if settings.frames.train_backbone:
                self.tuned_backbone = load_backbone(settings.frames, device, folder.saved_backbone)
        self.load(weights)

    def load(self, weights: dict[str, Tensor]) -> None:
        """In place, so that the graphs that were captured go on serving."""
        tuned = {name.removeprefix(TUNED): value for name, value in weights.items() if name.startswith(TUNED)}
        own = {name: value for name, value in weights.items() if not name.startswith(TUNED)}
        with reading(self._file):
            self.predictor.model.load_state_dict(own)
            if self.tuned_backbone:
                self.tuned_backbone.load_state_dict(tuned)

    def __call__(self, batch: Batch) -> Prediction:
        if self.tuned_backbone and batch.frames is not None and batch.frames.dtype == torch.uint8:
            parts = batch.frames.to(self.device).flatten(0, 1).split(64)
            features = torch.cat([self.tuned_backbone.features(part) for part in parts])
            batch = batch._replace(frames=features.unflatten(0, batch.frames.shape[:2]))
        return self.predictor(batch)

    @property
    def batch_size(self) -> int:
        return 256 if self.device.type == "cuda" and not self.tuned_backbone else 64


def all_finite(tensors: dict[str, Tensor]) -> bool:
    return all(
        torch.stack(tensor.aminmax()).isfinite().all() for tensor in tensors.values() if tensor.numel()
    )
