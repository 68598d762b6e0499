"""Fits the settings to the data, before a run starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastdims.backbones.image_text import is_image_text
from fastdims.data.prepare import Recipe, load, require_frames
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.settings import PRECOMPUTED, FrameSettings, Settings
from fastdims.store.folder import ModelFolder


@dataclass(frozen=True)
class Plan:
    model: ModelFolder
    """Yet to be written."""
    train: Prepared
    valid: Prepared | None
    saved_backbone: Path | None


def make_plan(
    data: Path,
    valid: Path | None,
    out: Path,
    base: Settings,
    changes: Mapping[str, Any],
    start: ModelFolder | None,
    recipe: Recipe,
) -> Plan:
    settings, saved = base.change(changes), None
    keeps_frames = start is not None and start.settings.model.sees_video
    if start and keeps_frames:
        saved, known = start.saved_backbone, start.settings.frames
        if (
            settings.frames.backbone != known.backbone
            or known.train_backbone > settings.frames.train_backbone
        ):
            raise InputError(
                f"{start.path}: fine-tuning cannot change to {settings.frames.differences(known)}"
            )
    frames = settings.frames if settings.model.sees_video else None
    recipe = replace(recipe, frames=frames, need_title=settings.model.summary, saved_backbone=saved)
    train = load(data, recipe)

    used = train.frames if frames else None
    if used:
        # Prepared data brings its own frame settings, unless the user asked for others.
        asked = {key: value for key, value in Settings.flatten(changes).items() if key.startswith("frames.")}
        wanted = replace(settings, frames=used).change(asked).frames
        require_frames(train, settings.frames if keeps_frames else wanted, train.feature_size)
        if used.train_backbone and (used.backbone in ("pixels", PRECOMPUTED) or is_image_text(used.backbone)):
            raise InputError(f"only a timm backbone can be trained, not {used.backbone}")
    if used and settings.model.cover and not train.labelled:
        log.warning(
            f"{data}: no row has a cover or cover_index, so the model will not learn to choose covers"
        )
    if not (settings.model.summary or (used and train.labelled)):
        raise InputError(f"{data}: a model that writes no summary needs rows with frames and a cover")
    checked = load(valid, replace(recipe, frames=used)) if valid else None
    if checked and used:
        require_frames(checked, used, train.feature_size)

    vocabulary = start.vocabulary if start else Vocabulary.build(train.texts(), settings.text)
    model = replace(
        settings.model,
        vocab_size=len(vocabulary),
        frame_feature_size=train.feature_size if used else 0,
        cover=settings.model.cover and bool(used and train.labelled),
        pretrained_similarity=bool(used and is_image_text(used.backbone)),
    )
    settings = replace(settings, model=model, frames=used if used and model.sees_video else FrameSettings())
    return Plan(ModelFolder(out, settings, vocabulary), train, checked, saved)
