"""From a corpus of links, such as the VMSMO release, to a manifest of files."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from fastdims.data.fetch import DeadLink, Fetcher, Limits
from fastdims.data.manifest import BadRow, Row, read_manifest, report
from fastdims.data.shards import digest
from fastdims.errors import InputError
from fastdims.io.files import atomic, json_line, write_bytes
from fastdims.runtime.progress import progress


class Downloaded(NamedTuple):
    manifest: Path
    rows: int
    dead_links: Path
    dead: int


def download(
    data: Path, out: Path, limits: Limits, workers: int = 16, columns: Mapping[str, str] | None = None
) -> Downloaded:
    """A row whose video is dead keeps its text. Files already there are not fetched again."""
    manifest, dead_links = out / f"{data.stem}.jsonl", out / f"{data.stem}.dead.jsonl"
    if manifest.resolve() == data.resolve():
        raise InputError(f"{manifest}: the new manifest would replace the data; choose another --out")
    links: dict[str, None] = {}
    bad, rows = [], 0
    for row in read_manifest(data, columns):
        if isinstance(row, BadRow):
            bad.append(row)
        else:
            rows += 1
            links |= dict.fromkeys(_links(row).values())
    report(data, bad, rows)
    if not links:
        raise InputError(f"{data}: no row has a video_url or image_url; name it with --column video_url=NAME")

    dead = _fetch_all(list(links), out, Fetcher(limits), workers)
    listed = []
    with atomic(manifest) as partial, partial.open("w", encoding="utf-8") as file:
        for row in read_manifest(data, columns):
            if isinstance(row, Row):
                own = _links(row)
                alive = {field: _place(url) for field, url in own.items() if url not in dead}
                file.write(json_line({"id": row.id, "content": row.content, "title": row.title} | alive))
                for field, url in own.items():
                    if url in dead:
                        entry = {
                            "row": row.number,
                            "id": row.id,
                            "field": field,
                            "url": url,
                            "cause": dead[url],
                        }
                        listed.append(json_line(entry))
        write_bytes(dead_links, "".join(listed).encode())
        if len(dead) == len(links):
            raise InputError(f"{data}: every link is dead ({next(iter(dead.values()))}); see {dead_links}")
    return Downloaded(manifest, rows, dead_links, len(dead))


def _fetch_all(links: list[str], out: Path, fetch: Fetcher, workers: int) -> dict[str, str]:
    """Returns the cause of each link's death."""
    dead: dict[str, str] = {}
    waiting, lock = iter(links), Lock()

    def work() -> None:
        try:
            while not fetch.stop.is_set():
                with lock:
                    url = next(waiting, None)
                if url is None:
                    return
                try:
                    if not (path := out / _place(url)).exists():
                        path.parent.mkdir(parents=True, exist_ok=True)
                        fetch(url, path)
                except DeadLink as error:
                    dead[url] = str(error)
                advance(status=f"{len(dead):,} dead")
        except BaseException:
            fetch.stop.set()
            raise

    with progress("Downloading", len(links)) as advance, ThreadPoolExecutor(workers) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(workers)]:
                worker.result()
        finally:
            fetch.stop.set()
    return dead


def _links(row: Row) -> dict[str, str]:
    given = {"video": row.video_url, "cover": row.image_url}
    return {field: "https:" * url.startswith("//") + url for field, url in given.items() if url}


def _place(url: str) -> str:
    """No part of a link but a known suffix becomes part of a path."""
    suffix = re.search(r"\.(mp4|m4v|mov|webm|mkv|flv|avi|ts|jpe?g|png|webp|gif)($|[?#])", url.lower())
    name = digest(url)
    return f"media/{name[:2]}/{name}" + (f".{suffix[1]}" if suffix else "")
