"""Changes to settings, from a TOML file and the command line."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastdims.errors import InputError
from fastdims.io.text import read_text
from fastdims.settings import Section, Settings


def read_changes(
    file: Path | None, assignments: Iterable[str] = (), kind: type[Section] = Settings
) -> dict[str, Any]:
    """Reads what `--config` and `--set` give.

    Args:
        file: A TOML file, or None.
        assignments: `key=value` strings, which override the file.
        kind: The settings that the keys must belong to.

    Returns:
        The values by their full keys, for the `change` of such settings.

    Example:
        >>> read_changes(None, ["epochs=5"])
        {'training.epochs': '5'}
    """
    try:
        changes = kind.flatten(tomllib.loads(read_text(file))) if file else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: not valid TOML ({error})") from None
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, not {assignment!r}")
        changes |= kind.flatten({key: value.strip()})
    return changes
