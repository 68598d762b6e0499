"""A DIMS model as a folder: its settings, vocabulary, weights and backbone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fastdims.backbones.backbone import Backbone
from fastdims.backbones.description import BackboneDescription
from fastdims.backbones.loading import without_random_weights
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.model.batch import Batch
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Prediction, Predictor
from fastdims.settings import Settings
from fastdims.store.layout import BACKBONE, CONFIG, VOCABULARY, WEIGHTS
from fastdims.store.models import StoredModel, config_bytes
from fastdims.text.words import TOKENIZER

TUNED = "backbone."
"""Starts the names of the weights of a backbone that was trained with the model."""

_FREE_AFTER_TRAINING = (
    "search.",
    "text.source_length",
    "frames.sampler",
    "frames.count",
    "frames.step",
    "frames.tolerance",
)


@dataclass(frozen=True)
class ModelFolder:
    """All of a DIMS model but its weights, which are read on demand.

    Example:
        >>> folder = ModelFolder.open("model").for_inference({"beams": 8})
        >>> model = LoadedModel(folder, folder.weights(), torch.device("cpu"))
    """

    path: Path
    settings: Settings
    vocabulary: Vocabulary
    backbone: BackboneDescription | None = None
    """None for a model that sees no video."""
    stored: StoredModel | None = None
    """None for a model that is yet to be written."""

    @classmethod
    def open(cls, folder_or_hub_id: Path | str) -> Self:
        """Reads a model of any released format, from a folder or by its name on the Hub."""
        stored = StoredModel.open(folder_or_hub_id, "dims")
        path, config = stored.path, stored.header
        with reading(path / CONFIG):
            if config["tokenizer"] != TOKENIZER:
                raise InputError(
                    f"{path}: this release has no tokenizer {config['tokenizer']}; upgrade fastdims"
                )
            try:
                settings = Settings().change({group.name: config[group.name] for group in fields(Settings)})
            except InputError as error:
                raise InputError(f"{path / CONFIG}: {error}") from None
            backbone = BackboneDescription(**config["backbone"]) if config["backbone"] else None
            if backbone:
                backbone = replace(backbone, copy=path / BACKBONE if backbone.network.is_copied else None)
        vocabulary = Vocabulary.load(path / VOCABULARY)
        if len(vocabulary) != settings.model.vocab_size:
            raise InputError(f"{path / VOCABULARY}: {len(vocabulary)} words, not {settings.model.vocab_size}")
        return cls(path, settings, vocabulary, backbone, stored)

    def for_inference(self, changes: Mapping[str, Any]) -> Self:
        """A copy with changes to settings. One that the weights depend on is refused."""
        for key in Settings.flatten(changes):
            if not key.startswith(_FREE_AFTER_TRAINING):
                raise InputError(f"{key} was fixed when the model was trained")
        return replace(self, settings=self.settings.change(changes))

    def weights(self, file: Path | None = None) -> dict[str, Tensor]:
        """The model's weights, or those in another of its files, such as a kept epoch's."""
        assert self.stored, "the model has not been written"
        return self.stored.weights(file)

    def load_backbone(self, device: torch.device) -> Backbone:
        """The pretrained backbone of a model that sees video."""
        assert self.backbone, "the model sees no video"
        return self.backbone.load(self.settings.frames, device)

    def text_files(self) -> dict[str, bytes]:
        """The content of its vocabulary and its config, by file name."""
        header = {"tokenizer": TOKENIZER, "backbone": self.backbone and self.backbone.stored()}
        return {
            VOCABULARY: self.vocabulary.serialised(),
            CONFIG: config_bytes("dims", header | asdict(self.settings)),
        }


class LoadedModel:
    """Weights, ready to predict on a device. Called on a `Batch`, it gives a `Prediction`.

    Args:
        folder: The model.
        weights: Its own, or those of another epoch.
        device: Where it runs.

    Example:
        >>> tokens, scores, cover_scores = LoadedModel(folder, folder.weights(), device)(batch)
    """

    def __init__(self, folder: ModelFolder, weights: dict[str, Tensor], device: torch.device):
        settings, self.device, self._file = folder.settings, device, folder.path / WEIGHTS
        with without_random_weights():
            model = DIMS(settings.model).eval()
        self.predictor = Predictor(model, settings.search, device)
        self.tuned_backbone = folder.load_backbone(device) if settings.frames.train_backbone else None
        self.load(weights)

    def load(self, weights: dict[str, Tensor]) -> None:
        """Takes other weights in place, so that the graphs that were captured go on serving."""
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
        """How many rows to give it at once."""
        return 256 if self.device.type == "cuda" and not self.tuned_backbone else 64
