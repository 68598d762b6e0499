"""From a manifest to prepared data: the words of every row, then the features of every frame."""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastdims.data import shards
from fastdims.data.cache import Cache
from fastdims.data.manifest import BadRow, Row, read_manifest, report
from fastdims.data.shards import Prepared, Shard
from fastdims.errors import InputError
from fastdims.io.files import json_line, peek_json
from fastdims.io.keys import digest
from fastdims.io.outputs import Outputs
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import log, progress
from fastdims.settings import PRECOMPUTED, FrameSettings

if TYPE_CHECKING:  # it loads torch, which text alone does not need
    from fastdims.backbones.description import BackboneDescription

SHARD_ROWS = 256
"""On average. A killed run loses no more than the shard that it was writing."""
PARALLEL_BYTES = 2**24
"""A smaller manifest is split into words before other processes could start."""


@dataclass(frozen=True)
class Recipe:
    """How to read a manifest.

    Example:
        >>> Recipe(FrameSettings("pixels"), columns={"content": "story"})
    """

    frames: FrameSettings | None
    """None leaves the media unread."""
    need_title: bool = True
    columns: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    backbone: "BackboneDescription | None" = None
    """That of a trained model. None describes the one that `frames` names."""


def load(data: Path, recipe: Recipe) -> Prepared:
    """Opens a prepared folder, or prepares a manifest in the cache.

    Args:
        data: The folder or the manifest.
        recipe: How to read a manifest. A folder keeps its own frames: see `require_frames`.

    Returns:
        The data. The cache keeps it for as long as this object lives.

    Example:
        >>> len(load(Path("train.jsonl"), Recipe(frames=None)))
    """
    if data.is_dir():
        prepared = Prepared.open(data)
        if recipe.need_title and not prepared.titled:
            raise InputError(f"{data}: some rows have no title; prepare it again with model.summary=true")
        return prepared
    _require_manifest(data)
    key = digest(str(data.absolute()), recipe.frames and recipe.frames.as_key(), dict(recipe.columns))
    cache, name = Cache(), f"{data.stem[:40]}-{key}"
    release = cache.lease(name)
    try:
        job = _Job(data, cache.folder / name, recipe)
        prepared = job.run(others_read_it=lambda: cache.leases(name) > distributed.world_size())
        cache.evict()
    except BaseException:
        release()
        raise
    weakref.finalize(prepared, release)
    return prepared


def prepare(manifest: Path, out: Path, recipe: Recipe) -> Prepared:
    """Writes the shards that are missing or out of date. Under `torchrun` each process writes its share.

    Args:
        manifest: The rows.
        out: The folder for the prepared data.
        recipe: How to read the rows.

    Returns:
        The data in `out`.

    Example:
        >>> prepare(Path("train.jsonl"), Path("prepared"), Recipe(FrameSettings())).labelled
    """
    _require_manifest(manifest)
    return _Job(manifest, out, recipe).run(others_read_it=lambda: False)


def require_frames(
    prepared: Prepared, frames: FrameSettings, feature_size: int, backbone: "BackboneDescription | None"
) -> None:
    """Refuses features other than those that a model learns from. Data with no frames passes."""
    if not prepared.frames:
        return
    if prepared.frames != frames:
        raise InputError(f"{prepared.manifest}: prepared with {prepared.frames.differences(frames)}")
    if prepared.feature_size != feature_size:
        raise InputError(f"{prepared.manifest}: {prepared.feature_size} features a frame, not {feature_size}")
    if backbone and prepared.backbone and not backbone.matches(prepared.backbone):
        raise InputError(
            f"{prepared.manifest}: prepared with other weights of {frames.backbone}; prepare it again"
        )


def _require_manifest(manifest: Path) -> None:
    if not manifest.is_file():
        raise InputError(f"{manifest}: {'not a manifest' if manifest.exists() else 'no such file'}")


class _Share(NamedTuple):
    """The shards that one process writes."""

    rank: int
    processes: int

    def has(self, number: int) -> bool:
        return number % self.processes == self.rank


