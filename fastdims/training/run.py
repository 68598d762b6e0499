"""The epochs of one training run."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdims.backbones.backbone import Backbone
from fastdims.data.dataset import Dataset
from fastdims.errors import InputError
from fastdims.io.keys import digest
from fastdims.model.dims import DIMS
from fastdims.ops import trust
from fastdims.runtime import distributed
from fastdims.runtime.progress import log, progress
from fastdims.settings import OptimizerSettings
from fastdims.store.folder import TUNED, ModelFolder, calibrate
from fastdims.store.layout import BACKBONE
from fastdims.store.models import Diverged
from fastdims.training.checkpoints import Checkpoint, Checkpoints, Position
from fastdims.training.end_to_end import EndToEnd
from fastdims.training.logs import Logs
from fastdims.training.plan import Plan
from fastdims.training.step import TrainingStep
from fastdims.training.validation import Validation

STRETCH = 50
"""Steps between looks at the loss. Each stretch seeds its own dropout, so a run can resume at any of them."""
_BUFFER = "buffer."  # starts the name of a subclass's buffer in a checkpoint
_SHOWN_SCORES = ("loss", "valid_loss", "character_rougeL", "word_rougeL", "map", "recall@1")


class Run:
    """A model and its optimizer, at the start or at the last checkpoint.

    Each process of a group runs this alike, and the first writes the files.

    Args:
        plan: What to train, and on what.
        device: Where.
        checkpoints: The run's files.
        saved: The checkpoint to go on from, if any.

    Example:
        >>> epochs = Run(plan, device, checkpoints, checkpoints.load()).to_the_end(Logs(wanted=False))
    """

    def __init__(self, plan: Plan, device: torch.device, checkpoints: Checkpoints, saved: Checkpoint | None):
        self.folder, self.device, self.checkpoints = plan.model, device, checkpoints
        self.settings = settings = plan.model.settings.training
        self.leads = distributed.rank() == 0
        self.position = saved.position if saved else Position()
        if len(set(distributed.gather(self.position.step))) > 1:
            raise InputError(f"{self.folder.path}: to resume, every machine must see this same folder")

        self._read_data(plan)
        self.steps_per_epoch = len(self.data.by_length(self.train_rows, settings.batch_size))
        self.epochs = settings.epochs_for(self.steps_per_epoch)
        self.model = self._start_model(plan.start, plan.model_class)
        optimizer = OptimizerSettings(
            name=settings.optimizer,
            learning_rate=settings.learning_rate,
            clip_value=settings.clip_value,
            weight_decay=settings.weight_decay_for(self.steps_per_epoch),
        )
        self.step = TrainingStep(self.model, optimizer, device)
        match = self.model.selector.match if self.model.config.chooses_cover else None
        self._validation = Validation(
            self.folder,
            self.step,
            match.trust if match else None,
            self.valid,
            self.valid_rows,
            plan.model_class,
        )
        if saved:
            buffers = {name: value for name, value in saved.state.items() if name.startswith(_BUFFER)}
            self.step.load_state_dict({name: saved.state[name] for name in saved.state.keys() - buffers})
            self.model.load_state_dict(
                {name.removeprefix(_BUFFER): buffers[name] for name in buffers}, strict=False
            )
            log.info(f"Resuming {self.folder.path} at step {self.position.step:,}.")

    def to_the_end(self, logs: Logs) -> list[dict[str, Any]]:
        """Trains the epochs that are left, and returns the scores of all."""
        log.info(
            f"Training on {len(self.train_rows):,} rows for {self.epochs} epochs on {self.device}, "
            f"with {len(self.folder.vocabulary):,} words."
        )
        while len(self.position.epochs) < self.epochs and not self._stalled():
            self._epoch(logs)
        if self.leads:
            self.checkpoints.finish(self.position)
        return self.position.epochs

    def _read_data(self, plan: Plan) -> None:
        vocabulary, settings = self.folder.vocabulary, self.folder.settings
        self.data = Dataset(plan.train, vocabulary, settings, self.device)
        self.valid = Dataset(plan.valid, vocabulary, settings, self.device) if plan.valid else self.data
        self.data.warn_of_long_articles()
        if plan.valid:
            self.valid.warn_of_long_articles()
        if not self.position.groups_by_frames:
            self.data.frame_group.fill(0)
        mixed = np.random.default_rng(0).permutation(len(self.valid))
        held = min(self.settings.valid_rows, len(mixed) if plan.valid else math.ceil(len(mixed) / 20))
        self.valid_rows = np.sort(mixed[:held])
        self.train_rows = np.arange(len(self.data)) if plan.valid else np.sort(mixed[held:])
        if not len(self.train_rows):
            raise InputError(f"{plan.train.manifest}: one row is too few to train and validate on")
        if not plan.valid:
            log.info(f"With no --valid, {held:,} rows are held out to validate on.")
        if self.data.long_titles:
            log.warning(f"{self.data.long_titles:,} titles are longer than text.target_length, and are cut")

    def _start_model(self, start: ModelFolder | None, model_class: type[DIMS]) -> DIMS:
        """Makes the model with its first weights, and writes all of its folder but those."""
        settings, description = self.folder.settings, self.folder.backbone
        files = self.folder.text_files()
        backbone: Backbone | None = None
        if description and description.network.is_copied:
            copy = self.checkpoints.outputs.folder / BACKBONE
            backbone = description.load(settings.frames, torch.device("cpu"))
            files = {BACKBONE: backbone.serialised()} | files
            self.folder = replace(self.folder, backbone=replace(description, copy=copy))

        torch.manual_seed(self.settings.seed)
        if backbone and settings.frames.train_backbone:
            model: DIMS = EndToEnd.around(model_class)(settings.model, backbone, self.settings.backbone_rate)
        else:
            model = model_class(settings.model)
        if start:
            _take_weights(model, start)
        calibrate(model, self.data.prepared)
        if isinstance(model, EndToEnd):
            model.scale_down()
        if self.leads:
            self.checkpoints.begin(files)
        distributed.barrier()
        return model

    def _stalled(self) -> bool:
        done, patience = len(self.position.epochs), self.settings.patience
        if not (patience and done) or done - self.position.best(1)[0] < patience:
            return False
        log.info(f"Stopping early: the last {patience} epochs were no better.")
        return True

    def _epoch(self, logs: Logs) -> None:
        settings, position, epoch = self.settings, self.position, len(self.position.epochs) + 1
        batches = self.data.shuffled(self.train_rows, settings.batch_size, (settings.seed, epoch))
        first = position.step % self.steps_per_epoch
        began = saved_at = time.monotonic()
        with progress(f"Epoch {epoch}/{self.epochs}", len(batches), first) as advance:
            for start in range(first, len(batches), STRETCH):
                loss = self._stretch(batches[start : start + STRETCH], advance)
                advance(0, f"loss {loss:.2f}")
                logs.add("train", {"loss": loss}, position.step)
                due = time.monotonic() - saved_at >= 60 * settings.checkpoint_minutes
                if due and start + STRETCH < len(batches):
                    self._save()
                    saved_at = time.monotonic()

        weights = self.step.weights() | self._added_buffers()
        if isinstance(self.model, EndToEnd):
            weights = self.model.true_weights(weights)
        scores = {"loss": position.loss_sum / len(batches)} | self._validation(weights)
        position.epochs.append({"epoch": epoch} | scores)
        position.loss_sum = 0.0
        if self.leads:
            self.checkpoints.save_epoch(position, weights)
        self._save()
        logs.add("epoch", scores, position.step)
        listed = ", ".join(f"{name} {scores[name]:.4g}" for name in _SHOWN_SCORES if name in scores)
        log.info(f"Epoch {epoch}/{self.epochs}: {listed} ({time.monotonic() - began:.0f} s)")

    def _stretch(self, batches: list[np.ndarray], advance: Callable[[], None]) -> float:
        position, rank, processes = self.position, distributed.rank(), distributed.world_size()
        torch.manual_seed(int(digest(self.settings.seed, position.step, rank)[:15], 16))
        losses = []
        for rows in batches:
            rate = self.settings.learning_rate_at(position.step, self.epochs * self.steps_per_epoch)
            self.step.set_learning_rate(rate)
            losses.append(self.step(self.data.batch(np.ascontiguousarray(rows[rank::processes]))))
            position.step += 1
            advance()
        if not math.isfinite(total := torch.stack(losses).sum().item()):
            raise Diverged
        position.loss_sum += total
        return total / len(batches)

    def _save(self) -> None:
        if self.leads:
            buffers = {_BUFFER + name: value for name, value in self._added_buffers().items()}
            self.checkpoints.save(
                Checkpoint(self.position, self.step.state_dict() | buffers, trust.choices())
            )

    def _added_buffers(self) -> dict[str, Tensor]:
        """Those of a subclass, such as a batch norm's statistics, which change with no gradient."""
        stored = self.model.state_dict()
        fixed = ("selector.match.", TUNED) if isinstance(self.model, EndToEnd) else "selector.match."
        return {
            name: buffer.to("cpu", torch.float32 if buffer.is_floating_point() else None, copy=True)
            for name, buffer in self.model.named_buffers()
            if name in stored and not name.startswith(fixed)
        }


def _take_weights(model: DIMS, start: ModelFolder) -> None:
    known, wanted = start.weights(), model.state_dict()
    for name in known.keys() & wanted.keys():
        # The last row is the editing gate's, which comes and goes with the video.
        if name.startswith("decoder.query.") and abs(len(known[name]) - len(wanted[name])) == 1:
            known[name] = torch.cat([known[name], wanted[name][-1:]])[: len(wanted[name])]
    if misfits := [name for name in known if name in wanted and known[name].shape != wanted[name].shape]:
        raise InputError(f"{start.path}: fine-tuning cannot change the size of {misfits[0]}")
    missing = model.load_state_dict(known, strict=False).missing_keys
    if new := sorted({name.split(".")[0] for name in missing if not name.startswith(TUNED)}):
        log.info(f"Not in {start.path}, so trained from the start: {', '.join(new)}.")
