"""Writing files whole or not at all, and reading our own. `outputs` decides what may be replaced."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastdims.errors import InputError, one_line

PARTIAL_NAME = r"\..*\.[0-9a-f]{8}\.partial(\.[^.]*)?"
"""Matches the names of the temporary files of `atomic`."""


@contextmanager
def atomic(path: Path | str) -> Iterator[Path]:
    """Replaces a file only once its new content is whole and on the disk.

    Args:
        path: The file. Its folder is made if it is missing.

    Yields:
        A temporary path beside it, with the same suffix, to write to.

    Example:
        >>> with atomic("cover.jpg") as partial:
        ...     image.save(partial)
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path | str, data: bytes) -> None:
    """Writes `data` through `atomic`."""
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path | str, value: Any) -> None:
    """Writes `value` as JSON through `atomic`."""
    write_bytes(path, json_bytes(value))


def json_bytes(value: Any) -> bytes:
    """The content of a JSON file: indented UTF-8."""
    return _encoded(json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def json_line(value: Any) -> str:
    """One line of a JSON Lines file."""
    return _encoded(json.dumps(value, ensure_ascii=False) + "\n").decode()


def _encoded(text: str) -> bytes:
    """A file's name that is not UTF-8 holds lone surrogates, which become JSON's own escapes."""
    return text.encode(errors="backslashreplace")


def peek_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file that may or may not be ours. For any other file, or none, it is empty."""
    try:
        value = json.loads(path.read_bytes()) if path.stat().st_size < 2**28 else None
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a missing or damaged file of ours raises into one line that names it.

    Args:
        path: The file that the block reads.

    Example:
        >>> with reading(path):
        ...     words = json.loads(path.read_bytes())
    """
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except Exception as error:
        raise InputError(f"{path}: damaged ({one_line(error)})") from error
