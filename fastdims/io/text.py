"""Text files, in whatever encoding they were saved."""

from pathlib import Path
from typing import TextIO

from fastdims.errors import InputError

MAX_TEXT_BYTES = 16 * 2**20
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "gb18030",
    "big5hkscs",
    "cp1252",
)


def open_text(path: Path | str, errors: str = "strict") -> TextIO:
    """Opens a text file of any size. Every kind of line end reads as a newline."""
    import chardet

    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    with path.open("rb") as file:
        start = file.read(2**20)
    found = chardet.detect(
        start, max_bytes=len(start) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    if found["encoding"] is None:
        raise InputError(f"{path}: not a text file; save it as plain text")
    return path.open(encoding="utf-8" if found["encoding"] == "ascii" else found["encoding"], errors=errors)


def read_text(path: Path | str) -> str:
    with open_text(path) as file:
        if Path(path).stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
        try:
            return file.read()
        except UnicodeError:
            raise InputError(f"{path}: not all of it is {file.encoding} text; save it as UTF-8") from None
