"""The settings of the beam search and the optimizer. Nothing here needs torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from fastdims.errors import InputError

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_SUMMARIZER = "facebook/bart-large-cnn"


@dataclass(frozen=True)
class SearchSettings:
    beams: int = 4
    min_length: int = 1
    """In words, without the end mark."""
    max_length: int = 30
    length_penalty: float = 1.0
    """A finished summary scores its log-probability over `steps ** length_penalty`."""
    no_repeat_ngram: int = 3
    """No run of this many words appears twice; 0 allows any."""
    n_best: int = 1

    def __post_init__(self) -> None:
        within(self, "beams", 1, 32)
        within(self, "max_length", 1, 1024)
        require(self, "n_best", lambda value: 1 <= value <= self.beams, "from 1 to beams")
        require(self, "min_length", lambda value: 0 <= value <= self.max_length, "from 0 to max_length")
        within(self, "length_penalty no_repeat_ngram", 0)


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adam", "adagrad"] = "adam"
    learning_rate: float = 2e-3
    clip_value: float = 2.0
    """Each element of the gradient is clipped to this size."""
    weight_decay: float = 0.0
    """Decoupled from the gradient, as in AdamW."""

    def __post_init__(self) -> None:
        one_of(self, "name", "adam", "adagrad")
        require(self, "learning_rate clip_value", lambda value: value > 0, "above 0")
        within(self, "weight_decay", 0)

    @classmethod
    def paper(cls) -> Self:
        """The paper gives no learning rate. At the 0.15 of See et al., cover scores collapsed to ties."""
        return cls("adagrad", learning_rate=0.05)


def require(settings: object, names: str, holds: Callable[[Any], bool], wanted: str) -> None:
    for name in names.split():
        if not holds(value := getattr(settings, name)):
            raise InputError(f"{name} must be {wanted}, not {value!r}")


def within(settings: object, names: str, low: float, high: float = math.inf) -> None:
    wanted = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
    require(settings, names, lambda value: low <= value <= high, wanted)


def one_of(settings: object, name: str, *choices: str) -> None:
    require(settings, name, choices.__contains__, f"{', '.join(choices[:-1])} or {choices[-1]}")
