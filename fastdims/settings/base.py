"""How all settings are declared, checked and changed.

A setting is one field of a frozen dataclass. Its annotation holds its type and its limits, and from that it
is checked, read from `--set` and `--config`, and stored with a model.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from fastdims.errors import InputError

ADDED = "added"
"""Annotates a setting that a released version lacks, and whose default does what that version did.

While it has that default it stays out of `as_key`, so that stored runs and prepared data keep their names.
"""

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Range:
    """The limits of a number.

    Args:
        low: The least value.
        high: The greatest value.
        above: Whether `low` itself is left out.
        below: Whether `high` itself is left out.

    Example:
        >>> Probability = Annotated[float, Range(0, 1, below=True)]
    """

    low: float
    high: float = math.inf
    above: bool = False
    below: bool = False

    def __contains__(self, value: float) -> bool:
        at_open_end = (self.above and value == self.low) or (self.below and value == self.high)
        return self.low <= value <= self.high and not at_open_end

    def __str__(self) -> str:
        lower = f"{'above' if self.above else 'at least'} {self.low:,}"
        if self.high == math.inf:
            return lower
        if self.above or self.below:
            return f"{lower} and {'below' if self.below else 'at most'} {self.high:,}"
        return f"from {self.low:,} to {self.high:,}"


Count = Annotated[int, Range(1)]
Positive = Annotated[float, Range(0, above=True)]
NotNegative = Annotated[float, Range(0)]
Dropout = Annotated[float, Range(0, 1, below=True)]


@dataclass(frozen=True)
class Section:
    """The base of every group of settings. A field may itself be a group.

    Making one checks each field against its `Range` or `Literal`, and raises `InputError`. A rule that joins
    two fields goes in `__post_init__`.

    Example:
        >>> @dataclass(frozen=True)
        ... class Crop(Section):
        ...     side: Annotated[int, Range(8, 1024)] = 224
        >>> Crop().change({"side": "64"})
        Crop(side=64)
    """

    table: ClassVar[str] = ""
    """The name that may come before the keys of a group that is used by itself, as in `[concepts]`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (kind, notes) = getattr(self, field.name), _declared(field)
            if get_origin(kind) is Literal and value not in get_args(kind):
                *others, last = get_args(kind)
                raise InputError(f"{field.name} must be {', '.join(others)} or {last}, not {value!r}")
            for limits in notes:
                if isinstance(limits, Range) and value is not None and value not in limits:
                    raise InputError(f"{field.name} must be {limits}, not {value!r}")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The settings that the paper describes, with `changes` to its fields."""
        return cls(**changes)

    @classmethod
    def preset(cls, name: str | None) -> Self:
        """The preset `default` or `paper`. None is the default."""
        if name not in (None, "default", "paper"):
            raise InputError(f"the preset must be default or paper, not {name!r}")
        return cls.paper() if name == "paper" else cls()

    @classmethod
    def flatten(cls, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Gives every change its full key, and refuses a key that names no setting.

        Args:
            changes: Values by keys such as `training.epochs` or just `epochs`, or a table for each group.

        Returns:
            The same values by their full keys. Of two spellings of one key, the later holds.
        """
        full_keys = {key: key for key in cls._keys()}
        spellings = {key.rpartition(".")[2]: key for key in full_keys} | full_keys
        if cls.table:
            spellings |= {f"{cls.table}.{key}": key for key in full_keys}
        flat = {}
        for key, value in _dotted(changes):
            if key not in spellings:
                from difflib import get_close_matches

                guesses = get_close_matches(key, spellings, n=1)
                hint = f"; did you mean {guesses[0]}?" if guesses else ""
                raise InputError(f"no setting is called {key}{hint}")
            flat[spellings[key]] = value
        return flat

    def change(self, changes: Mapping[str, Any]) -> Self:
        """A checked copy with `changes`, whose keys are as for `flatten`. A value may be given as text."""
        flat, values = self.flatten(changes), {}
        for field in fields(self):
            prefix = f"{field.name}."
            if field.name in flat:
                values[field.name] = _converted(field, flat[field.name])
            elif inner := {key.removeprefix(prefix): flat[key] for key in flat if key.startswith(prefix)}:
                values[field.name] = getattr(self, field.name).change(inner)
        return replace(self, **values)

    def differences(self, other: Self) -> str:
        """Names the fields in which this differs from `other`, for a message."""
        pairs = {
            field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        }
        return ", ".join(f"{name} {own} and not {its}" for name, (own, its) in pairs.items() if own != its)

    def as_key(self) -> dict[str, Any]:
        """The values as JSON for the key of a cache or a run. See `ADDED`."""
        values = {}
        for field in fields(self):
            value, (_, notes) = getattr(self, field.name), _declared(field)
            if ADDED not in notes or value != field.default:
                values[field.name] = value.as_key() if isinstance(value, Section) else value
        return values

    @classmethod
    def _keys(cls) -> Iterator[str]:
        for field in fields(cls):
            kind, _ = _declared(field)
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from (f"{field.name}.{key}" for key in kind._keys())
            else:
                yield field.name


def _declared(field: Field) -> tuple[Any, list[Any]]:
    """A field's type, and what it is annotated with."""
    kind, *notes = get_args(field.type) if get_origin(field.type) is Annotated else (field.type,)
    return kind, notes


def _dotted(changes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in changes.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".strip().lower().replace("-", "_"), value


def _converted(field: Field, value: Any) -> Any:
    kind, _ = _declared(field)
    types = get_args(kind) or (kind,)
    if get_origin(kind) is Literal or type(value) in types:
        return value
    from pydantic import TypeAdapter, ValidationError

    try:
        # As text, so that `true` is no number.
        return TypeAdapter(kind).validate_python(str(value))
    except ValidationError:
        wanted = next((name for option, name in _TYPE_NAMES.items() if option in types), kind)
        raise InputError(f"{field.name} must be {wanted}, not {value!r}") from None
