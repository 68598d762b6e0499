"""From a corpus of links, such as the VMSMO release, to a manifest of files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

from fastdims.data.fetch import DeadLink, Fetcher, Limits
from fastdims.data.manifest import BadRow, Row, read_rows_and_records, report
from fastdims.data.media_check import media_fault
from fastdims.errors import InputError
from fastdims.io.files import json_line
from fastdims.io.keys import digest
from fastdims.io.outputs import Outputs
from fastdims.io.records import column_name
from fastdims.runtime.progress import progress

_MEDIA_SUFFIX = re.compile(r"\.(mp4|m4v|mov|webm|mkv|flv|avi|ts|jpe?g|png|webp|gif)($|[?#])")
_MEDIA_NAME = re.compile(r"media/[0-9a-f]{2}/[0-9a-f]{24}(\.\w+)?")
_ERROR_PAGE_BYTES = 2**16


class Downloaded(NamedTuple):
    """What `download` wrote.

    Attributes:
        manifest: The new manifest.
        rows: How many rows it has.
        dead_links: The list of links that gave no file.
        dead: How many there are.

    Example:
        >>> download(Path("train.json"), Path("vmsmo"), Limits()).manifest  # doctest: +SKIP
        PosixPath('vmsmo/train.jsonl')
    """

    manifest: Path
    rows: int
    dead_links: Path
    dead: int


class _Link(NamedTuple):
    url: str
    field: str
    """The manifest's field for the file: video or cover."""

    @property
    def name(self) -> str:
        """Its file in the output folder. No part of a link but a known suffix becomes part of a path."""
        name, suffix = digest(self.url), _MEDIA_SUFFIX.search(self.url.lower())
        return f"media/{name[:2]}/{name}" + (f".{suffix[1]}" if suffix else "")


def download(
    data: Path, out: Path, limits: Limits, workers: int = 16, columns: Mapping[str, str] | None = None
) -> Downloaded:
    """Fetches a corpus's videos and covers, and writes its manifest again with their files.

    Every column is kept, and a row whose video is dead keeps its text. Files already there are not fetched.

    Args:
        data: A manifest with `video_url` or `image_url`.
        out: The folder for the media, the new manifest and the list of dead links.
        limits: What each download may cost.
        workers: Downloads at once.
        columns: Other names for fields, as for `read_manifest`.

    Returns:
        The files that were written, and the counts.

    Example:
        >>> download(Path("train.json"), Path("vmsmo"), Limits()).rows  # doctest: +SKIP
        180000
    """
    manifest, dead_links = out / f"{data.stem}.jsonl", out / f"{data.stem}.dead.jsonl"
    # The owner names the input, so that the result of another file with the same stem is kept.
    outputs = Outputs(out, f"download {_relative(str(data.absolute()), out)}", inputs=[data])
    if _is_unrecorded_result(manifest, dead_links):
        outputs.adopt([manifest.name, dead_links.name])
    outputs.check(manifest.name, dead_links.name)
    links, rows = _collect_links(data, columns)
    with outputs:
        dead = _fetch_all(links, out, Fetcher(limits), workers)
        listed = []
        with outputs.replacing(manifest.name) as partial, partial.open("w", encoding="utf-8") as file:
            for row, cells in read_rows_and_records(data, columns):
                if isinstance(row, BadRow):
                    continue
                fetched = {link.field: link.name for link in _links(row) if link not in dead}
                file.write(_manifest_line(row, cells, fetched, out))
                listed += [
                    {
                        "row": row.number,
                        "id": row.id,
                        "field": link.field,
                        "url": link.url,
                        "cause": dead[link],
                    }
                    for link in _links(row)
                    if link in dead
                ]
            outputs.write_bytes(dead_links.name, "".join(map(json_line, listed)).encode())
            if len(dead) == len(links):
                raise InputError(f"{data}: every link is dead ({listed[0]['cause']}); see {dead_links}")
    return Downloaded(manifest=manifest, rows=rows, dead_links=dead_links, dead=len(dead))


def _collect_links(data: Path, columns: Mapping[str, str] | None) -> tuple[list[_Link], int]:
    """Each link once, and the number of usable rows."""
    links: dict[_Link, None] = {}
    bad, rows, has_links = [], 0, False
    for row, _ in read_rows_and_records(data, columns):
        if isinstance(row, BadRow):
            bad.append(row)
        else:
            rows, has_links = rows + 1, has_links or bool(row.video_url or row.image_url)
            links |= dict.fromkeys(_links(row))
    report(data, bad, rows)
    if not has_links:
        raise InputError(f"{data}: no row has a video_url or image_url; name it with --column video_url=NAME")
    if not links:
        raise InputError(f"{data}: every row that has a link has its own files already")
    return list(links), rows


