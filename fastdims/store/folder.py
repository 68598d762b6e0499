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
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.model.batch import Batch
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Prediction, Predictor
from fastdims.settings import Settings
from fastdims.store.architecture import class_for
from fastdims.store.layout import BACKBONE, CONFIG, VOCABULARY, WEIGHTS
from fastdims.store.models import StoredModel, config_bytes
from fastdims.text.words import TOKENIZER

TUNED = "backbone."
"""Starts the names of the weights of a backbone that was trained with the model."""
CALIBRATION_ROWS = 20_000
"""About this many articles measure how well a frame matches any text."""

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
    architecture: str | None = None
    """The name of the subclass of `DIMS` that it needs, if any."""

    @classmethod
    def open(cls, folder_or_hub_id: Path | str, need_vocabulary: bool = True) -> Self:
        """Reads a model of any released format, from a folder or by its name on the Hub.

        A model that was made from a config alone has an empty vocabulary, and cannot read text.
        """
        stored = StoredModel.open(folder_or_hub_id, "dims")
        path, config = stored.path, stored.header
        with reading(path / CONFIG):
            reads_text = config["tokenizer"] is not None
            if need_vocabulary and not reads_text:
                raise InputError(f"{path}: saved with no vocabulary, so only DIMS.from_pretrained can use it")
            if reads_text and config["tokenizer"] != TOKENIZER:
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
                backbone = backbone.found_from(path, settings.frames.backbone)
            architecture = config.get("architecture") and str(config["architecture"])
        vocabulary = Vocabulary.load(path / VOCABULARY) if reads_text else Vocabulary([])
        if reads_text and len(vocabulary) != settings.model.vocab_size:
            raise InputError(f"{path / VOCABULARY}: {len(vocabulary)} words, not {settings.model.vocab_size}")
        return cls(path, settings, vocabulary, backbone, stored, architecture)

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
        header = {
            "architecture": self.architecture,
            "tokenizer": TOKENIZER if self.vocabulary else None,
            "backbone": self.backbone and self.backbone.stored(),
        }
        return {
            VOCABULARY: self.vocabulary.serialised(),
            CONFIG: config_bytes("dims", header | asdict(self.settings)),
        }


def split_tuned(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A folder's weights, as those of `DIMS` and those of a backbone that was trained with it."""
    tuned = {name: value for name, value in weights.items() if name.startswith(TUNED)}
    return {name: value for name, value in weights.items() if name not in tuned}, tuned


def calibrate(model: DIMS, data: Prepared) -> None:
    """Tells a model that starts from an image-text match what the training articles are like."""
    match = model.selector.match if model.config.chooses_cover else None
    if match and (articles := data.article_embeddings(CALIBRATION_ROWS)) is not None:
        match.fit(torch.from_numpy(articles))


class LoadedModel:
    """Weights, ready to predict on a device. Called on a `Batch`, it gives a `Prediction`.

    Args:
        folder: The model.
        weights: Its own, or those of another epoch.
        device: Where it runs.
        model_class: A subclass of `DIMS` to run it with. By default the one that the folder names.

    Example:
        >>> tokens, scores, cover_scores = LoadedModel(folder, folder.weights(), device)(batch)
    """

    def __init__(
        self,
        folder: ModelFolder,
        weights: dict[str, Tensor],
        device: torch.device,
        model_class: type[DIMS] = DIMS,
    ):
        settings, self.device, self._file = folder.settings, device, folder.path / WEIGHTS
        model_class = class_for(folder.architecture, model_class, folder.path)
        with without_random_weights():
            model = model_class(settings.model).eval()
        self.predictor = Predictor(model, settings.search, device)
        self.tuned_backbone = folder.load_backbone(device) if settings.frames.train_backbone else None
        self.load(weights)

    def load(self, weights: dict[str, Tensor]) -> None:
        """Takes other weights in place, so that the graphs that were captured go on serving."""
        own, tuned = split_tuned(weights) if self.tuned_backbone else (weights, {})
        with reading(self._file):
            self.predictor.model.load_state_dict(own)
            if self.tuned_backbone:
                self.tuned_backbone.load_state_dict({name.removeprefix(TUNED): tuned[name] for name in tuned})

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
