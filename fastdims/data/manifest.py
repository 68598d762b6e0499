"""Manifests: a row for each article, with its title, video and cover."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.errors import InputError
from fastdims.io.tables import column_name, read_records
from fastdims.io.text import read_text
from fastdims.runtime.progress import log
from fastdims.text.words import clean

MAX_ARTICLE = 1_000_000
"""In characters."""
MAX_FRAMES = 5000

COLUMNS = {
    "id": ("id",),
    "content": ("content", "article", "text", "body", "正文", "内容"),
    "title": ("title", "summary", "headline", "标题", "摘要"),
    "video": ("video", "video_path", "视频"),
    "frames": ("frames",),
    "features": ("features",),
    "cover": ("cover", "cover_path", "封面"),
    "cover_index": ("cover_index",),
    "video_url": ("video_url",),
    "image_url": ("image_url", "cover_url"),
}
"""The names that each field goes by. The first that a row has is used."""

_UNDECODED = re.compile("[\udc80-\udcff]")
_LINK = re.compile(r"[a-zA-Z][\w+.-]+://")


class Row(NamedTuple):
    number: int
    id: str
    content: str
    title: str = ""
    video: str = ""
    frames: Sequence[str] = ()
    features: str = ""
    cover: str = ""
    cover_index: int = -1
    video_url: str = ""
    image_url: str = ""

    @property
    def files(self) -> list[str]:
        """Where its candidate frames come from."""
        return [file for file in (self.video, self.features, *self.frames) if file]


class BadRow(NamedTuple):
    number: int
    id: str
    cause: str


def read_manifest(
    path: Path, columns: Mapping[str, str] | None = None, *, need_title: bool = False
) -> Iterator[Row | BadRow]:
    """Streams the rows, with absolute paths. `columns` gives a field another name: {"content": "story"}."""
    names: dict[str, Sequence[str]] = dict(COLUMNS)
    for field, name in (columns or {}).items():
        if field not in COLUMNS:
            raise InputError(f"there is no field {field!r}: the fields are {', '.join(COLUMNS)}")
        names[field] = (column_name(name),)
    folder, place = str(path.absolute().parent), 0
    unseen = {field: names[field][0] for field in columns or {}}
    for place, (number, record) in enumerate(read_records(path, names["content"]), 1):
        if isinstance(record, str):
            yield BadRow(number, str(place), record)
            continue
        unseen = {field: name for field, name in unseen.items() if name not in record}
        cells = {f: next((record[n] for n in known if n in record), None) for f, known in names.items()}
        row_id = str(place) if cells["id"] in (None, "") else clean(str(cells["id"]))
        try:
            for field in ("content", "title")[: 1 + need_title]:
                if not any(name in record for name in names[field]):
                    has = clean(", ".join(record))[:200]
                    raise InputError(f"no {field} among {has}; name it with --column {field}=NAME")
            yield _row(number, row_id, cells, folder, need_title)
        except InputError as error:
            yield BadRow(number, row_id, str(error))
    if not place:
        raise InputError(f"{path}: no rows")
    if unseen:
        raise InputError(f"{path}: no column is called {next(iter(unseen.values()))}")


def check_article(text: str) -> str:
    if len(text) > MAX_ARTICLE:
        raise InputError(f"the article is longer than the limit of {MAX_ARTICLE:,} characters")
    if not (text := clean(text)):
        raise InputError("the article is empty")
    return text


def read_article(path: Path, columns: Mapping[str, str] | None = None) -> str:
    """From plain text, or from a manifest of one row."""
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        text = read_text(path)
        try:
            return check_article(text)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    row, *others = islice(read_manifest(path, columns), 2)
    if isinstance(row, BadRow):
        raise InputError(f"{path}, row {row.number}: {row.cause}")
    if others:
        raise InputError(f"{path}: it holds more than one article; summarise them with --batch")
    return row.content


def report(path: Path, bad_rows: Iterable[BadRow], usable: int, listing: Path | None = None) -> None:
    """Tells of the rows that cannot be used, and refuses a manifest that has no others."""
    bad = sorted(bad_rows)
    if not usable:
        raise InputError(f"{path}: no row can be used; row {bad[0].number}: {bad[0].cause}")
    for row in bad[: 10 if listing else None]:
        log.warning(f"{path}, row {row.number}: {row.cause}")
    if bad:
        where = f"; {listing} lists them" if listing else ""
        log.warning(f"{path}: skipped {len(bad):,} of {len(bad) + usable:,} rows{where}")


def _row(number: int, row_id: str, cells: dict[str, Any], folder: str, need_title: bool) -> Row:
    def text(field: str) -> str:
        cell = cells[field]
        if isinstance(cell, list) and all(isinstance(part, str) for part in cell):
            cell = "\n".join(cell)
        if isinstance(cell, list | dict | bool):
            raise InputError(f"{field} is not text")
        # pandas writes NaN for an empty cell.
        cell = "" if cell is None or cell != cell else str(cell).strip()
        if _UNDECODED.search(cell):
            raise InputError(f"{field} has bytes of another encoding; save the file as UTF-8")
        return cell

    def file(name: str) -> str:
        if _LINK.match(name):
            raise InputError(f"{name[:100]} is a link; `fastdims download` fetches video_url and image_url")
        if "\0" in name or "\n" in name:
            raise InputError(f"{name[:100]!r} is not the name of one file")
        return name and os.path.join(folder, name.replace("\\", os.sep))  # noqa: PTH118 (Path is 10x slower)

    content, title = check_article(text("content")), clean(text("title")[:MAX_ARTICLE])
    if need_title and not title:
        raise InputError("the title is empty")
    frames = [file(name) for name in _frame_names(text("frames"))]
    video, features, cover = (file(text(field)) for field in ("video", "features", "cover"))
    if (sources := bool(video) + bool(frames) + bool(features)) > 1:
        raise InputError("it has more than one of video, frames and features")
    index = text("cover_index")
    if not re.fullmatch(r"(\d{1,9}([.,]0*)?|-1(\.0)?)?", index):
        raise InputError(f"cover_index must be a whole number from 0, not {index[:20]!r}")
    cover_index = int(re.split("[.,]", index)[0] or -1)
    if cover and features and cover_index < 0:
        raise InputError("a cover image cannot be matched with precomputed features; give cover_index")
    if frames and cover_index >= len(frames):
        raise InputError(f"cover_index is {cover_index}, but its {len(frames)} frames count from 0")
    if not sources:
        cover, cover_index = "", -1
    links = text("video_url"), text("image_url")
    return Row(number, row_id, content, title, video, frames, features, cover, cover_index, *links)


def _frame_names(cell: str) -> list[str]:
    """A JSON list, a list as pandas prints it, or names parted by `|`, `;` or new lines."""
    if cell.startswith("[") and cell.endswith("]"):
        try:
            names = [str(name) for name in json.loads(cell)]
        except (ValueError, RecursionError):
            names = [name.strip(" '\"") for name in cell[1:-1].split(",")]
    else:
        names = re.split(r"[|;\n]", cell)
    if len(names) > MAX_FRAMES:
        raise InputError(f"it has more than the limit of {MAX_FRAMES:,} frames")
    return [name.strip() for name in names if name.strip()]
