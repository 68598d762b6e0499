"""Streams the records of JSON Lines, a JSON array, CSV or TSV."""

import csv
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from fastdims.errors import InputError
from fastdims.io.text import open_text

MAX_RECORD = 2**24
"""In characters."""

Records = Iterator[tuple[int, dict[str, Any] | str]]
"""Each row's number, and its values by `column_name` or why it cannot be read."""

_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)


@lru_cache(256)
def column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def read_records(path: Path, wanted: Collection[str]) -> Records:
    """A table's header is its first row with one of the `wanted` columns.

    Rows are numbered as an editor shows them: by line, by spreadsheet row, or by place in the array.
    """
    # Bytes that do not decode cost only their row: see `manifest`.
    with open_text(path, errors="surrogateescape") as file:
        try:
            start = file.read(4096).lstrip()
            file.seek(0)
            if re.match(r"\[\s*[{\]]|\{ *\n", start):
                yield from _json_stream(path, file)
            elif start.startswith("{") or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
                yield from _json_lines(_lines(path, file))
            else:
                yield from _table(path, _lines(path, file), wanted)
        except UnicodeError:
            raise InputError(f"{path}: not all of it is {file.encoding} text; save it as UTF-8") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1):
        if len(line) == MAX_RECORD:
            raise InputError(f"{path}, line {number}: longer than the limit of {MAX_RECORD:,} characters")
        yield line


def _record(value: Any) -> dict[str, Any] | str:
    if not isinstance(value, dict):
        return "not a JSON object"
    return {column_name(name): cell for name, cell in value.items()}


def _json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield number, _record(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, f"not valid JSON ({getattr(error, 'msg', error)})"


def _json_stream(path: Path, file: TextIO) -> Records:
    """An array, or indented objects one after another, without holding the file in memory."""
    text = file.read(2**16).lstrip()
    in_array = text.startswith("[")
    at = int(in_array)
    for number in count(1):
        while True:
            at = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
            if in_array and text.startswith("]", at):
                if (text[at + 1 :] + file.read(2**16)).strip():
                    raise InputError(f"{path}, row {number}: more follows the end of the array")
                return
            try:
                value, at = _DECODER.raw_decode(text, at)
                break
            except (ValueError, RecursionError) as error:
                text, at = text[at:], 0
                more = file.read(max(2**16, len(text)))
                if not (text or more or in_array):
                    return
                if not more or len(text) > MAX_RECORD:
                    cause = getattr(error, "msg", error) if text else "the array is cut short"
                    raise InputError(f"{path}, row {number}: not valid JSON ({cause})") from None
                text += more
        yield number, _record(value)


def _table(path: Path, lines: Iterator[str], wanted: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    top = list(islice(lines, 50))
    headers = [
        (number, delimiter, names)
        for number, line in enumerate(top, 1)
        for delimiter in ",\t;|"
        for names in [[column_name(cell) for cell in _cells(line, delimiter)]]
        if any(name in wanted for name in names)
    ]
    if not headers:
        if not any(line.strip() for line in top):
            return
        raise InputError(
            f"{path}: no column is called {' or '.join(wanted)}; name it with --column content=NAME"
        )
    # A title above the header may be the one word "Text".
    number, delimiter, names = next((h for h in headers if sum(map(bool, h[2])) > 1), headers[0])
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, row {number}: two columns are called {twice[0]}")
    for row, cells in enumerate(_rows(chain(top[number:], lines), delimiter), number + 1):
        if cells is None:
            yield row, "a quotation mark is out of place or never closed"
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield (
                row,
                f"{len(cells)} cells under {len(names)} columns; quote any text that holds {delimiter!r}",
            )
        elif any(cell.strip() for cell in cells) and [column_name(cell[:100]) for cell in cells] != names:
            yield row, dict(zip(names, cells, strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[list[str] | None]:
    """As csv.reader, but a stray quotation mark cannot swallow the rows after it."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                taken.clear()
                yield cells
            return
        except csv.Error:
            # Plain TSV has no quoting, so there the mark is part of the text.
            yield taken[0].rstrip("\n").split("\t") if delimiter == "\t" else None
            again.extendleft(reversed(taken[1:]))
            taken.clear()
