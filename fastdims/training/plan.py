"""Fits the settings to the data, before a run starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastdims.backbones.description import BackboneDescription
from fastdims.data.manifest import Row, read_manifest
from fastdims.data.prepare import Recipe, load, require_frames
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.keys import digest, file_state
from fastdims.model.dims import DIMS
from fastdims.runtime.progress import log
from fastdims.settings import FrameSettings, Settings
from fastdims.store.architecture import architecture_of, class_name
from fastdims.store.folder import ModelFolder
from fastdims.store.layout import WEIGHTS
from fastdims.training.checkpoints import Identity


@dataclass(frozen=True)
class Plan:
    """What a run trains, on what, and from where."""

    model: ModelFolder
    """Yet to be written."""
    train: Prepared
    valid: Prepared | None
    start: ModelFolder | None
    """The model that is fine-tuned."""
    model_class: type[DIMS] = DIMS

    def identity(self) -> Identity:
        """What makes a later command the same run."""
        settings = self.model.settings.change({"checkpoint_minutes": 0})
        parts = (self.train, self.valid)
        data = [part.fingerprint if part else None for part in parts]
        origin = file_state(self.start.path / WEIGHTS) if self.start else None
        rows = [count for part in parts if part for count in (len(part), part.labelled)]
        subclass = [class_name(self.model.architecture)] if self.model.architecture else []
        return Identity(digest(settings.as_key(), data, origin, *subclass), rows)


def make_plan(
    *,
    data: Path,
    valid: Path | None,
    out: Path,
    base: Settings,
    changes: Mapping[str, Any],
    start: ModelFolder | None,
    recipe: Recipe,
    model_class: type[DIMS] = DIMS,
) -> Plan:
    """Prepares the data, and gives the model the vocabulary and the parts that it calls for.

    Args:
        data: The manifest or prepared folder to train on.
        valid: The one to validate on, if any.
        out: The model's folder.
        base: The preset, or the settings of `start`.
        changes: The user's changes to `base`.
        start: The model to fine-tune, if any.
        recipe: The columns and the device to read manifests with.
        model_class: The class to train.

    Returns:
        The plan. Nothing has been written to `out`.
    """
    settings, architecture = base.change(changes), architecture_of(model_class)
    known_backbone = start.backbone if start else None
    if start and known_backbone:
        _require_same_backbone(start, settings.frames)
    wanted = settings.frames if settings.model.sees_video else None
    recipe = replace(recipe, frames=wanted, need_title=settings.model.summary, backbone=known_backbone)
    train = load(data, recipe)

    frames, backbone = (train.frames if wanted else None), None
    if frames and train.backbone:
        if known_backbone:
            required = settings.frames
        else:  # Prepared data brings its own frame settings, unless the user asked for others.
            asked = {
                key: value for key, value in Settings.flatten(changes).items() if key.startswith("frames.")
            }
            required = replace(settings, frames=frames).change(asked).frames
        require_frames(train, required, train.feature_size, known_backbone)
        backbone = known_backbone or BackboneDescription(**train.backbone)
        if frames.train_backbone and not backbone.network.is_copied:
            raise InputError(f"only a timm backbone can be trained, not {frames.backbone}")
    has_covers = bool(frames and train.labelled)
    if frames and settings.model.cover and not has_covers:
        log.warning(f"{data}: no row has a cover label, so the model will not learn to choose covers")
    if not (settings.model.summary or has_covers):
        raise InputError(f"{data}: a model that writes no summary needs rows with frames and a cover")
    validation = load(valid, replace(recipe, frames=frames, backbone=backbone)) if valid else None
    if validation and frames:
        require_frames(validation, frames, train.feature_size, backbone)

    vocabulary = start.vocabulary if start else Vocabulary.build(train.texts(), settings.text)
    model = replace(
        settings.model,
        vocab_size=len(vocabulary),
        frame_feature_size=train.feature_size if frames else 0,
        cover=settings.model.cover and has_covers,
        pretrained_similarity=bool(backbone and backbone.network.reads_text),
    )
    if not (frames and model.sees_video):
        frames, backbone = FrameSettings(), None
    folder = ModelFolder(
        out, replace(settings, model=model, frames=frames), vocabulary, backbone, architecture=architecture
    )
    return Plan(folder, train, validation, start, model_class)


def prepared_for(
    folder: ModelFolder,
    data: Path,
    *,
    trained: FrameSettings,
    columns: Mapping[str, str] | None,
    device: str | None,
) -> Prepared:
    """Prepares data as a model that exists already reads it.

    Args:
        folder: The model, with any changes to what it reads.
        data: A manifest or a prepared folder.
        trained: Its frame settings before those changes.
        columns: The manifest's names for fields.
        device: Where the backbone runs.
    """
    config = folder.settings.model
    if not data.is_dir() and _moves_candidates(trained, folder.settings.frames):
        _refuse_cover_indices(data, columns)
    frames = folder.settings.frames if config.sees_video else None
    recipe = Recipe(
        frames, need_title=config.summary, columns=columns or {}, device=device, backbone=folder.backbone
    )
    prepared = load(data, recipe)
    if frames:
        require_frames(prepared, frames, config.frame_feature_size, folder.backbone)
        if not prepared.frames:
            log.warning(f"{data}: the model was trained with video, and these rows have none")
    return prepared


def _moves_candidates(trained: FrameSettings, wanted: FrameSettings) -> bool:
    """Whether candidate number n of a video would be another frame."""
    if trained.sampler != wanted.sampler:
        return True
    return trained.count != wanted.count if trained.sampler == "evenly" else trained.step != wanted.step


def _refuse_cover_indices(manifest: Path, columns: Mapping[str, str] | None) -> None:
    for row in read_manifest(manifest, columns):
        if isinstance(row, Row) and row.video and row.cover_index >= 0:
            raise InputError(
                f"{manifest}, row {row.number}: its cover_index counts the model's own candidates, and "
                "would name another frame with this sampler, count or step. Keep those, or give the row "
                "a cover image instead"
            )


def _require_same_backbone(start: ModelFolder, frames: FrameSettings) -> None:
    known = start.settings.frames
    if frames.backbone != known.backbone or (known.train_backbone and not frames.train_backbone):
        raise InputError(f"{start.path}: fine-tuning cannot change to {frames.differences(known)}")
