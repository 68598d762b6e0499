"""Manifests: a row for each article, with its title, video and cover."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.errors import InputError
from fastdims.io.articles import MAX_ARTICLE, check_article, names_a_file, read_article_file, strip_html
from fastdims.io.folders import names_a_transcript
from fastdims.io.records import column_name
from fastdims.io.tables import JSON_SUFFIXES, TABLE_SUFFIXES, NoHeader, looks_like_json, read_records
from fastdims.io.text import read_text
from fastdims.runtime.progress import log
from fastdims.text.words import clean, rejoin_title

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
    "transcript": ("transcript", "subtitles", "字幕"),
}
"""The names that each field goes by. The first that a row has is used."""

_UNDECODED = re.compile("[\udc80-\udcff]")
_LINK = re.compile(r"[a-zA-Z][\w+.-]+://")
_COVER_INDEX = re.compile(r"(\d{1,9}|-1)(?:[.,]0*)?")
_MEDIA_COLUMN = re.compile(r"video|clip|movie|film|frame|feature|视频")
_MEDIA_FILE = re.compile(r"\.(mp4|m4v|mov|webm|mkv|flv|avi|ts|mpe?g|wmv|npy)$", re.IGNORECASE)
_CRAWLER_COLUMN, _CRAWLER_NO_LINK = "publish_tool", "无"
_WEIBO_HEADLINE = re.compile(r"\s*(?:#[^#]*#\s*)*【([^【】]+)】(.+)", re.DOTALL)


class Row(NamedTuple):
    """One article of a manifest. Paths are absolute, and "" stands for none.

    Attributes:
        number: The line, spreadsheet row or position in the array, for messages.
        id: Repeated in results.
        content: The article.
        title: The reference summary.
        video: A video file to take candidate frames from.
        frames: Image files, as the candidates.
        features: A .npy file of [frames, size], as the candidates.
        cover: An image of the true cover.
        cover_index: The true cover's index among the candidates, or -1.
        video_url: A link for `fastdims download`.
        image_url: Likewise, to the cover.
        transcript: A file of what is said in the video, which stands in for an empty `content`.

    Example:
        >>> Row(number=1, id="a1", content="It rained.", video="/news/a1.mp4").files
        ['/news/a1.mp4']
    """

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
    transcript: str = ""

    @property
    def files(self) -> list[str]:
        """Where its candidate frames come from."""
        return [file for file in (self.video, self.features, *self.frames) if file]


class BadRow(NamedTuple):
    """A row that cannot be used.

    Attributes:
        number: As in `Row`.
        id: As in `Row`.
        cause: Why, in words for the user.

    Example:
        >>> BadRow(14, "a13", "the title is empty").cause
        'the title is empty'
    """

    number: int
    id: str
    cause: str


def read_manifest(
    path: Path,
    columns: Mapping[str, str] | None = None,
    *,
    need_title: bool = False,
    need_media: bool = True,
    need_article: bool = True,
) -> Iterator[Row | BadRow]:
    """Streams a manifest's rows.

    Args:
        path: JSON Lines, JSON, CSV or TSV.
        columns: Other names for fields, such as `{"content": "story"}`.
        need_title: Whether a row with no title is bad.
        need_media: Whether to refuse a manifest that has covers, but no column of videos that is read.
        need_article: Whether a row with no article is bad even if it has a video or a transcript.

    Returns:
        A `Row` or a `BadRow` for each, in order. A fault of the whole file raises `InputError`.

    Example:
        >>> [row.title for row in read_manifest(Path("train.csv"))]  # doctest: +SKIP
        ['Bridge opens', 'Rain closes schools']
    """
    has_media, has_covers, has_labels, unread_column = False, False, False, ""
    pairs = read_rows_and_records(path, columns, need_title=need_title, need_article=need_article)
    for count, (row, record) in enumerate(pairs):
        if isinstance(row, Row):
            has_candidates = bool(row.video or row.features or row.frames)
            has_media = has_media or has_candidates or bool(row.video_url)
            has_cover = bool(row.cover) or row.cover_index >= 0
            if need_media and not has_media and not unread_column and (has_cover or count < 100):
                unread_column = _unread_media_column(record, has_cover)
            if has_cover and not has_candidates:
                has_covers, has_labels = True, has_labels or row.cover_index >= 0
                row = row._replace(cover="", cover_index=-1)
        yield row
    if (
        count == 0
        and len(record) == 1
        and isinstance(listed := next(iter(record.values())), list)
        and listed[1:]
    ):
        raise InputError(f"{path}: is its one list an article's paragraphs, or articles? Give each row an id")
    if has_media or not need_media:
        return
    if unread_column:
        field = next(
            (field for field in ("frames", "features") if field[:-1] in unread_column.lower()), "video"
        )
        message = f"{path}: the column {unread_column} is not read; pass --column {field}={unread_column}"
        if has_covers:
            raise InputError(f"{message}, or its covers have no frames to choose among")
        log.warning(message)
    elif has_labels:
        raise InputError(f"{path}: it has cover_index, but no row has a video, frames or features")
    elif has_covers:
        log.warning(f"{path}: no row has a video, frames or features, so its covers are not used")


def read_rows_and_records(
    path: Path,
    columns: Mapping[str, str] | None = None,
    *,
    need_title: bool = False,
    need_article: bool = True,
) -> Iterator[tuple[Row | BadRow, dict[str, Any]]]:
    """Streams each row beside all its cells, for a program that writes the manifest again.

    Args:
        path: As for `read_manifest`.
        columns: Likewise.
        need_title: Likewise.
        need_article: Likewise.

    Returns:
        Pairs of a row, which keeps its cover even if it has no video, and its cells by the file's own names.

    Example:
        >>> row, cells = next(read_rows_and_records(Path("train.json")))  # doctest: +SKIP
    """
    names: dict[str, Sequence[str]] = dict(COLUMNS)
    for field, name in (columns or {}).items():
        if field not in COLUMNS:
            raise InputError(f"there is no field {field!r}: the fields are {', '.join(COLUMNS)}")
        names[field] = (column_name(name),)
    unseen = dict(columns or {})

    @lru_cache(64)
    def layout(headers: tuple[str, ...]) -> dict[str, str]:
        """The header of each field that a row has."""
        spelled = {column_name(header): header for header in headers}
        found = {field: spelled[n] for field in names for n in reversed(names[field]) if n in spelled}
        for field in found:
            unseen.pop(field, None)
        return found

    def may_lack_article(headers: Collection[str]) -> bool:
        """Not beside an unknown column, which might be the article under another name."""
        given = {column_name(header) for header in headers if header}
        has_speech = not given.isdisjoint((*names["video"], *names["transcript"]))
        return not need_article and has_speech and given <= set(chain(*names.values()))

    def is_header(headers: Collection[str]) -> bool:
        return any(name in headers for name in names["content"]) or may_lack_article(headers)

    folder, count = str(path.absolute().parent).rstrip(os.sep) + os.sep, 0
    records = read_records(path, is_header)
    try:
        for count, (number, record, problem) in enumerate(records, 1):
            if not isinstance(record, dict):
                yield BadRow(number, str(count), problem or "not a JSON object"), {}
                continue
            cells = {field: record[header] for field, header in layout(tuple(record)).items()}
            given_id = cells.pop("id", None)
            row_id = str(count) if given_id in (None, "") else clean(str(given_id))
            try:
                if _CRAWLER_COLUMN in record:
                    cells = _crawled(cells)
                if "content" not in cells and may_lack_article(record):
                    cells["content"] = ""
                for field in ("content", "title") if need_title else ("content",):
                    if field not in cells:
                        has = clean(", ".join(record))[:200]
                        raise InputError(f"no {field} among {has}; name it with --column {field}=NAME")
                yield _row(number, row_id, cells, folder, need_title, need_article), record
            except InputError as error:
                yield BadRow(number, row_id, str(error)), record
    except NoHeader:
        called = " or ".join(names["content"])
        raise InputError(
            f"{path}: no column is called {called}; name it with --column content=NAME"
        ) from None
    if not count:
        raise InputError(f"{path}: no rows")
    if unseen:
        raise InputError(f"{path}: no column is called {next(iter(unseen.values()))}")


def read_article(path: Path, columns: Mapping[str, str] | None = None) -> str:
    """Reads the file that `summarize --article` names.

    Args:
        path: Plain text, a saved web page, Markdown, or a manifest of one row.
        columns: As for `read_manifest`.

    Returns:
        The article's prose.

    Example:
        >>> read_article(Path("story.txt"))  # doctest: +SKIP
        'The mayor opened the bridge on Monday.'
    """
    is_manifest = path.suffix.lower() in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    if not is_manifest and not looks_like_json(read_text(path).lstrip()):
        return read_article_file(path)
    row, *others = (row for row, _ in islice(read_rows_and_records(path, columns), 2))
    if isinstance(row, BadRow):
        raise InputError(f"{path}, row {row.number}: {row.cause}")
    if others:
        raise InputError(f"{path}: it holds more than one article; summarise them with --batch")
    return row.content


def report(path: Path, bad_rows: Iterable[BadRow], usable: int, listing: Path | None = None) -> None:
    """Warns of the rows that cannot be used, and raises `InputError` if there are no others.

    Args:
        path: The manifest.
        bad_rows: The rows that were skipped.
        usable: How many were not.
        listing: A file that lists the bad rows. With one, only the first ten are printed.

    Example:
        >>> report(Path("train.csv"), [BadRow(14, "a13", "the title is empty")], usable=1199)
    """
    bad = sorted(bad_rows)
    if not usable:
        raise InputError(f"{path}: no row can be used; row {bad[0].number}: {bad[0].cause}")
    for row in bad[: 10 if listing else None]:
        log.warning(f"{path}, row {row.number}: {row.cause}")
    if bad:
        where = f"; {listing} lists them" if listing else ""
        log.warning(f"{path}: skipped {len(bad):,} of {len(bad) + usable:,} rows{where}")


def _unread_media_column(record: dict[str, Any], has_cover: bool) -> str:
    """The column that seems to hold a row's video: by its value or, beside a cover, by its name."""
    filled = {name: cell for name, cell in record.items() if cell and isinstance(cell, str | list)}
    by_value = [name for name, cell in filled.items() if _MEDIA_FILE.search(str(cell)[-6:].strip())]
    by_name = [name for name in filled if has_cover and _MEDIA_COLUMN.search(name.lower())]
    return next(iter(by_value + by_name), "")


