"""Summarising a whole manifest or folder, so that a stopped run goes on where it was."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import metadata
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.covers.cropping import Aspect
from fastdims.data.manifest import BadRow, Row, report
from fastdims.data.sources import read_source
from fastdims.errors import InputError
from fastdims.io.files import json_line
from fastdims.io.keys import digest, file_state
from fastdims.io.outputs import Outputs
from fastdims.runtime import distributed
from fastdims.runtime.progress import log, progress
from fastdims.summarizer.pictures import parse_aspects, pictures_of
from fastdims.summarizer.pipeline import Summarizer
from fastdims.summarizer.result import Result

SUMMARIES = "summaries.jsonl"
_JOURNALS = "journal/*.jsonl"


class Written(NamedTuple):
    """Where the summaries are, how many rows have one, and how many failed."""

    path: Path
    rows: int
    failed: int


def summarize_manifest(
    summarizer: Summarizer,
    manifest: Path,
    out: Path,
    covers: int = 1,
    columns: Mapping[str, str] | None = None,
    aspects: Iterable[Aspect | str] = (),
) -> Written:
    """Writes OUT/summaries.jsonl in the manifest's order, and the covers in OUT/covers.

    Each process of `torchrun` appends finished rows to its own journal, under a hash of all that they depend
    on. A later call does only the rows that have no result there.

    Args:
        summarizer: Does the rows.
        manifest: A manifest, a folder of videos with their texts beside them, or a folder of prepared data.
        out: The folder for the results.
        covers: The most covers to give each row.
        columns: Other names for the manifest's fields, such as {"content": "story"}.
        aspects: Shapes to crop each cover to, such as `9:16`.

    Returns:
        The counts, which are 0 in all processes but the first.

    Example:
        >>> summarize_manifest(Summarizer.untrained(), Path("articles.csv"), Path("results"))
    """
    rank, processes, shapes = distributed.rank(), distributed.world_size(), parse_aspects(aspects)
    key_of = _keys(summarizer, covers, shapes)

    def rows() -> Iterator[Row | BadRow]:
        return read_source(manifest, columns)

    def pending() -> Iterator[tuple[Row, str]]:
        for index, row in enumerate(rows()):
            if index % processes != rank:
                continue
            if isinstance(row, Row) and not _is_done(done.get(key := key_of(row)), out):
                yield row, key
            else:
                advance()

    outputs, own_journal = (
        Outputs(out, "summarize --batch", [manifest], together=True),
        f"journal/{rank}.jsonl",
    )
    outputs.adopt(_unrecorded_run(out))
    outputs.check(SUMMARIES, own_journal)
    total = sum(1 for _ in rows())
    with outputs:
        done = _read_journals(out)
        distributed.barrier()
        with (
            outputs.growing(own_journal).open("a", encoding="utf-8", buffering=1) as journal,
            progress("Summarising", len(range(rank, total, processes))) as advance,
        ):
            journal.write("\n")  # ends a line that a kill cut short
            keyed, to_do = tee(pending())
            results = summarizer.each((row for row, _ in to_do), covers=covers)
            for (row, key), result in zip(keyed, results, strict=True):
                name = re.sub(r"[^\w-]+", "_", row.id)[:40]
                journal.write(json_line([key, _entry(result, outputs, f"covers/{name}-{key[:8]}", shapes)]))
                advance()
        distributed.barrier()
        return _merge(manifest, rows(), key_of, outputs) if rank == 0 else Written(out / SUMMARIES, 0, 0)


def _keys(summarizer: Summarizer, covers: int, aspects: Sequence[Aspect]) -> Callable[[Row], str]:
    """A row's key covers this release, the writer, the row's text and files, and what reads those."""
    releases = [found.version for found in metadata.distributions(name="fastdims")]
    writing = digest(releases, *_described(summarizer.writer))
    choosing = cache(lambda: digest(covers, list(map(str, aspects)), *_described(summarizer.chooser)))
    hearing = cache(lambda: summarizer.transcriber.identity)

    def key_of(row: Row) -> str:
        files = [(file, file_state(file)) for file in (*row.files, row.transcript) if file]
        chosen = choosing() if row.files and covers else None
        heard = hearing() if summarizer.writer and not (row.content or row.transcript) else None
        return digest(writing, row.id, row.content, files, chosen, heard)

    return key_of


def _described(part: Any) -> tuple[str, Any]:
    return type(part).__name__, part and part.identity


def _entry(
    result: Result | InputError, outputs: Outputs, cover_name: str, aspects: Sequence[Aspect]
) -> dict[str, Any]:
    """Saves a row's covers, and gives its line."""
    if isinstance(result, InputError):
        return {"error": str(result)}
    try:
        for rank, picture in enumerate(pictures_of(result.covers, aspects), 1):
            picture.save(f"{cover_name}-{rank}", outputs.write_bytes)
    except InputError as error:
        return {"error": str(error)}
    return result.to_dict(relative_to=outputs.folder)


def _merge(
    manifest: Path, rows: Iterator[Row | BadRow], key_of: Callable[[Row], str], outputs: Outputs
) -> Written:
    path, done = outputs.folder / SUMMARIES, _read_journals(outputs.folder)
    bad: list[BadRow] = []
    noted = total = 0
    with outputs.replacing(SUMMARIES) as partial, partial.open("w", encoding="utf-8") as file:
        for row in rows:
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


def _journal_lines(journal: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with journal.open("rb") as lines:
        for line in lines:
            try:
                match json.loads(line):
                    case [str(key), {"summary": _, "covers": _} | {"error": _} as entry]:
                        yield key, entry
            except ValueError:
                continue  # cut short by a kill


def _read_journals(out: Path) -> dict[str, str]:
    """Each key's latest result as JSON, or else its latest error."""
    results: dict[str, str] = {}
    errors: dict[str, str] = {}
    for journal in sorted(out.glob(_JOURNALS)):
        for key, entry in _journal_lines(journal):
            (errors if "error" in entry else results)[key] = json.dumps(entry, ensure_ascii=False)
    return errors | results


def _is_done(saved: str | None, out: Path) -> bool:
    """An error never counts, since it may pass."""
    entry: dict[str, Any] = json.loads(saved or "{}")
    return "covers" in entry and all(
        (out / (file or "")).exists()
        for cover in entry["covers"]
        for file in (cover["path"], *cover.get("crops", {}).values())
    )


def _unrecorded_run(out: Path) -> list[str]:
    """The files of a run from before folders kept a record, known by their content."""
    names = [f"journal/{file.name}" for file in out.glob(_JOURNALS) if any(_journal_lines(file))]
    try:
        with (out / SUMMARIES).open("rb") as summaries:
            match json.loads(summaries.readline()):
                case {"id": _, "summary": _, "covers": _} | {"id": _, "row": _, "error": _} if names:
                    names.append(SUMMARIES)
    except (OSError, ValueError):
        pass
    return names
