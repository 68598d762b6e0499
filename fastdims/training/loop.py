"""Training, from a manifest to a model folder."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastdims.data.prepare import Recipe
from fastdims.data.shards import digest, file_state
from fastdims.errors import InputError
from fastdims.io.outputs import Outputs
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import log
from fastdims.settings import Settings
from fastdims.store.folder import WEIGHTS, ModelFolder
from fastdims.training.checkpoints import Checkpoints, check_free, finished_epochs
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
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
    overwrite: bool = False,
    keep_finished: bool = False,
    tensorboard: bool = False,
) -> list[dict[str, Any]]:
    """Trains a model, or resumes the same run if it was stopped. Returns each epoch's scores.

    `settings` changes the preset, or with `init` the settings of the model to fine-tune. A folder that
    holds a model is refused, unless `overwrite`, or `keep_finished` and the model is that of this same run.
    """
    out, start = Path(out), ModelFolder.open(init) if init else None
    if start and (preset or start.path.resolve() == out.resolve()):
        raise InputError("fine-tuning takes no preset, and needs a new folder for the model")
    base = start.settings if start else Settings.preset(preset or "default")
    if start and not base.model.sees_video:  # it may meet its first videos
        base = base.change({"frame_feature_size": 1, "cover": True})
    if not keep_finished:
        check_free(out, overwrite)
    writer_class = _writer_class() if tensorboard else None
    chosen = pick_device(device)
    recipe = Recipe(None, columns=columns or {}, device=device)
    plan = make_plan(Path(data), Path(valid) if valid else None, out, base, settings or {}, start, recipe)

    settled = plan.model.settings
    inputs = [part and part.fingerprint for part in (plan.train, plan.valid)]
    origin = start and file_state(str(start.path / WEIGHTS))
    identity = digest(asdict(settled.change({"checkpoint_minutes": 0})), inputs, origin)
    if keep_finished and not overwrite and (epochs := finished_epochs(out, identity)):
        return epochs
    with Outputs(out, "train", together=True), ExitStack() as stack:
        resume = check_free(out, overwrite, identity)
        distributed.barrier()
        run = Run(plan, chosen, Checkpoints(out, identity, settled.training.keep))
        run.begin(start, plan.saved_backbone, resume)
        writer = None
        if writer_class and run.leads:
            writer = stack.enter_context(writer_class(str(out / "logs"), purge_step=run.position.step + 1))
        try:
            return run.to_the_end(writer)
        except KeyboardInterrupt:
            log.warning("Stopped. The same command resumes from the last checkpoint.")
            raise


def _writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("for TensorBoard logs, install fastdims with its [tensorboard] extra") from None
    return SummaryWriter
