"""The one reader of tables and JSON: manifests, concept data, segments and timed transcripts."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from fastdims.errors import InputError
from fastdims.io.json_records import array_records, document_records, line_records
from fastdims.io.records import MAX_RECORD, IsRow, Record, column_name
from fastdims.io.text import MAX_TABLE_BYTES, open_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

_TOP_LINES = 50
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_JSON_START = re.compile(r'\{\s*["}]|\[\s*(?:["{\]]|\[\s*[-\d"]|-?[\d.]+\s*,)')


class NoHeader(InputError):
    """A file is not JSON, and no line near its top names the wanted columns."""


class _Header(NamedTuple):
    number: int
    delimiter: str
    names: list[str]


def read_records(path: Path | str, is_row: IsRow) -> Iterator[Record]:
    """Streams the rows of JSON, JSON Lines, or a table parted by commas, semicolons, tabs or bars.

    The content tells the format. Blank rows, a title above the header and a repeated header are left out.

    Args:
        path: The file.
        is_row: Knows the wanted columns by their `column_name`. It finds a table's header, and the rows
            inside JSON such as `{"user": ..., "posts": [...]}`.

    Returns:
        The records in order. A bad row is a record with a `problem`; a bad file raises `InputError`.

    Example:
        >>> list(read_records("news.csv", lambda names: "title" in names))  # doctest: +SKIP
        [Record(number=2, value={'Title': 'Rain'}, problem='')]
    """
    path = Path(path)
    # Bytes that do not decode cost only their row.
    with open_text(path, MAX_TABLE_BYTES, errors="surrogateescape") as file:
        start = file.read(2**16).lstrip()
        file.seek(0)
        if _ARRAY_OF_OBJECTS.match(start):
            yield from array_records(path, file)
        elif not (looks_like_json(start) or path.suffix.lower() in JSON_SUFFIXES):
            yield from _table_records(path, _lines(path, file), is_row)
        elif _is_json_lines(file):
            yield from line_records(_lines(path, file))
        else:
            yield from document_records(path, file.read(), is_row)


def read_values(path: Path | str, is_row: IsRow) -> dict[str, object]:
    """Reads every row as `read_records` does, for files in which one bad row is an error.

    Args:
        path: The file.
        is_row: As for `read_records`.

    Returns:
        Each row's value, by where it stands.

    Example:
        >>> read_values("cuts.json", lambda names: "start" in names)  # doctest: +SKIP
        {'cuts.json, row 1': [0, 12]}
    """
    values = {}
    for record in read_records(path, is_row):
        where = f"{path}, row {record.number}"
        if record.problem:
            raise InputError(f"{where}: {record.problem}")
        values[where] = record.value
    return values


def looks_like_json(text: str) -> bool:
    """Tells JSON from prose that opens with a bracket.

    Args:
        text: A file's text, or its start, with no white space before it.

    Returns:
        Whether it opens as a JSON object or array does.

    Example:
        >>> looks_like_json('{"text": "Hello"}'), looks_like_json("[Music] Hello")
        (True, False)
    """
    return bool(_JSON_START.match(text))


def split_cells(line: str, delimiter: str) -> list[str]:
    """Splits one line of a table.

    Args:
        line: The line, in which cells may be quoted.
        delimiter: The character between cells.

    Returns:
        The cells, without quotes or outer white space.

    Example:
        >>> split_cells('1, "a, b"', ",")
        ['1', 'a, b']
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), ""), 1):
        if len(line) == MAX_RECORD:
            raise InputError(f"{path}, line {number}: longer than the limit of {MAX_RECORD:,} characters")
        yield line


def _is_json_lines(file: TextIO) -> bool:
    """Whether the first line, or else the second, is a whole value with another line beside it."""
    lines = list(islice(filter(str.strip, iter(lambda: file.readline(MAX_RECORD), "")), 2))
    file.seek(0)
    if len(lines) < 2 or lines[0].lstrip().startswith("[") or lines[0].rstrip().endswith(("[", "{")):
        return False
    return any(isinstance(record.value, dict) for record in line_records(lines))


def _table_records(path: Path, lines: Iterator[str], is_row: IsRow) -> Iterator[Record]:
    top = list(islice(lines, _TOP_LINES))
    if not any(map(str.strip, top)) and not any(map(str.strip, lines)):
        return
    header = _find_header(path, top, is_row)
    names, spelled = header.names, [column_name(name) for name in header.names]
    rows = _rows(chain(top[header.number :], lines), header)
    first_rows = list(islice(rows, _TOP_LINES))
    # Some programs end every row but the header with a delimiter. In one row alone, it shows a split cell.
    widths = [len(cells) for cells in first_rows if cells and any(cells)]
    width = max(len(names), min(widths)) if len(widths) > 1 else len(names)
    for number, cells in enumerate(chain(first_rows, rows), header.number + 1):
        if cells is None:
            yield Record(number, None, "a quotation mark is out of place or never closed")
        elif not any(map(str.strip, cells)):
            continue
        elif len(cells) > width or any(map(str.strip, cells[len(names) :])):
            problem = f"too many cells, {len(cells)} under {len(names)} columns"
            yield Record(number, None, f"{problem}; quote any text that holds {header.delimiter!r}")
        elif not all(column_name(cell[:100]) == name for cell, name in zip(cells, spelled, strict=False)):
            yield Record(number, dict(zip(names, cells, strict=False)))


def _find_header(path: Path, top: list[str], is_row: IsRow) -> _Header:
    candidates = (
        _Header(number, delimiter, split_cells(line.lstrip("\ufeff"), delimiter))
        for number, line in enumerate(top, 1)
        for delimiter in ",\t;|"
    )
    headers = [header for header in candidates if is_row([column_name(name[:100]) for name in header.names])]
    if not headers:
        raise NoHeader(f"{path}: no header names the wanted columns")
    # A title above the header may be the one word "Text".
    header = next((header for header in headers if sum(map(bool, header.names)) > 1), headers[0])
    seen = set()
    for name in filter(None, map(column_name, header.names)):
        if name in seen:
            raise InputError(f"{path}, row {header.number}: two columns are called {name}")
        seen.add(name)
    return header


def _rows(lines: Iterator[str], header: _Header) -> Iterator[list[str] | None]:
    """As csv.reader, but a stray quotation mark cannot swallow the rows after it. Its own row is None."""
    is_tsv = header.delimiter == "\t"
    put_back: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=True, strict=True):
                if is_tsv and len(taken) > 1 and _are_whole_tsv_rows(taken, len(header.names)):
                    raise csv.Error("the quotation marks belong to the text of different rows")
                taken.clear()
                yield cells
            return
        except csv.Error:
            # Plain TSV has no quoting, so there the mark is part of the text.
            yield taken[0].rstrip("\n").split("\t") if is_tsv else None
            put_back.extendleft(reversed(taken[1:]))
            taken.clear()


def _are_whole_tsv_rows(lines: list[str], columns: int) -> bool:
    """The lines of one quoted cell have no tabs, except to indent a paragraph."""
    return all(line.count("\t") >= columns - 1 and "\t" in line.lstrip() for line in lines if line.strip())
