"""A video's segments, in seconds: from YouCook2's annotations, the user's times, or its cuts."""

import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastdims.errors import InputError
from fastdims.io.text import read_text

Segment = tuple[float, float]

_TIME = r"\d+(?::[0-5]?\d){0,2}(?:\.\d+(?:[eE][-+]?\d\d?)?)?|\d+(?::[0-5]\d){2},\d{3}"
_RANGE = re.compile(rf"({_TIME})(?: *(?:-->|-|–|—|to) *| +)({_TIME})(?:\s+(?![\d.:]+$).*)?")
_START, _END = (
    re.compile(r"(start|begin|from)(?![a-z])|starttime"),
    re.compile(r"(end|stop|to)(?![a-z])|endtime"),
)


def read_segments(path: Path | str, video_id: str | None = None) -> list[Segment]:
    """A table of times, a JSON list of them, or YouCook2's annotations, of which `video_id`'s are taken."""
    text = unicodedata.normalize("NFKC", read_text(path)).strip()
    if not text.startswith(("{", "[")):
        return parse_times(text.splitlines(), f"{path}, line")
    records = parse_records(text, path)
    if any(
        "annotations" in record or "steps" in record
        for record in records.values()
        if isinstance(record, dict)
    ):
        wanted = [r for r in records.values() if len(records) == 1 or str(r.get("id")) == video_id]
        if not wanted:
            raise InputError(f"{path}: none of its {len(records)} videos has the id {video_id!r}")
        records = {f"{path}, step {n}": step for n, step in enumerate(steps_of(wanted[0], str(path)), 1)}
    if not records:
        raise InputError(f"{path}: holds no segments")
    return sorted(segment_of(record, where) for where, record in records.items())


def segments_option(value: str, video_id: str) -> list[Segment]:
    """Of `--segments`: ranges with commas between them, or a file."""
    if re.fullmatch(r"[\d\s:.,;–-]+", value):
        return parse_times(re.split("[,;]", value), "--segments, range")
    return read_segments(value, video_id)


def parse_records(text: str, path: Path | str) -> dict[str, Any]:
    """The items of a JSON list, of JSON lines, or of YouCook2's `database`, by where each stands."""
    decoder, skip_space, values, end = json.JSONDecoder(), re.compile(r"\s*").match, [], 0
    try:
        while (space := skip_space(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(values[0], dict) and isinstance(values[0].get("database"), dict):
        videos = values[0]["database"].items()
        return {f"{path}, video {key}": {"id": key} | fields(v, f"{path}, video {key}") for key, v in videos}
    places = ((f"{path}, row {number}", value) for number, value in enumerate(values, 1))
    return {where: fields(value, where) if isinstance(value, dict) else value for where, value in places}


def fields(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: expected an object, not {record!r:.40}")
    return {key.strip().lower(): value for key, value in record.items()}


def steps_of(record: dict[str, Any], where: str) -> list[Any]:
    steps = record.get("steps", record.get("annotations", []))
    if not isinstance(steps, list):
        raise InputError(f"{where}: its steps must be a list")
    return steps


def segment_of(record: Any, where: str) -> Segment:
    """Of `[start, end]`, `{"segment": [start, end]}` or `{"start": ..., "end": ...}`."""
    if isinstance(record, dict):
        record = fields(record, where)
        record = record.get("segment", [record.get("start"), record.get("end")])
    if not isinstance(record, list | tuple) or len(record) != 2:
        raise InputError(f"{where}: a segment is [start, end], not {record!r:.40}")
    start, end = map(_seconds, record)
    if start is None or end is None:
        raise InputError(f"{where}: a segment's times are seconds or h:mm:ss, not {record!r:.40}")
    if end < start:
        raise InputError(f"{where}: the segment ends at {end:g} s, before its start at {start:g} s")
    return start, end


def parse_times(lines: Sequence[str], where: str) -> list[Segment]:
    """Lines such as `0:10-0:25 any label`, or the rows of a table, which may have a title and a header."""
    segments: list[Segment] = []
    columns, delimiter = None, None
    for number, line in enumerate(lines, 1):
        if not line.strip(' \t,;|"') or line.lstrip().startswith("# "):
            continue
        separator = delimiter or next((mark for mark in "\t;|," if mark in line), " ")
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        named = [[at for at, cell in enumerate(cells) if name.match(cell.lower())] for name in (_START, _END)]
        if not segments and all(named):
            columns, delimiter = (named[0][0], named[1][0]), separator
            continue
        if (written := _RANGE.fullmatch(line.strip())) and not columns:
            cells = list(written.groups())
        elif columns:
            cells = [cells[at] if at < len(cells) else "" for at in columns]
        elif len(cells) > 2 and _seconds(cells[2]) is not None:
            raise InputError(f"{where} {number}: has more than two times; name two columns start and end")
        elif not segments and number < len(lines) and not any(cell[:1].isdigit() for cell in cells[:2]):
            continue  # a title
        if separator == "," and any(re.fullmatch(r"\d+,\d{3}", cell) for cell in cells[:2]):
            raise InputError(
                f"{where} {number}: is the comma in {line.strip()!r:.40} a decimal point? Use a dot"
            )
        segments.append(segment_of(cells[:2], f"{where} {number}"))
    if not segments:
        raise InputError(f"{where} 1: expected times such as 0:10-0:25")
    return sorted(segments)


def _seconds(value: Any) -> float | None:
    written = str(value).strip().removesuffix("s").strip().replace(",", ".")
    if not re.fullmatch(_TIME, written):
        return None
    return sum(float(part) * 60**place for place, part in enumerate(reversed(written.split(":"))))
