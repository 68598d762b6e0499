"""The folder that a run trains into: whether it may, whether it resumes, and what it replaces."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastdims.io.files import peek_json
from fastdims.io.migrations import migrated
from fastdims.io.outputs import Inputs, Outputs
from fastdims.runtime import distributed
from fastdims.store.layout import LAST_CHECKPOINT, RUN, WEIGHTS
from fastdims.store.models import Diverged
from fastdims.store.saving import model_outputs, names_of, occupied, put_in_place
from fastdims.training.checkpoints import Identity


class Destination:
    """A run's `--out`. A run that replaces a model trains in a hidden subfolder, and moves in when it ends.

    Args:
        folder: Where the model is to be.
        overwrite: Whether a model or another unfinished run in it may be replaced.
        inputs: Files that the run reads.

    Example:
        >>> with Destination(Path("model"), overwrite=False, inputs=[]).training(identity) as outputs:
        ...     Checkpoints(outputs, identity, keep=5)
    """

    def __init__(self, folder: Path, overwrite: bool, inputs: Inputs):
        self.folder, self._overwrite, self._inputs = folder, overwrite, list(inputs)
        self._staged = self._outputs().staging_folder

    def check(self, may_be_finished: bool) -> None:
        """Refuses what can be seen before the data is prepared. A finished run may be this very one."""
        record = _record(self.folder)
        may_be_this_run = _record(self._staged) or (record and (may_be_finished or not record["finished"]))
        if self._is_occupied() and not (self._overwrite or may_be_this_run):
            raise occupied(self.folder)
        self._check_names(self._outputs())

    def finished_epochs(self, identity: Identity) -> list[dict[str, Any]] | None:
        """The scores of this very run, if the folder holds it finished."""
        record = _record(self.folder)
        return record.get("epochs") if identity.is_of(record) else None

    def complete_replacement(self, identity: Identity) -> bool:
        """Moves this run in, if it ended and was killed while it replaced a model. Returns whether it did."""
        record = _record(self._staged)
        if not (identity.is_of(record) and record["finished"]):
            return False
        with self._outputs() as outputs:
            self._move_in(outputs)
        return True

    @contextmanager
    def training(self, identity: Identity) -> Iterator[Outputs]:
        """Holds the lock, and yields the place for the run's files. It holds none of another run's."""
        with self._outputs() as outputs:
            self._check_names(outputs)
            # Repeating a command resumes it, even one that said to overwrite.
            resumes_here, resumes_staged = (
                _is_unfinished(folder, identity) for folder in (self.folder, self._staged)
            )
            replaces = not resumes_here and self._is_occupied()
            if replaces and not (self._overwrite or resumes_staged):
                raise occupied(self.folder)
            distributed.barrier()
            if distributed.rank() == 0:
                outputs.remove_partial_files("checkpoints")
                if not (replaces and resumes_staged):
                    shutil.rmtree(self._staged, ignore_errors=True)
                if not (replaces or resumes_here):
                    outputs.remove(*outputs.names())  # of a run that had saved no weights
            distributed.barrier()
            if not replaces:
                yield outputs
                return
            try:
                with model_outputs(self._staged, together=True) as staged:
                    if distributed.rank() == 0:
                        staged.remove_partial_files("checkpoints")
                    yield staged
            except Diverged:
                shutil.rmtree(self._staged, ignore_errors=True)
                raise
            self._move_in(outputs)

    def _outputs(self) -> Outputs:
        return model_outputs(self.folder, self._inputs, together=True)

    def _is_occupied(self) -> bool:
        outputs = self._outputs()
        return (
            outputs.owns(WEIGHTS)
            or outputs.owns(LAST_CHECKPOINT)
            or bool(_record(self.folder).get("finished"))
        )

    def _check_names(self, outputs: Outputs) -> None:
        epochs = self.folder.glob("checkpoints/epoch-[0-9][0-9][0-9]*.safetensors")
        outputs.check(
            *names_of(self.folder, "dims"),
            RUN,
            LAST_CHECKPOINT,
            *(f"checkpoints/{file.name}" for file in epochs),
        )

    def _move_in(self, outputs: Outputs) -> None:
        if distributed.rank() == 0:
            (self._staged / LAST_CHECKPOINT).unlink(missing_ok=True)
            put_in_place(outputs, self._staged)
            shutil.rmtree(self._staged)


def _record(folder: Path) -> dict[str, Any]:
    record = peek_json(folder / RUN)
    return (
        migrated("run", record, folder / RUN)
        if {"format_version", "identity", "finished"} <= record.keys()
        else {}
    )


def _is_unfinished(folder: Path, identity: Identity) -> bool:
    record = _record(folder)
    return identity.is_of(record) and not record["finished"]
