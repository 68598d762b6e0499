"""A run's curves, for TensorBoard."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastdims.errors import InputError
from fastdims.io.outputs import Outputs
from fastdims.runtime import distributed
from fastdims.store.layout import LOGS


class Logs:
    """Writes scalars if that is wanted, and else does nothing.

    Args:
        wanted: Whether to write. If TensorBoard is then missing, this raises `InputError`.

    Example:
        >>> with (logs := Logs(wanted=True)).writing(outputs, step=0):
        ...     logs.add("train", {"loss": 2.5}, step=50)
    """

    def __init__(self, wanted: bool):
        self._writer_class: Any = None
        self._writer: Any = None
        if wanted:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError(
                    "for TensorBoard logs, install fastdims with its [tensorboard] extra"
                ) from None
            self._writer_class = SummaryWriter

    @contextmanager
    def writing(self, outputs: Outputs, step: int) -> Iterator[None]:
        """Opens a log in the run's folder, which hides what earlier logs hold of steps after `step`."""
        if not self._writer_class or distributed.rank():
            yield
            return
        folder, suffix = outputs.folder / LOGS, f".{secrets.token_hex(4)}"
        with self._writer_class(str(folder), purge_step=step + 1, filename_suffix=suffix) as self._writer:
            for file in folder.glob(f"*{suffix}"):
                outputs.growing(f"{LOGS}/{file.name}", just_made=True)
            yield

    def add(self, group: str, values: Mapping[str, float], step: int) -> None:
        """Logs each value as `group/name`."""
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)
