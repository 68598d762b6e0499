"""What the readers of tables and JSON have in common: numbered records, and the names of columns."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from fastdims.errors import InputError

MAX_RECORD = 2**24
"""The longest line or cell, in characters."""

IsRow = Callable[[Collection[str]], bool]
"""Says whether these columns, spelled by `column_name`, are those of the rows that a caller wants."""


class Record(NamedTuple):
    """One row of a table, or one item of a JSON file.

    Attributes:
        number: As an editor shows it: the line, the spreadsheet row, or the position in the array from 1.
        value: A dict by the file's own column names, or any other JSON value.
        problem: Why the row cannot be read, or "" if it can.

    Example:
        >>> Record(2, {"Title": "Rain"}).value["Title"]
        'Rain'
    """

    number: int
    value: Any
    problem: str = ""


@lru_cache(1024)
def column_name(header: str) -> str:
    """Spells a column's name so that letter case, spaces and hyphens do not matter.

    Args:
        header: The name as a file has it.

    Returns:
        The name in lower case, with underscores.

    Example:
        >>> column_name(" Cover Index")
        'cover_index'
    """
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def fields(value: Any, where: str) -> dict[str, Any]:
    """Gives a record's values by `column_name`.

    Args:
        value: A record's value. Anything but a dict raises `InputError`.
        where: The file and row, for that error.

    Returns:
        The same values under the new names.

    Example:
        >>> fields({"Start Time": 3}, "a.json, row 1")
        {'start_time': 3}
    """
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected an object, not {value!r:.40}")
    return {column_name(name): cell for name, cell in value.items()}
