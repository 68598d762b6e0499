"""The epochs of one training run."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastdims.backbones.backbone import load_backbone
from fastdims.data.dataset import Dataset
from fastdims.data.shards import Prepared, digest
from fastdims.errors import InputError
from fastdims.model.dims import DIMS
from fastdims.runtime import distributed
from fastdims.runtime.progress import log, progress
from fastdims.settings import PRECOMPUTED, OptimizerSettings
from fastdims.store.folder import TUNED, LoadedModel, ModelFolder
from fastdims.training.checkpoints import Checkpoints, Position, diverged
from fastdims.training.end_to_end import EndToEnd
from fastdims.training.evaluation import score_model
from fastdims.training.plan import Plan
from fastdims.training.step import TrainingStep

STRETCH = 50
"""Steps between looks at the loss. Each stretch seeds its own dropout, so a run can resume at any of them."""
CALIBRATION_ROWS = 20_000
TRUSTS = (1.0, 0.5, 0.25, 0.125, 0.0)


class Run:
    """Each process of a group runs this alike, and the first writes the files."""

    def __init__(self, plan: Plan, device: torch.device, checkpoints: Checkpoints):
        self.folder, self.device, self.checkpoints = plan.model, device, checkpoints
        self.settings = own = plan.model.settings.training
        self.leads = distributed.rank() == 0
        self._read_data(plan)
        self.steps_per_epoch = math.ceil(len(self.train_rows) / own.batch_size)
        self.epochs = own.epochs_for(self.steps_per_epoch)
        self.position = Position()

    def _read_data(self, plan: Plan) -> None:
        def dataset(prepared: Prepared) -> Dataset:
            return Dataset(prepared, self.folder.vocabulary, self.folder.settings, self.device)

        self.data = dataset(plan.train)
        self.valid = dataset(plan.valid) if plan.valid else self.data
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

    def begin(self, start: ModelFolder | None, saved_backbone: Path | None, resume: bool) -> None:
        settings, own, out = self.folder.settings, self.settings, self.folder.path
        frames, backbone = settings.frames, None
        by_name = frames.backbone == PRECOMPUTED or settings.model.pretrained_similarity
        if settings.model.sees_video and not by_name:
            backbone = load_backbone(frames, torch.device("cpu"), saved_backbone)
        pretrained = backbone.serialised() if backbone else None
        torch.manual_seed(own.seed)
        if backbone and frames.train_backbone:
            self.model: DIMS = EndToEnd(settings.model, backbone, own.backbone_rate)
        else:
            self.model = DIMS(settings.model)
        if start:
            _take_weights(self.model, start)
        self.match = self.model.selector.match if settings.model.chooses_cover else None
        if self.match and (articles := self.data.prepared.article_embeddings(CALIBRATION_ROWS)) is not None:
            self.match.fit(torch.from_numpy(articles))
        if self.leads:
            self.checkpoints.begin(resume)
            self.folder.save(pretrained)
        distributed.barrier()
        if isinstance(self.model, EndToEnd):
            self.model.scale_down()
        decay = own.weight_decay_for(self.steps_per_epoch)
        optimizer = OptimizerSettings(own.optimizer, own.learning_rate, own.clip_value, decay)
        self.step = TrainingStep(self.model, optimizer, self.device)
        self.validated = LoadedModel(self.folder, self.step.weights(), self.device)
        if saved := self.checkpoints.load():
            self.position = saved[0]
            self.step.load_state_dict(saved[1])
            log.info(f"Resuming {out} at step {self.position.step:,}.")
        if len(set(distributed.gather(self.position.step))) > 1:
            raise InputError(f"{out}: to resume, every machine must see this same folder")

    def to_the_end(self, writer: Any) -> list[dict[str, Any]]:
        log.info(
            f"Training on {len(self.train_rows):,} rows for {self.epochs} epochs on {self.device}, "
            f"with {len(self.folder.vocabulary):,} words."
        )
        while len(self.position.epochs) < self.epochs and not self._stalled():
            self._epoch(writer)
        if self.leads:
            self.checkpoints.finish(self.position)
        distributed.barrier()
        log.info(f"The model in {self.folder.path} is that of epoch {self.position.best(1)[0]}.")
        return self.position.epochs

    def _stalled(self) -> bool:
        done, patience = len(self.position.epochs), self.settings.patience
        if stalled := bool(patience and done and done - self.position.best(1)[0] >= patience):
            log.info(f"Stopping early: the last {patience} epochs were no better.")
        return stalled

    def _epoch(self, writer: Any) -> None:
        own, position, epoch = self.settings, self.position, len(self.position.epochs) + 1
        batches = self.data.shuffled(self.train_rows, own.batch_size, (own.seed, epoch))
        first, began = position.step % self.steps_per_epoch, time.monotonic()
        saved_at = began
        with progress(f"Epoch {epoch}/{self.epochs}", len(batches), first) as advance:
            for at in range(first, len(batches), STRETCH):
                loss = self._stretch(batches[at : at + STRETCH], advance)
                advance(0, f"loss {loss:.2f}")
                if writer:
                    writer.add_scalar("train/loss", loss, position.step)
                due = time.monotonic() - saved_at >= 60 * own.checkpoint_minutes
                if due and self.leads and at + STRETCH < len(batches):
                    self.checkpoints.save(position, self.step.state_dict())
                    saved_at = time.monotonic()

        weights = self.step.weights()
        if isinstance(self.model, EndToEnd):
            weights = self.model.true_weights(weights)
        scores = {"loss": position.loss_sum / len(batches)} | self._validate(weights)
        position.epochs.append({"epoch": epoch} | scores)
        position.loss_sum = 0.0
        if self.leads:
            self.checkpoints.save_epoch(position, weights)
            self.checkpoints.save(position, self.step.state_dict())
        for name, value in scores.items() if writer else ():
            writer.add_scalar(f"epoch/{name}", value, position.step)
        shown = ("loss", "valid_loss", "character_rougeL", "word_rougeL", "map", "recall@1")
        listed = ", ".join(f"{name} {scores[name]:.4g}" for name in shown if name in scores)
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
            raise diverged()
        position.loss_sum += total
        return total / len(batches)

    def _validate(self, weights: dict[str, torch.Tensor]) -> dict[str, float]:
        mine = self.valid_rows[distributed.rank() :: distributed.world_size()]
        batches = self.valid.by_length(mine, self.settings.batch_size)
        if self.match:
            weights["selector.match.trust"] = self._choose_trust(self.match.trust, batches)
        losses = [self.step.loss(self.valid.batch(rows)).total for rows in batches]
        loss = sum(distributed.gather(float(sum(losses)))) / len(self.valid_rows)
        if not math.isfinite(loss):
            raise diverged()
        self.validated.load(weights)
        scores = score_model(self.validated, self.folder, self.valid, self.valid_rows).means()
        rouge = [value / 100 for name, value in scores.items() if "rouge" in name]
        tasks = {"summary": float(np.mean(rouge)) if rouge else None, "cover": scores.get("map")}
        used = [v for task, v in tasks.items() if v is not None and self.settings.select_by in (task, "both")]
        return {"valid_loss": loss, "score": float(np.mean(used)) if used else -loss} | scores

    def _choose_trust(self, trust: torch.Tensor, batches: list[np.ndarray]) -> torch.Tensor:
        """The weight of the learned cover score that gives the least validation loss."""

        def cover_loss(value: float) -> float:
            trust.fill_(value)
            losses = [self.step.loss(self.valid.batch(rows)._replace(target=None)).cover for rows in batches]
            return sum(distributed.gather(float(sum(losses))))

        return trust.fill_(min(TRUSTS, key=cover_loss)).to("cpu", torch.float32, copy=True)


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
