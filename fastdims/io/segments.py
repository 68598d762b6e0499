"""A video's segments, in seconds, from a table, JSON, YouCook2's annotations or a list of ranges."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fastdims.errors import InputError
from fastdims.io.records import fields
from fastdims.io.tables import NoHeader, read_values, split_cells
from fastdims.io.text import read_text

Segment = tuple[float, float]
"""A start and an end, in seconds."""

_TIME = r"\d+(?::[0-5]?\d){0,2}(?:\.\d+(?:[eE][-+]?\d\d?)?)?|\d+(?::[0-5]\d){2},\d{3}"
_RANGE = re.compile(rf"({_TIME})(?: *(?:-->|-|–|—|to) *| +)({_TIME})(?:\s+(?![\d.:]+$).*)?")
_START = re.compile(r"(start|begin|from)(time|sec|ms|frame|(?![a-z]))")
_END = re.compile(r"(end|stop|to)(time|sec|ms|frame|(?![a-z]))")
_MILLISECONDS = re.compile(r"(?<![a-z])(start|end)?ms(?![a-z])|milli|msec")


def read_segments(path: Path | str, video_id: str | None = None) -> list[Segment]:
    """Reads a file of segments.

    Args:
        path: A table with start and end columns, a JSON list, lines of ranges, or YouCook2's annotations.
        video_id: Which video to take from annotations of several.

    Returns:
        (start, end) in seconds, in order of time.

    Example:
        >>> read_segments("scenes.csv")  # doctest: +SKIP
        [(0.0, 2.0), (2.0, 7.5)]
    """
    try:
        rows = read_values(path, lambda names: has_times(names) or has_steps(names))
    except NoHeader:
        return _parse_ranges(unicodedata.normalize("NFKC", read_text(path)).splitlines(), f"{path}, line")
    objects = [fields(row, where) for where, row in rows.items() if isinstance(row, dict)]
    if videos := [row for row in objects if has_steps(row)]:
        wanted = [video for video in videos if len(videos) == 1 or str(video.get("id")) == video_id]
        if not wanted:
            raise InputError(f"{path}: none of its {len(videos)} videos has the id {video_id!r}")
        rows = steps_of(wanted[0], str(path))
    if not rows:
        raise InputError(f"{path}: holds no segments")
    return sorted(segment_of(row, where) for where, row in rows.items())


def segments_option(value: str, video_id: str) -> list[Segment]:
    """Reads the value of `--segments`.

    Args:
        value: Ranges with commas between them, or a file for `read_segments`.
        video_id: As for `read_segments`.

    Returns:
        (start, end) in seconds, in order of time.

    Example:
        >>> segments_option("0-12, 0:12-1:30", "talk")
        [(0.0, 12.0), (12.0, 90.0)]
    """
    if re.fullmatch(r"[\d\s:.,;–-]+", value):
        return _parse_ranges(re.split("[,;]", value), "--segments, range")
    return read_segments(value, video_id)


def segment_of(row: Any, where: str) -> Segment:
    """Checks one segment's times.

    Args:
        row: `[start, end]`, `{"segment": [start, end]}`, or a dict with start and end columns.
        where: The file and row, for the `InputError` that bad times raise.

    Returns:
        (start, end) in seconds.

    Example:
        >>> segment_of({"Start (ms)": 1500, "End (ms)": 4000}, "row 1")
        (1.5, 4.0)
    """
    times, per_second = row, [1, 1]
    if isinstance(row, dict):
        row = fields(row, where)
        if "segment" in row and not has_times(row.keys() - {"segment"}):
            times = row["segment"]
        else:
            columns = [_time_column(row, pattern, where) for pattern in (_START, _END)]
            times = [row[name] for name in columns]
            per_second = [1000 if _MILLISECONDS.search(name) else 1 for name in columns]
    if not isinstance(times, list | tuple) or len(times) != 2:
        raise InputError(f"{where}: a segment is [start, end], not {times!r:.40}")
    start, end = (_seconds(time, where) / units for time, units in zip(times, per_second, strict=True))
    if end < start:
        raise InputError(f"{where}: the segment ends at {end:g} s, before its start at {start:g} s")
    return start, end


def has_times(names: Collection[str]) -> bool:
    """Tells whether a row is a segment.

    Args:
        names: Its columns, as `column_name` spells them.

    Returns:
        Whether there is a `segment`, or both a start and an end.

    Example:
        >>> has_times(["start_time", "end_time"])
        True
    """
    return "segment" in names or (any(map(_START.match, names)) and any(map(_END.match, names)))


def has_steps(names: Collection[str]) -> bool:
    """Tells whether a row is an annotated video.

    Args:
        names: Its columns, as `column_name` spells them.

    Returns:
        Whether there are `steps` or `annotations`.

    Example:
        >>> has_steps(["id", "steps"])
        True
    """
    return "steps" in names or "annotations" in names


def steps_of(video: dict[str, Any], where: str) -> dict[str, Any]:
    """Lists an annotated video's steps.

    Args:
        video: Its row, as `fields` gives it.
        where: The file and row.

    Returns:
        Each step as the file has it, by where it stands.

    Example:
        >>> steps_of({"steps": [[0, 5]]}, "row 1")
        {'row 1, step 1': [0, 5]}
    """
    steps = video.get("steps", video.get("annotations", []))
    if not isinstance(steps, list):
        raise InputError(f"{where}: its steps must be a list")
    return {f"{where}, step {number}": step for number, step in enumerate(steps, 1)}


def clock_seconds(clock: str) -> float:
    """Reads `[h:]m:s[.fraction]`, whose decimal point may be a comma.

    Args:
        clock: A time in that form, or plain seconds.

    Returns:
        The time in seconds.

    Example:
        >>> clock_seconds("1:02,5")
        62.5
    """
    parts = reversed(clock.replace(",", ".").split(":"))
    return sum(float(part) * 60**power for power, part in enumerate(parts))


def _time_column(names: Collection[str], pattern: re.Pattern[str], where: str) -> str:
    """PySceneDetect, for one, gives each time as a frame number, a timecode and seconds."""
    matching = [name for name in names if pattern.match(name)]
    if times := [name for name in matching if "frame" not in name]:
        return next((name for name in times if "sec" in name), times[0])
    cause = f"{matching[0]} counts frames; give seconds" if matching else "a segment needs a start and an end"
    raise InputError(f"{where}: {cause}")


def _parse_ranges(lines: Sequence[str], where: str) -> list[Segment]:
    """Lines such as `0:10-0:25 any label` or `10,25`, which may have a title above them."""
    segments: list[Segment] = []
    for number, line in enumerate(lines, 1):
        if not line.strip(' \t,;|"') or line.lstrip().startswith("# "):
            continue
        if written := _RANGE.fullmatch(line.strip()):
            cells = list(written.groups())
        else:
            cells = split_cells(line, next((mark for mark in "\t;|," if mark in line), " "))
            if len(cells) > 2 and re.fullmatch(_TIME, cells[2]):
                raise InputError(f"{where} {number}: has more than two times; name two columns start and end")
            if not segments and number < len(lines) and not any(cell[:1].isdigit() for cell in cells[:2]):
                continue  # a title
        segments.append(segment_of(cells[:2], f"{where} {number}"))
    if not segments:
        raise InputError(f"{where} 1: expected times such as 0:10-0:25")
    return sorted(segments)


def _seconds(time: Any, where: str) -> float:
    written = unicodedata.normalize("NFKC", str(time)).strip().removesuffix("s").strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", written):
        raise InputError(f"{where}: is the comma in {written} a decimal point? Use a dot")
    written = written.replace(",", ".")
    if not re.fullmatch(_TIME, written):
        raise InputError(f"{where}: a segment's times are seconds or h:mm:ss, not {time!r:.40}")
    return clock_seconds(written)
