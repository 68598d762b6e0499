"""The records of a JSON file, in the layouts that programs write. `tables.read_records` calls this."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from fastdims.errors import InputError
from fastdims.io.records import IsRow, Record, column_name

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_NAN_VALUE = re.compile(rb'":(?<!\\":) ?NaN(?=\s*[,}])')


def line_records(lines: Iterable[str]) -> Iterator[Record]:
    """Reads JSON Lines. A bad line costs only itself.

    Args:
        lines: The file's lines.

    Returns:
        A record for each line that is not blank.

    Example:
        >>> [record.number for record in line_records(["{}", "", "{}"])]
        [1, 3]
    """
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield Record(number, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Record(number, None, f"not valid JSON ({getattr(error, 'msg', error)})")


def array_records(path: Path, file: TextIO) -> Iterator[Record]:
    """Streams an array of objects, however large. Its fractions come as `Decimal`.

    Args:
        path: The file's name, for the `InputError` that a syntax error raises.
        file: The open file.

    Returns:
        A record for each item.

    Example:
        >>> import io
        >>> next(array_records(Path("a.json"), io.StringIO('[{"id": 7}]'))).value
        {'id': 7}
    """
    import ijson

    items = ijson.sendable_list()
    parser = ijson.items_coro(items, "item")
    number, problem = 0, ""
    for chunk in _strict_chunks(file):
        try:
            if chunk:
                parser.send(chunk)
            else:
                parser.close()
        except (ijson.JSONError, UnicodeError) as error:
            problem = str(error).partition("\n")[0] if chunk else "the array is cut short"
        yield from (Record(number + offset, item) for offset, item in enumerate(items, 1))
        number += len(items)
        items.clear()
        if problem:
            raise InputError(f"{path}, row {number + 1}: not valid JSON ({problem:.80})")


def document_records(path: Path, text: str, is_row: IsRow) -> Iterator[Record]:
    """Reads one JSON value that holds the rows, or several values one after another.

    Args:
        path: The file's name, for the `InputError` that a syntax error raises.
        text: All of the file.
        is_row: Tells a row from an object that holds rows.

    Returns:
        A record for each row.

    Example:
        >>> next(document_records(Path("a.json"), '{"data": [{"id": 7}]}', lambda names: "id" in names)).value
        {'id': 7}
    """
    values: list[Any] = []
    end = 0
    try:
        while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            value, end = _DECODER.raw_decode(text, gap.end())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    rows = _rows_inside(values[0], is_row) if len(values) == 1 else values
    return (Record(number, row) for number, row in enumerate(rows, 1))


def _strict_chunks(file: TextIO) -> Iterator[bytes]:
    """UTF-8 for ijson, with null for the NaN that Python writes in an empty cell. The last is empty."""
    while text := file.read(2**16):
        # Reading on to a comma keeps a NaN and its key in one chunk.
        for _ in range(2**16):
            if text.endswith(",") or not (character := file.read(1)):
                break
            text += character
        chunk = text.encode(errors="surrogateescape")
        yield _NAN_VALUE.sub(b'":null', chunk) if b"NaN" in chunk else chunk
    yield b""


def _rows_inside(value: Any, is_row: IsRow) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]

    def is_wanted(item: Any) -> bool:
        return isinstance(item, dict) and is_row([column_name(name) for name in item])

    if is_wanted(value):
        return _transposed(value) or [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # pandas' "split"
        names = [str(name) for name in value["columns"]]
        return [
            dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]
        ]
    lists = [inner for inner in value.values() if isinstance(inner, list)]
    if wanted := [inner for inner in lists if any(map(is_wanted, inner))]:  # {"weibo": [row, ...]}
        return wanted[0] if len(wanted) == 1 else [value]
    for by_id in (value, *value.values()):  # {id: row}, or YouCook2's {"database": {id: row}}
        if isinstance(by_id, dict) and any(map(is_wanted, by_id.values())):
            return [{"id": key} | row if isinstance(row, dict) else row for key, row in by_id.items()]
    return lists[0] if len(lists) == len(value) == 1 else [value]


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of {"column": [cell, ...]} or {"column": {"row": cell}}, or None if this is one row."""
    cells = list(columns.values())
    if all(isinstance(column, dict) for column in cells):
        return [{name: column.get(row) for name, column in columns.items()} for row in cells[0]]
    if len(cells) > 1 and all(isinstance(column, list) and len(column) == len(cells[0]) for column in cells):
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
    return None
