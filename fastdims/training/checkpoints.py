"""What a run writes, in an order that lets it be killed at any moment."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.io.migrations import migrated, read_migrated, stamped
from fastdims.io.outputs import Outputs
from fastdims.store.layout import LAST_CHECKPOINT, RUN, WEIGHTS, epoch_file
from fastdims.store.models import weights_bytes


class Identity(NamedTuple):
    """What tells one run from another."""

    digest: str
    """Of the settings, the sources of the data, and the starting model."""
    rows: list[int]
    """How many rows were usable and labelled. The same files give more once they can all be read."""

    def is_of(self, record: dict[str, Any]) -> bool:
        """Whether the content of a `training.json` is this run's."""
        return record.get("identity") == self.digest and record.get("rows", self.rows) == self.rows


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    loss_sum: float = 0.0
    """Over the steps of this epoch so far."""
    epochs: list[dict[str, Any]] = field(default_factory=list)
    """The scores of each finished epoch."""
    groups_by_frames: bool = True
    """Whether rows with very many frames get batches of their own, which changes the steps of an epoch."""

    def best(self, count: int) -> list[int]:
        """The numbers of the best epochs; of equals, the one with the lower validation loss."""
        ranked = sorted(self.epochs, key=lambda epoch: (-epoch["score"], epoch["valid_loss"]))
        return [epoch["epoch"] for epoch in ranked[:count]]


class Checkpoint(NamedTuple):
    """All that a run needs to go on."""

    position: Position
    state: dict[str, Tensor]
    """Of the `TrainingStep`."""
    kernels: dict[str, bool]
    """Which kernels the run had chosen to use."""


class Checkpoints:
    """Writes one run's files.

    Args:
        outputs: The run's folder, entered.
        identity: The run's.
        keep: How many of the best epochs to keep.

    Example:
        >>> checkpoints.save_epoch(position, weights)
        >>> checkpoints.save(Checkpoint(position, step.state_dict(), kernels))
    """

    def __init__(self, outputs: Outputs, identity: Identity, keep: int):
        self.outputs, self.identity, self.keep = outputs, identity, keep

    def begin(self, files: dict[str, bytes]) -> None:
        """Marks the folder as this run's, and writes the model's files that training does not change."""
        self._write_record(finished=False)
        for name, data in files.items():
            self.outputs.write_bytes(name, data)

    def load(self) -> Checkpoint | None:
        """The last checkpoint, if there is one."""
        if not (path := self.outputs.folder / LAST_CHECKPOINT).exists():
            return None
        with reading(path), safetensors.safe_open(path, "pt") as file:
            header = migrated("checkpoint", json.loads(file.metadata()["run"]), path)
            return Checkpoint(
                Position(**header["position"]), safetensors.torch.load_file(path), header["kernels"]
            )

    def save_epoch(self, position: Position, weights: dict[str, Tensor]) -> None:
        """Keeps a good epoch. Call it before `save`: a run killed between the two writes it again."""
        epoch, best = len(position.epochs), position.best(self.keep)
        if epoch in best:
            data = weights_bytes(weights)
            self.outputs.write_bytes(epoch_file(epoch), data)
            if epoch == best[0]:
                self.outputs.write_bytes(WEIGHTS, data)

    def save(self, checkpoint: Checkpoint) -> None:
        """Replaces the last checkpoint."""
        header = stamped(
            "checkpoint", {"position": asdict(checkpoint.position), "kernels": checkpoint.kernels}
        )
        self.outputs.write_bytes(
            LAST_CHECKPOINT, weights_bytes(checkpoint.state, {"run": json.dumps(header)})
        )
        self._prune(checkpoint.position)

    def finish(self, position: Position) -> None:
        """Records the scores, and drops the last checkpoint."""
        self._prune(position)
        self._write_record(finished=True, best=position.best(self.keep), epochs=position.epochs)
        self.outputs.remove(LAST_CHECKPOINT)

    def _prune(self, position: Position) -> None:
        self.outputs.remove(*map(epoch_file, position.best(len(position.epochs))[self.keep :]))

    def _write_record(self, **fields: Any) -> None:
        record = {"identity": self.identity.digest, "rows": self.identity.rows} | fields
        self.outputs.write_json(RUN, stamped("run", record))


def kept_checkpoints(model: Path) -> list[Path]:
    """The files of a finished run's best epochs, best first."""
    record = read_migrated("run", model / RUN)
    if not record.get("best"):
        raise InputError(f"{model}: its training has not finished")
    return [model / epoch_file(epoch) for epoch in record["best"]]
