"""From a manifest to prepared data: the words of every row, then the features of every frame."""

import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastdims.data import shards
from fastdims.data.manifest import BadRow, Row, read_manifest, report
from fastdims.data.shards import Prepared, Shard, digest, file_state
from fastdims.errors import InputError
from fastdims.io.files import json_line, write_bytes, write_json
from fastdims.io.outputs import Outputs
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import progress
from fastdims.settings import PRECOMPUTED, FrameSettings
from fastdims.text.words import TOKENIZER

SHARD_ROWS = 256
"""On average. A killed run loses no more than the shard that it was writing."""
PARALLEL_BYTES = 2**24
"""A smaller manifest is split into words before other processes could start."""


@dataclass(frozen=True)
class Recipe:
    """How to read a manifest."""

    frames: FrameSettings | None
    """None leaves the media unread."""
    need_title: bool = True
    columns: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    saved_backbone: Path | None = None


def load(data: Path, recipe: Recipe) -> Prepared:
    """Opens a prepared folder, or prepares a manifest in the cache. Its frames are as the recipe says."""
    if data.is_dir():
        prepared = Prepared.open(data)
        if recipe.need_title and not prepared.titled:
            raise InputError(f"{data}: some rows have no title; prepare it again with model.summary=true")
    else:
        home = os.environ.get("FASTDIMS_CACHE") or Path(
            os.environ.get("XDG_CACHE_HOME", "~/.cache"), "fastdims"
        )
        frames = recipe.frames and asdict(recipe.frames)
        name = digest(str(data.absolute()), frames, dict(recipe.columns))
        prepared = prepare(data, Path(home, f"{data.stem[:40]}-{name}").expanduser(), recipe)
    return prepared


def require_frames(prepared: Prepared, frames: FrameSettings, feature_size: int) -> None:
    """Refuses features that a model has not learned from."""
    if prepared.frames and prepared.frames != frames:
        raise InputError(f"{prepared.manifest}: prepared with {prepared.frames.differences(frames)}")
    if prepared.frames and prepared.feature_size != feature_size:
        raise InputError(f"{prepared.manifest}: {prepared.feature_size} features a frame, not {feature_size}")


def prepare(manifest: Path, out: Path, recipe: Recipe) -> Prepared:
    """Writes the shards that are missing or out of date. Under `torchrun` each process writes its share."""
    if not manifest.is_file():
        raise InputError(f"{manifest}: {'not a manifest' if manifest.exists() else 'no such file'}")
    job = _Job(manifest, out, recipe)
    # The second round finds nothing to do where the processes share a file system.
    rounds = [(distributed.rank(), distributed.world_size()), (0, 1)][: min(2, distributed.world_size())]
    with Outputs(out, "prepare", wait=True, together=True):
        for share in rounds:
            job.split_words(*share)
            distributed.barrier()
        for share in rounds if job.frames else ():
            job.encode_frames(*share)
            distributed.barrier()
        return job.finish()


