"""Text files, in whatever encoding they were saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fastdims.errors import InputError
from fastdims.runtime.progress import log

MAX_TEXT_BYTES = 16 * 2**20
"""Of a file that is read at once: an article, a transcript or a list."""
MAX_TABLE_BYTES = 8 * 2**30
"""Of a file that is read row by row."""

_A_MERE_GUESS = 0.01  # of chardet's confidence: Chinese UTF-8 with one stray byte passes for Greek at 0.005

# What to say of a file that is not text, by a part of its media type.
_NOT_TEXT = {
    "pdf": "a PDF file; save its text as plain text",
    "rtf": "an RTF file; save it as plain text",
    "wordprocessingml": "a Word (DOCX) file; save it as plain text",
    "opendocument.text": "an OpenDocument (ODT) file; save it as plain text",
    "epub": "an EPUB file; save its text as plain text",
    "spreadsheet": "a spreadsheet (XLSX or ODS); save it as CSV",
    "parquet": "a Parquet file; save it as JSON Lines or CSV",
    "gzip": "compressed with gzip; unpack it first",
    "bzip2": "compressed with bzip2; unpack it first",
    "xz": "compressed with xz; unpack it first",
    "zstd": "compressed with zstd; unpack it first",
    "/zip": "a ZIP archive; unpack it first",
}


@contextmanager
def open_text(path: Path | str, max_bytes: int, errors: str = "strict") -> Iterator[TextIO]:
    """Opens a text file in the encoding that chardet finds. Every kind of line end reads as a newline.

    Args:
        path: The file.
        max_bytes: A larger file is refused.
        errors: What to do with bytes that do not decode, as for `open`.

    Returns:
        A context manager that gives the open file. Anything but text raises an `InputError` that names
        its format.

    Example:
        >>> with open_text("train.csv", MAX_TABLE_BYTES) as file:  # doctest: +SKIP
        ...     header = file.readline()
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes >> 20:,} MB")
    with path.open(encoding=_encoding(path), errors=errors) as file:
        try:
            yield file
        except UnicodeError:
            raise InputError(f"{path}: not all of it is {file.encoding} text; save it as UTF-8") from None


def read_text(path: Path | str) -> str:
    """Reads a whole text file of up to 16 MB, as `open_text` decodes it.

    Args:
        path: The file.

    Returns:
        Its text.

    Example:
        >>> read_text("story.txt")  # doctest: +SKIP
        'The mayor opened the bridge.\\n'
    """
    with open_text(path, MAX_TEXT_BYTES) as file:
        return file.read()


def _encoding(path: Path) -> str:
    import chardet

    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)
    media_type = "text/rtf" if data.startswith(rb"{\rtf") else str(found["mime_type"])
    if found["encoding"] is None or media_type == "text/rtf":
        name = path.suffix.removeprefix(".") if media_type == "application/octet-stream" else media_type
        other = f"not a text file ({name or 'binary'}); convert it to a text format"
        raise InputError(f"{path}: {next((v for part, v in _NOT_TEXT.items() if part in media_type), other)}")
    if data and found["confidence"] < _A_MERE_GUESS:
        raise InputError(f"{path}: its encoding cannot be told, as when two are mixed; save it as UTF-8")
    if data and found["confidence"] < chardet.MINIMUM_THRESHOLD:
        log.warning(f"{path}: not UTF-8, so it was read as {found['encoding']}")
    return found["encoding"]
