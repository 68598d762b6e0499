"""What a run writes, in an order that lets it be killed at any moment."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fastdims.errors import InputError
from fastdims.io.files import check_version, read_versioned, reading, write_bytes, write_json
from fastdims.store import folder

FORMAT_VERSION = 1
RECORD, LAST = "training.json", "checkpoints/last.safetensors"
_MODEL_FILES = (folder.WEIGHTS, folder.CONFIG, folder.VOCABULARY, folder.BACKBONE)
_LEFTOVERS = (".*.partial.*", "checkpoints/.*.partial.*")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    loss_sum: float = 0.0
    """Over the steps of this epoch so far."""
    epochs: list[dict[str, Any]] = field(default_factory=list)

    def best(self, count: int) -> list[int]:
        """The numbers of the best epochs; of equals, the one with the lower validation loss."""
        ranked = sorted(self.epochs, key=lambda epoch: (-epoch["score"], epoch["valid_loss"]))
        return [epoch["epoch"] for epoch in ranked[:count]]


def finished_epochs(out: Path, identity: str) -> list[dict[str, Any]] | None:
    """The scores of this very run, if the folder holds it finished."""
    record = _read_record(out)
    return record.get("epochs") if record.get("identity") == identity else None


def check_free(out: Path, overwrite: bool, identity: str | None = None) -> bool:
    """Refuses a folder that holds another model. Returns whether it holds this run, unfinished."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: not a folder")
    record = _read_record(out)
    unfinished = record.get("finished") is False
    # Repeating a command resumes it, even one that said to overwrite.
    if unfinished and identity in (None, record["identity"]):
        return True
    held = (folder.WEIGHTS, LAST) if unfinished else (*_MODEL_FILES, RECORD, LAST)
    if overwrite or not any((out / name).exists() for name in held):
        return False
    if unfinished:
        raise InputError(
            f"{out} holds an unfinished run of other data or settings; repeat those, or --overwrite"
        )
    raise InputError(f"{out} already holds a model; choose another folder, or pass --overwrite")


def kept_checkpoints(model: Path) -> list[Path]:
    """The weights of the best epochs, best first."""
    record = read_versioned(model / RECORD, FORMAT_VERSION)
    if not record.get("best"):
        raise InputError(f"{model}: its training has not finished")
    return [_epoch_file(model, epoch) for epoch in record["best"]]


class Checkpoints:
    def __init__(self, out: Path, identity: str, keep: int):
        self.out, self.identity, self.keep = out, identity, keep

    def begin(self, resume: bool) -> None:
        ours = (*_MODEL_FILES, "checkpoints/epoch-*.safetensors", LAST, "logs/events.out.tfevents.*")
        for pattern in _LEFTOVERS if resume else (*_LEFTOVERS, *ours):
            for file in self.out.glob(pattern):
                file.unlink()
        self._record(finished=False)

    def load(self) -> tuple[Position, dict[str, Tensor]] | None:
        if not (path := self.out / LAST).exists():
            return None
        with reading(path), safetensors.safe_open(path, "pt") as file:
            header = check_version(json.loads(file.metadata()["run"]), path, FORMAT_VERSION)
            return Position(**header["position"]), safetensors.torch.load_file(path)

    def save_epoch(self, position: Position, weights: dict[str, Tensor]) -> None:
        """Comes before `save`, so that a run killed between the two writes the same files again."""
        epoch, best = len(position.epochs), position.best(self.keep)
        if epoch in best:
            data = _serialised(weights)
            write_bytes(_epoch_file(self.out, epoch), data)
            if epoch == best[0]:
                write_bytes(self.out / folder.WEIGHTS, data)

    def save(self, position: Position, state: dict[str, Tensor]) -> None:
        header = {"format_version": FORMAT_VERSION, "position": asdict(position)}
        write_bytes(self.out / LAST, _serialised(state, {"run": json.dumps(header)}))
        self._prune(position)

    def finish(self, position: Position) -> None:
        self._prune(position)
        self._record(finished=True, best=position.best(self.keep), epochs=position.epochs)
        (self.out / LAST).unlink()

    def _prune(self, position: Position) -> None:
        for epoch in position.best(len(position.epochs))[self.keep :]:
            _epoch_file(self.out, epoch).unlink(missing_ok=True)

    def _record(self, **fields: Any) -> None:
        write_json(self.out / RECORD, {"format_version": FORMAT_VERSION, "identity": self.identity} | fields)


def diverged() -> InputError:
    return InputError("training diverged, and nothing that is not finite was saved; lower the learning_rate")


def _serialised(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    if not folder.all_finite(tensors):
        raise diverged()
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata)


def _read_record(out: Path) -> dict[str, Any]:
    return read_versioned(out / RECORD, FORMAT_VERSION) if (out / RECORD).exists() else {}


def _epoch_file(out: Path, epoch: int) -> Path:
    return out / "checkpoints" / f"epoch-{epoch:03}.safetensors"
