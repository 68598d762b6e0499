"""Summarising a whole manifest, so that a stopped run goes on where it was."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.data.manifest import BadRow, Row, read_manifest, report
from fastdims.data.shards import Prepared, digest, file_state
from fastdims.errors import InputError
from fastdims.io.files import atomic, json_line
from fastdims.runtime import distributed
from fastdims.runtime.progress import log, progress
from fastdims.summarizer import Summarizer


class Written(NamedTuple):
    path: Path
    rows: int
    failed: int


def summarize_manifest(
    summarizer: Summarizer,
    manifest: Path,
    out: Path,
    covers: int = 1,
    columns: Mapping[str, str] | None = None,
) -> Written:
    """Writes OUT/summaries.jsonl in the manifest's order, and the covers in OUT/covers.

    Each process appends finished rows to its own journal, under a hash of the row, its files and the model.
    """
    path, rank, processes = out / "summaries.jsonl", distributed.rank(), distributed.world_size()
    if path.resolve() == manifest.resolve():
        raise InputError(f"{path}: the results would replace the manifest")
    method = digest(summarizer.route.identity, covers)

    def key_of(row: Row) -> str:
        return digest(method, row.id, row.content, [(file, file_state(file)) for file in row.files])

    def pending() -> Iterator[tuple[Row, str]]:
        for place, row in enumerate(_rows(manifest, columns)):
            if place % processes != rank:
                continue
            if isinstance(row, Row) and not _is_done(done.get(key := key_of(row)), out):
                yield row, key
            else:
                advance()

    total, done = sum(1 for _ in _rows(manifest, columns)), _read_journals(out)
    distributed.barrier()
    (out / "journal").mkdir(parents=True, exist_ok=True)
    with (
        (out / "journal" / f"{rank}.jsonl").open("a", encoding="utf-8", buffering=1) as journal,
        progress("Summarising", len(range(rank, total, processes))) as advance,
    ):
        journal.write("\n")  # ends a line that a kill cut short
        keyed, rows = tee(pending())
        results = summarizer.each((row for row, _ in rows), covers=covers)
        for (row, key), result in zip(keyed, results, strict=True):
            try:
                if isinstance(result, InputError):
                    raise result
                name = re.sub(r"[^\w-]+", "_", row.id)[:40]
                result.save_covers(out / "covers", f"{name}-{key[:8]}")
                entry = result.to_dict(relative_to=out)
            except InputError as error:
                entry = {"error": str(error)}
            journal.write(json_line([key, entry]))
            advance()
    distributed.barrier()
    return Written(path, 0, 0) if rank else _merge(manifest, columns, key_of, path)


def _merge(
    manifest: Path, columns: Mapping[str, str] | None, key_of: Callable[[Row], str], path: Path
) -> Written:
    done, bad, noted, total = _read_journals(path.parent), [], 0, 0
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for row in _rows(manifest, columns):
            if isinstance(row, BadRow):
                entry: dict[str, Any] = {"error": row.cause}
            else:
                entry = json.loads(done.get(key_of(row), '{"error": "it changed during the run"}'))
            if "error" in entry:
                bad.append(BadRow(row.number, row.id, entry["error"]))
                entry["row"] = row.number
            total += 1
            noted += "notes" in entry
            file.write(json_line({"id": row.id} | entry))
        report(manifest, bad, total - len(bad), path)
    if noted:
        log.warning(
            f"{noted:,} rows have notes in {path}, such as that the article was too long to read whole"
        )
    return Written(path, total - len(bad), len(bad))


def _rows(data: Path, columns: Mapping[str, str] | None) -> Iterator[Row | BadRow]:
    return Prepared.open(data).rows() if data.is_dir() else read_manifest(data, columns)


def _read_journals(out: Path) -> dict[str, str]:
    """Each key's latest result as JSON, or else its latest error."""
    results: dict[str, str] = {}
    errors: dict[str, str] = {}
    for journal in sorted(out.glob("journal/*.jsonl")):
        with journal.open("rb") as lines:
            for line in lines:
                try:
                    key, entry = json.loads(line)
                except ValueError:
                    continue
                (errors if "error" in entry else results)[key] = json.dumps(entry, ensure_ascii=False)
    return errors | results


def _is_done(saved: str | None, out: Path) -> bool:
    entry: dict[str, Any] = json.loads(saved or "{}")
    return "covers" in entry and all((out / (cover["path"] or "")).exists() for cover in entry["covers"])
