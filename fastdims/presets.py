"""Every setting, the presets, and changes to them from a file or the command line."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fastdims.errors import InputError
from fastdims.io.text import read_text
from fastdims.model.config import DIMSConfig
from fastdims.settings import OptimizerSettings, SearchSettings, within

PRECOMPUTED = "precomputed"
"""The backbone of data whose rows bring their own `features`."""


@dataclass(frozen=True)
class TextSettings:
    source_length: int = 160
    """The model reads this many words of an article."""
    target_length: int = 30
    max_vocabulary: int = 50_000
    min_count: int = 0
    """Rarer words can only be copied. 0 chooses by the size of the corpus."""

    def __post_init__(self) -> None:
        within(self, "source_length target_length", 1, 16_384)
        within(self, "max_vocabulary", 5, 1_000_000)
        within(self, "min_count", 0, 1_000_000)

    def min_count_for(self, words: int) -> int:
        return self.min_count or (10 if words >= 1_000_000 else 5 if words >= 200_000 else 2)


@dataclass(frozen=True)
class FrameSettings:
    backbone: str = "resnet50.a1_in1k"
    """A timm model, an image-text model, or `pixels`, which needs no download."""
    height: int = 224
    width: int = 224
    sampler: Literal["evenly", "every_nth"] = "evenly"
    count: int = 10
    step: int = 120
    """Frames between candidates, for `every_nth`."""
    tolerance: float = 0.0
    """Seconds by which a candidate may move to a frame that is cheaper to decode."""
    train_backbone: bool = False

    def __post_init__(self) -> None:
        within(self, "height width", 8, 1024)
        within(self, "count", 1, 5000)
        within(self, "step", 1, 1_000_000)
        within(self, "tolerance", 0, 86_400)


@dataclass(frozen=True)
class TrainingSettings:
    optimizer: Literal["adam", "adagrad"] = "adam"
    learning_rate: float = 6e-3
    schedule: Literal["linear", "constant"] = "linear"
    warmup: float = 0.03
    """The share of the steps over which the learning rate rises."""
    backbone_rate: float = 0.01
    """The share of the learning rate that a trained backbone gets."""
    clip_value: float = 2.0
    weight_decay: float = 0.1
    """For epochs of up to 500 steps. Longer ones get less, so that an epoch decays the weights no more."""
    batch_size: int = 48
    """Of all processes together."""
    epochs: int = 0
    """0 chooses by the size of the corpus."""
    patience: int = 10
    """Stop after this many epochs with no better validation score; 0 never stops early."""
    select_by: Literal["both", "summary", "cover"] = "both"
    valid_rows: int = 3000
    """Each epoch is scored on at most this many rows."""
    keep: int = 5
    checkpoint_minutes: float = 5.0
    seed: int = 0

    def __post_init__(self) -> None:
        within(self, "batch_size valid_rows keep", 1, 1_000_000)
        within(self, "epochs patience checkpoint_minutes weight_decay", 0, 1_000_000)
        within(self, "learning_rate clip_value", 1e-12, 1e30)
        within(self, "backbone_rate", 1e-6, 1)
        within(self, "warmup", 0, 1)
        within(self, "seed", 0, 2**32 - 1)

    def epochs_for(self, steps_per_epoch: int) -> int:
        return self.epochs or min(max(10, -(-400 // steps_per_epoch)), 60)

    def weight_decay_for(self, steps_per_epoch: int) -> float:
        return self.weight_decay * min(1, 500 / steps_per_epoch)

    def learning_rate_at(self, step: int, steps: int) -> float:
        rise = min(1.0, (step + 1) / max(1.0, self.warmup * steps))
        return self.learning_rate * rise * (1 - step / steps if self.schedule == "linear" else 1)


@dataclass(frozen=True)
class Settings:
    """The default preset."""

    model: DIMSConfig = field(default_factory=DIMSConfig)
    text: TextSettings = TextSettings()
    frames: FrameSettings = FrameSettings()
    training: TrainingSettings = TrainingSettings()
    search: SearchSettings = field(default_factory=SearchSettings)

    def change(self, changes: Mapping[str, Any]) -> "Settings":
        """Takes keys such as `training.epochs` or just `epochs`, or a table for each section."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in flatten(changes).items():
            section, name = key.split(".")
            wanted = get_type_hints(type(getattr(self, section)))[name]
            sections.setdefault(section, {})[name] = _checked(key, value, wanted)
        return replace(self, **{name: replace(getattr(self, name), **new) for name, new in sections.items()})


PRESETS = {
    "default": Settings(),
    "paper": Settings(
        DIMSConfig.paper(),
        TextSettings(source_length=100),
        FrameSettings(height=64, width=128, sampler="every_nth"),
        TrainingSettings(
            "adagrad",
            learning_rate=OptimizerSettings.paper().learning_rate,
            schedule="constant",
            warmup=0.0,
            weight_decay=0.0,
            batch_size=16,
        ),
        SearchSettings(min_length=10, no_repeat_ngram=0),
    ),
}

_KEYS = [f"{section}.{name}" for section, values in asdict(Settings()).items() for name in values]


def flatten(changes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Gives every change its full key, `section.name`."""
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
            continue
        key = (prefix + key).strip().lower().replace("-", "_")
        names = {full.split(".")[1]: full for full in _KEYS} | {full: full for full in _KEYS}
        if key not in names:
            guess = get_close_matches(key, names, n=1)
            raise InputError(f"no setting is called {key}" + (f"; did you mean {guess[0]}?" if guess else ""))
        flat[names[key]] = value
    return flat


def read_changes(file: Path | None, assignments: Iterable[str]) -> dict[str, Any]:
    """The changes in a TOML file, then those of `key=value` strings."""
    try:
        changes = flatten(tomllib.loads(read_text(file))) if file else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: not valid TOML ({error})") from None
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        changes |= flatten({key: value.strip()})
    return changes


def preset(name: str) -> Settings:
    if name not in PRESETS:
        raise InputError(f"the preset must be {' or '.join(PRESETS)}, not {name!r}")
    return PRESETS[name]


def differences(one: Any, other: Any) -> str:
    """Names the fields in which two sections differ."""
    pairs = ((f.name, getattr(one, f.name), getattr(other, f.name)) for f in fields(one))
    return ", ".join(f"{name} {a} and not {b}" for name, a, b in pairs if a != b)


def _checked(key: str, value: Any, wanted: Any) -> Any:
    if get_origin(wanted) is Literal:
        if value not in get_args(wanted):
            raise InputError(f"{key} must be {' or '.join(map(str, get_args(wanted)))}, not {value!r}")
        return value
    try:
        return {"true": True, "false": False}[str(value).lower()] if wanted is bool else wanted(str(value))
    except (KeyError, ValueError):
        kind = {bool: "true or false", int: "a whole number", float: "a number"}[wanted]
        raise InputError(f"{key} must be {kind}, not {value!r}") from None