def _crawled(cells: dict[str, Any]) -> dict[str, Any]:
    """The VMSMO authors' crawler writes 无 for no link, and leaves a post's 【headline】 in its text."""
    cells = {field: cell for field, cell in cells.items() if cell != _CRAWLER_NO_LINK}
    if "title" not in cells:
        post = _WEIBO_HEADLINE.match(str(cells.get("content")))
        cells |= {"title": post[1].replace("#", ""), "content": post[2]} if post else {"title": ""}
    return cells


def _row(
    number: int, row_id: str, cells: dict[str, Any], folder: str, need_title: bool, need_article: bool
) -> Row:
    said = cells.pop("transcript", None)  # in any form, unless it is needed
    given = {field: _cell_text(field, cell) for field, cell in cells.items()}.get
    content, transcript = given("content", ""), ""
    if not (content or need_article):
        said = _cell_text("transcript", said)
        content, transcript = ("", _file(folder, said)) if names_a_transcript(said) else (said, "")
    if names_a_file(content) and (article_file := Path(folder, content.replace("\\", os.sep))).is_file():
        content = read_article_file(article_file)
    elif content or need_article or not (transcript or given("video")):
        content = check_article(content)
    title = rejoin_title(clean(strip_html(given("title", "")[:MAX_ARTICLE])), content)
    if need_title and not title:
        raise InputError("the title is empty")
    frames = [_file(folder, name) for name in _frame_names(given("frames", ""))]
    video, features = _file(folder, given("video", "")), _file(folder, given("features", ""))
    if sum(map(bool, (video, frames, features))) > 1:
        raise InputError("it has more than one of video, frames and features")
    cover, cover_index = _file(folder, given("cover", "")), _cover_index(given("cover_index", ""))
    if cover and features and cover_index < 0:
        raise InputError("a cover image cannot be matched with precomputed features; give cover_index")
    if frames and cover_index >= len(frames):
        raise InputError(f"cover_index is {cover_index}, but its {len(frames)} frames count from 0")
    return Row(
        number=number,
        id=row_id,
        content=content,
        title=title,
        video=video,
        frames=frames,
        features=features,
        cover=cover,
        cover_index=cover_index,
        video_url=given("video_url", ""),
        image_url=given("image_url", ""),
        transcript=transcript,
    )