def _links(row: Row) -> Iterator[_Link]:
    """The links to what the row does not have already."""
    has_video = row.frames or row.features or (row.video and Path(row.video).exists())
    has_cover = row.features or (row.cover and Path(row.cover).exists())
    for field, url, is_there in (("video", row.video_url, has_video), ("cover", row.image_url, has_cover)):
        if url and not is_there:
            yield _Link(f"https:{url}" if url.startswith("//") else url, field)


def _fetch_all(links: list[_Link], out: Path, fetch: Fetcher, workers: int) -> dict[_Link, str]:
    """Returns the cause of each link's death."""
    dead: dict[_Link, str] = {}
    # One worker takes all the links to a file, since a link may be given both as a video and as a cover.
    by_url: dict[str, list[_Link]] = {}
    for link in links:
        by_url.setdefault(link.url, []).append(link)
    waiting, lock = iter(by_url.values()), Lock()
    endings: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        try:
            while not fetch.stop.is_set():
                with lock:
                    same_file = next(waiting, None)
                if same_file is None:
                    break
                for link in same_file:
                    try:
                        _fetch_if_missing(link, out / link.name, fetch)
                    except DeadLink as error:
                        dead[link] = str(error)
                    advance(status=f"{len(dead):,} dead")
            endings.put(None)
        except BaseException as error:
            endings.put(error)

    with progress("Downloading", len(links)) as advance:
        try:
            # Nothing waits for these threads, so Ctrl-C ends the job at once, even while a server is silent.
            for _ in range(workers):
                Thread(target=work, daemon=True).start()
            for _ in range(workers):
                if error := endings.get():
                    raise error
        finally:
            fetch.stop.set()
    return dead


def _fetch_if_missing(link: _Link, path: Path, fetch: Fetcher) -> None:
    is_video = link.field == "video"
    # Only a small file is looked at again: it may be an error page that an earlier release kept.
    if path.exists() and (
        path.stat().st_size > _ERROR_PAGE_BYTES or not media_fault(path, is_video=is_video)
    ):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    fetch(link.url, path, is_video=is_video)


def _manifest_line(row: Row, cells: dict[str, Any], fetched: dict[str, str], out: Path) -> str:
    """The row's fields under their usual names and with paths from `out`, then all its other cells."""
    known: dict[str, Any] = {
        "video": _relative(row.video, out),
        "frames": [_relative(frame, out) for frame in row.frames],
        "features": _relative(row.features, out),
        "cover": _relative(row.cover, out),
        "video_url": row.video_url,
        "image_url": row.image_url,
    }
    written: dict[str, Any] = {"id": row.id, "content": row.content, "title": row.title}
    written |= {field: value for field, value in (known | fetched).items() if value}
    if row.cover_index >= 0:
        written["cover_index"] = row.cover_index
    others = {}
    for name, cell in cells.items():
        if (field := column_name(name)) not in written:
            others[name] = cell
        elif field in ("id", "content", "title") and cell and str(cell).strip() != written[field]:
            others[f"original_{field}"] = cell  # before markup was removed, or --column chose another
    line = json.dumps(written | others, ensure_ascii=False, default=float)  # ijson gives Decimal
    return line.encode(errors="backslashreplace").decode() + "\n"


def _relative(file: str, folder: Path) -> str:
    if not file:
        return ""
    return Path(os.path.relpath(Path(file).parent.resolve(), folder.resolve()), Path(file).name).as_posix()


def _is_unrecorded_result(manifest: Path, dead_links: Path) -> bool:
    """Whether these are a manifest and a list as `download` wrote them before it kept a record."""
    has_media = False
    try:
        with dead_links.open("rb") as dead, manifest.open("rb") as rows:
            for row in map(json.loads, rows):
                files = [row.pop(field) for field in ("video", "cover") if field in row]
                if row.keys() != {"id", "content", "title"} or not all(map(_MEDIA_NAME.fullmatch, files)):
                    return False
                has_media = has_media or bool(files)
            return has_media and all("cause" in json.loads(line) for line in dead)
    except (OSError, ValueError, TypeError, AttributeError):
        return False
