"""Training, from a manifest to a model folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdims.data.prepare import Recipe
from fastdims.errors import InputError
from fastdims.model.dims import DIMS
from fastdims.ops import trust
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import log
from fastdims.settings import Settings
from fastdims.store.architecture import class_for
from fastdims.store.folder import ModelFolder
from fastdims.store.layout import FILES
from fastdims.training.checkpoints import Checkpoints
from fastdims.training.destination import Destination
from fastdims.training.logs import Logs
from fastdims.training.plan import make_plan
from fastdims.training.run import Run


def train(
    data: Path | str,
    valid: Path | str | None,
    out: Path | str,
    settings: Mapping[str, Any] | None = None,
    *,
    preset: str | None = None,
    init: Path | str | None = None,
    model_class: type[DIMS] = DIMS,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
    overwrite: bool = False,
    keep_finished: bool = False,
    tensorboard: bool = False,
) -> list[dict[str, Any]]:
    """Trains a model, or resumes the same run if it was stopped.

    Args:
        data: A manifest or a prepared folder.
        valid: The data that picks the best epoch. None holds out 5% of `data`.
        out: The model's folder. One that holds a model is refused.
        settings: Changes to the preset, or with `init` to that model's settings, by the keys of `--set`.
        preset: `default` or `paper`.
        init: The folder or Hub name of a model to fine-tune. `owner/name@revision` names a version.
        model_class: A subclass of `DIMS`, whose constructor takes the config alone.
        columns: The manifest's names for fields, as in `{"content": "story"}`.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        overwrite: Replace the model in `out` once the new one is whole.
        keep_finished: If `out` holds this very run finished, return its scores.
        tensorboard: Write the scores to `out/logs` as they come.

    Returns:
        Each epoch's number, losses and validation scores.

    Example:
        >>> epochs = train("train.jsonl", "valid.jsonl", "model", {"epochs": 5})
        >>> epochs[-1]["valid_loss"]
    """
    out, start = Path(out), ModelFolder.open(init) if init else None
    if start and (preset or start.path.resolve() == out.resolve()):
        raise InputError("fine-tuning takes no preset, and needs a new folder for the model")
    if start:
        model_class = class_for(start.architecture, model_class, start.path)
    base = start.settings if start else Settings.preset(preset)
    if start and not base.model.sees_video:  # it may meet its first videos
        base = base.change({"frame_feature_size": 1, "cover": True})
    start_files = [start.path / name for name in FILES["dims"]] if start else []
    destination = Destination(out, overwrite, inputs=[data, valid, *start_files])
    destination.check(may_be_finished=keep_finished)
    logs, chosen = Logs(tensorboard), pick_device(device)
    plan = make_plan(
        data=Path(data),
        valid=Path(valid) if valid else None,
        out=out,
        base=base,
        changes=settings or {},
        start=start,
        recipe=Recipe(None, columns=columns or {}, device=device),
        model_class=model_class,
    )

    identity = plan.identity()
    is_done = destination.complete_replacement(identity) or (keep_finished and not overwrite)
    if is_done and (epochs := destination.finished_epochs(identity)):
        return epochs
    with destination.training(identity) as outputs:
        checkpoints = Checkpoints(outputs, identity, plan.model.settings.training.keep)
        saved = checkpoints.load()
        try:
            with trust.pinned(saved.kernels if saved else {}):
                run = Run(plan, chosen, checkpoints, saved)
                del saved  # three times the size of the model
                with logs.writing(outputs, run.position.step):
                    epochs = run.to_the_end(logs)
        except KeyboardInterrupt:
            log.warning("Stopped. The same command resumes from the last checkpoint.")
            raise
    log.info(f"The model in {out} is that of epoch {run.position.best(1)[0]}.")
    return epochs