class _Job:
    def __init__(self, manifest: Path, out: Path, recipe: Recipe):
        self.manifest, self.out, self.recipe = manifest, out, recipe
        self.frames: FrameSettings | None = None
        self.backbone: BackboneDescription | None = None
        self.frame_shards: dict[Path, Path] = {}
        self.frame_sources: dict[Path, str] = {}

    def run(self, others_read_it: Callable[[], bool]) -> Prepared:
        outputs = Outputs(self.out, "prepare", [self.manifest], wait=True, together=True)
        if {"format_version", "shards"} <= peek_json(self.out / shards.INDEX).keys():
            outputs.adopt([shards.INDEX], even_if_recorded=True)
            outputs.adopt([shards.SKIPPED])
        rounds = [_Share(distributed.rank(), distributed.world_size())]
        if distributed.world_size() > 1:
            rounds.append(_Share(0, 1))  # it finds nothing to do where the processes share a file system
        with outputs:
            outputs.check(shards.INDEX, shards.SKIPPED)
            for share in rounds:
                self._split_words(share)
                distributed.barrier()
            self.frames = self._frames_to_encode()
            for share in rounds if self.frames else ():
                self._encode_frames(share, retry=share is rounds[0])
                distributed.barrier()
            prepared = self._finish(outputs)
            distributed.barrier()
            if not others_read_it():
                for stale in shards.shard_files(self.out) - {*self.text_shards, *self.frame_shards.values()}:
                    stale.unlink(missing_ok=True)
            return prepared

    def _split_words(self, share: _Share) -> None:
        self.bad: list[BadRow] = []
        self.text_shards: dict[Path, int] = {}
        self.kinds: Counter[str] = Counter()
        holds_pixels = self.recipe.frames and self.recipe.frames.train_backbone
        average_rows = SHARD_ROWS // 16 if holds_pixels else SHARD_ROWS
        with progress("Reading articles", None) as advance:

            def missing() -> Iterator[tuple[Path, list[Row]]]:
                for number, rows in enumerate(_chunks(self._rows(), average_rows)):
                    path = self.out / shards.SHARDS / shards.text_shard_name(rows)
                    self.text_shards[path] = len(rows)
                    advance(len(rows))
                    if share.has(number) and not shards.is_whole(path):
                        yield path, rows

            if share.processes == 1 and self.manifest.stat().st_size > PARALLEL_BYTES:
                from joblib import Parallel, cpu_count, delayed

                jobs = (delayed(shards.write_text_shard)(path, rows) for path, rows in missing())
                Parallel(min(cpu_count(), 8), batch_size=1)(jobs)
            else:
                for path, rows in missing():
                    shards.write_text_shard(path, rows)

    def _rows(self) -> Iterator[Row]:
        recipe = self.recipe
        for row in read_manifest(
            self.manifest, recipe.columns, need_title=recipe.need_title, need_media=recipe.frames is not None
        ):
            if isinstance(row, BadRow):
                self.bad.append(row)
                continue
            self.kinds["features"] += bool(row.features)
            self.kinds["pictures"] += bool(row.video or row.frames)
            self.kinds["links"] += bool(row.video_url)
            self.kinds["untitled"] += not row.title
            yield row

    def _frames_to_encode(self) -> FrameSettings | None:
        if not self.recipe.frames:
            return None
        if self.kinds["features"] and self.kinds["pictures"]:
            raise InputError(f"{self.manifest}: some rows have features and others videos or frames")
        if self.kinds["features"]:
            return FrameSettings(PRECOMPUTED)
        if self.kinds["pictures"]:
            return self.recipe.frames
        if self.kinds["links"]:
            raise InputError(
                f"{self.manifest}: its videos are links; fetch them with `fastdims download`, "
                "or leave them out with --set model.frame_feature_size=0"
            )
        return None

    def _encode_frames(self, share: _Share, retry: bool) -> None:
        from fastdims.backbones.description import BackboneDescription
        from fastdims.data.frame_shards import FrameEncoder

        assert self.frames
        given = self.recipe.backbone if self.frames == self.recipe.frames else None
        self.backbone = given or BackboneDescription.of(self.frames.backbone)
        encoder = FrameEncoder(self.frames, self.backbone, pick_device(self.recipe.device))
        with progress("Encoding frames", sum(self.text_shards.values())) as advance:
            for number, text in enumerate(self.text_shards):
                rows = shards.read_rows(text)
                self.frame_sources[text] = encoder.sources(rows)
                self.frame_shards[text] = path = text.with_name(encoder.file_name(self.frame_sources[text]))
                if not share.has(number) or (
                    encoder.is_current(path, rows) if retry else shards.is_whole(path)
                ):
                    advance(len(rows))
                else:
                    encoder.write(path, rows, advance)

    def _finish(self, outputs: Outputs) -> Prepared:
        listed, sizes, notes, totals = [], set(), [], Counter[str]()
        for text, count in self.text_shards.items():
            frames, failed = self.frame_shards.get(text), {}
            if frames:
                summary = shards.read_frame_summary(frames)
                if failed := dict(summary["failed"]):
                    rows = shards.read_rows(text)
                    self.bad += [
                        BadRow(rows[index].number, rows[index].id, cause) for index, cause in failed.items()
                    ]
                sizes.add(summary["feature_size"])
                notes += summary["notes"]
                totals.update(summary["counts"])
            sources = [text.name, self.frame_sources.get(text)]
            listed.append(Shard(text.name, frames.name if frames else None, count, list(failed), sources))
        if len(sizes := sizes - {0}) > 1:
            raise InputError(f"{self.manifest}: its features differ in size: {sorted(sizes)}")
        prepared = Prepared(
            folder=self.out,
            manifest=str(self.manifest),
            shards=listed,
            frames=self.frames if sizes else None,
            backbone=self.backbone.stored() if sizes and self.backbone else None,
            feature_size=max(sizes, default=0),
            titled=not self.kinds["untitled"],
            with_frames=totals["with_frames"],
            labelled=totals["labelled"],
            unmatched=totals["unmatched"],
            cover_similarity=totals["cosine_sum"] / totals["matched"] if totals["matched"] else None,
            skipped=len(self.bad),
        )
        report(self.manifest, self.bad, len(prepared), self.out / shards.SKIPPED)
        if notes:
            log.warning(
                f"{self.manifest}: {len(notes):,} notes on its videos, such as: {' '.join(notes[:3])}"
            )
        if prepared.unmatched:
            log.warning(
                f"{self.manifest}: the covers of {prepared.unmatched:,} rows match none of their candidate "
                "frames, so those rows have no cover label"
            )
        lines = (json_line({"row": row.number, "id": row.id, "cause": row.cause}) for row in sorted(self.bad))
        outputs.write_bytes(shards.SKIPPED, "".join(lines).encode())
        outputs.write_json(shards.INDEX, prepared.stored())
        return prepared


def _chunks(rows: Iterable[Row], average: int) -> Iterator[list[Row]]:
    """A row's own text decides whether a shard ends there, so a new row changes one shard's frames."""
    chunk: list[Row] = []
    for row in rows:
        chunk.append(row)
        ends_here = len(chunk) > average // 8 and zlib.crc32(row.content.encode()) % average == 0
        if ends_here or len(chunk) >= 3 * average:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