class _Job:
    def __init__(self, manifest: Path, out: Path, recipe: Recipe):
        self.manifest, self.out, self.recipe = manifest, out, recipe
        self.frames: FrameSettings | None = None
        self.frame_shards: dict[Path, Path] = {}

    def split_words(self, rank: int, processes: int) -> None:
        self.bad: list[BadRow] = []
        self.text_shards: dict[Path, int] = {}
        self.kinds: Counter[str] = Counter()
        pixels = self.recipe.frames and self.recipe.frames.train_backbone
        with progress("Reading articles", None) as advance:

            def missing() -> Iterator[tuple[Path, list[Row]]]:
                for number, rows in enumerate(_chunks(self._rows(), SHARD_ROWS // (16 if pixels else 1))):
                    path = self._path("text", TOKENIZER, rows)
                    self.text_shards[path] = len(rows)
                    advance(len(rows))
                    if number % processes == rank and not shards.is_whole(path):
                        yield path, rows

            if processes == 1 and self.manifest.stat().st_size > PARALLEL_BYTES:
                from joblib import Parallel, cpu_count, delayed

                jobs = (delayed(shards.write_text_shard)(*job) for job in missing())
                Parallel(min(cpu_count(), 8), batch_size=1)(jobs)
            else:
                for path, rows in missing():
                    shards.write_text_shard(path, rows)
        if self.recipe.frames and self.kinds["features"]:
            if self.kinds["pictures"]:
                raise InputError(f"{self.manifest}: some rows have features and others videos or frames")
            self.frames = FrameSettings(PRECOMPUTED)
        elif self.recipe.frames and self.kinds["pictures"]:
            self.frames = self.recipe.frames
        elif self.recipe.frames and self.kinds["links"]:
            raise InputError(
                f"{self.manifest}: its videos are links; fetch them with `fastdims download`, "
                "or leave them out with --set model.frame_feature_size=0"
            )

    def _rows(self) -> Iterator[Row]:
        for row in read_manifest(self.manifest, self.recipe.columns, need_title=self.recipe.need_title):
            if isinstance(row, BadRow):
                self.bad.append(row)
                continue
            self.kinds["features"] += bool(row.features)
            self.kinds["pictures"] += bool(row.video or row.frames)
            self.kinds["links"] += bool(row.video_url)
            self.kinds["untitled"] += not row.title
            yield row

    def encode_frames(self, rank: int, processes: int) -> None:
        from fastdims.backbones.backbone import load_backbone
        from fastdims.backbones.image_text import is_image_text
        from fastdims.data.candidates import CandidateReader
        from fastdims.data.frame_shards import write_frame_shard

        frames = self.frames
        assert frames
        device, saved = pick_device(self.recipe.device), self.recipe.saved_backbone
        reader = CandidateReader(
            frames, device, lambda: load_backbone(frames, device, saved), frames.train_backbone
        )
        method = asdict(frames), _local_weights(frames.backbone)
        reads_text = is_image_text(frames.backbone)
        with progress("Encoding frames", sum(self.text_shards.values())) as advance:
            for number, text in enumerate(self.text_shards):
                rows = shards.read_rows(text)
                inputs = [
                    ([(file, file_state(file)) for file in (*row.files, row.cover) if file], row.cover_index)
                    for row in rows
                ]
                articles = {"articles": [row.content for row in rows]} if reads_text else []
                path = self._path("frames", method, inputs, articles)
                self.frame_shards[text] = path
                if number % processes == rank and not shards.is_whole(path):
                    write_frame_shard(path, rows, reader, advance)
                else:
                    advance(len(rows))

    def finish(self) -> Prepared:
        listed, sizes, totals = [], set(), Counter[str]()
        for text, count in self.text_shards.items():
            frames, failed = self.frame_shards.get(text), []
            if frames:
                summary = shards.read_frame_summary(frames)
                if summary["failed"]:
                    self.bad += shards.failures(shards.read_rows(text), summary)
                failed = [place for place, _ in summary.pop("failed")]
                sizes.add(summary.pop("feature_size"))
                totals.update(summary)
            listed.append(Shard(text.name, frames.name if frames else None, count, failed))
        if len(sizes := sizes - {0}) > 1:
            raise InputError(f"{self.manifest}: its features differ in size: {sorted(sizes)}")
        prepared = Prepared(
            self.out,
            str(self.manifest),
            listed,
            frames=self.frames if sizes else None,
            feature_size=max(sizes, default=0),
            titled=not self.kinds["untitled"],
            with_frames=totals["with_frames"],
            labelled=totals["labelled"],
            cover_similarity=totals["cover_cosine_sum"] / n if (n := totals["cover_images"]) else None,
            skipped=len(self.bad),
        )
        report(self.manifest, self.bad, len(prepared), self.out / "skipped.jsonl")
        lines = (json_line({"row": row.number, "id": row.id, "cause": row.cause}) for row in sorted(self.bad))
        write_bytes(self.out / "skipped.jsonl", "".join(lines).encode())
        index = {"format_version": shards.FORMAT_VERSION, "tokenizer": TOKENIZER} | asdict(prepared)
        write_json(self.out / shards.INDEX, {key: value for key, value in index.items() if key != "folder"})
        distributed.barrier()
        current = {*self.text_shards, *self.frame_shards.values()}
        for pattern in ("text-*.safetensors", "frames-*.safetensors", ".*.partial.safetensors"):
            for stale in set((self.out / "shards").glob(pattern)) - current:
                stale.unlink(missing_ok=True)
        return prepared

    def _path(self, kind: str, *inputs: Any) -> Path:
        return self.out / "shards" / f"{kind}-{digest(shards.FORMAT_VERSION, inputs)}.safetensors"


def _chunks(rows: Iterable[Row], average: int) -> Iterator[list[Row]]:
    """A row's own text decides whether a shard ends there, so a new row changes one shard's frames."""
    chunk: list[Row] = []
    for row in rows:
        chunk.append(row)
        if len(chunk) >= 3 * average or (
            len(chunk) > average // 8 and zlib.crc32(row.content.encode()) % average == 0
        ):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _local_weights(backbone: str) -> list[Any]:
    """The state of a backbone that is a folder, such as timm's `local-dir:PATH`."""
    files = Path(backbone.removeprefix("local-dir:")).glob("*.*")
    return [(file.name, file_state(str(file))) for file in sorted(files)]
