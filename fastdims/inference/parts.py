"""What a writer and a cover chooser have in common, and the options that they are loaded from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from fastdims.backbones.loading import LOADING
from fastdims.errors import InputError

if TYPE_CHECKING:
    from fastdims.inference.trained import TrainedModel

_NO_SEARCH = {"beams": 1, "n_best": 1, "min_length": 0, "max_length": 1}


@dataclass
class Options:
    """The arguments of `Summarizer.load`. Each part takes what it needs."""

    device: torch.device
    model: Path | str | None = None
    summarizer: str | None = None
    image_text_model: str | None = None
    search: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the writer's search, such as {"beams": 2}."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Changes to what the DIMS model reads, such as {"frames.count": 20}."""
    model_writes: bool = True
    """False where the DIMS model only chooses covers, which spares it the search."""
    headline: bool = False
    """Whether the writer gives one line in place of a summary."""

    @cached_property
    def trained(self) -> "TrainedModel":
        """The DIMS model. A writer and a chooser that both ask for it get the same one."""
        from fastdims.inference.trained import TrainedModel
        from fastdims.store.folder import ModelFolder

        if not self.model:
            raise InputError("dims needs a trained model: give --model")
        changes = {**self.reading, "search": self.search if self.model_writes else _NO_SEARCH}
        return TrainedModel(ModelFolder.open(self.model).for_inference(changes), self.device)


class Part(ABC):
    """A writer or a cover chooser. Several threads may call one at the same time."""

    uses: ClassVar[frozenset[str]] = frozenset()
    """Which of `model`, `summarizer` and `image_text_model` it takes from its `Options`."""
    window: int = 512
    """The most stories that it should be given at once."""

    @classmethod
    def load(cls, options: Options) -> Self:
        """Makes it as `--writer` or `--chooser` does."""
        return cls()

    @property
    @abstractmethod
    def identity(self) -> Any:
        """JSON that changes whenever its results would. `--batch` files its results under it."""


def part_class(kind: str, name: str, known: Mapping[str, str]) -> Any:
    """Imports the class that `known` lists under `name`."""
    if name not in known:
        raise InputError(f"the {kind} must be one of {', '.join(known)}, not {name!r}")
    with LOADING:  # two threads that enter one package by different modules can deadlock Python's imports
        return resolve_name(known[name]) if known[name] else None