def _cell_text(field: str, cell: Any) -> str:
    if not isinstance(cell, str):
        if isinstance(cell, list) and all(isinstance(part, str) for part in cell):
            cell = "\n".join(cell)
        elif isinstance(cell, list | dict | bool):
            raise InputError(f"{field} is not text")
        else:
            is_empty = cell is None or cell != cell  # pandas writes NaN
            return "" if is_empty else str(cell)
    if not cell.isascii():
        try:
            cell.encode()  # far quicker than the search below
        except UnicodeError:
            if _UNDECODED.search(cell):
                raise InputError(f"{field} has bytes of another encoding; save the file as UTF-8") from None
    return cell.strip()


def _file(folder: str, name: str) -> str:
    if not name:
        return ""
    if "://" in name and _LINK.match(name):
        raise InputError(f"{name[:100]} is a link; `fastdims download` fetches video_url and image_url")
    if "\0" in name or "\n" in name:
        raise InputError(f"{name[:100]!r} is not the name of one file")
    name = name.replace("\\", os.sep)
    if name.startswith(os.sep) or ":" in name:
        return os.path.join(folder, name)  # noqa: PTH118 (Path would respell it)
    return folder + name  # most rows, and several times quicker


def _cover_index(cell: str) -> int:
    if not cell:
        return -1
    if not (index := _COVER_INDEX.fullmatch(cell)):
        raise InputError(f"cover_index must be a whole number from 0, not {cell[:20]!r}")
    return int(index[1])


def _frame_names(cell: str) -> list[str]:
    """A JSON list, a list as pandas prints it, or names parted by `|`, `;` or new lines."""
    if not cell:
        return []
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
