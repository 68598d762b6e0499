"""Annotated videos, in YouCook2's own format or as JSON lines, and lists of concepts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastdims.concepts.config import FRAMES_PER_SEGMENT
from fastdims.errors import InputError
from fastdims.io.segments import Segment, fields, parse_records, segment_of, steps_of
from fastdims.io.text import open_text, read_text
from fastdims.io.transcripts import joined, read_subtitle_stream, read_transcript
from fastdims.runtime.progress import log
from fastdims.text.words import clean

MAX_CONCEPTS = 200_000
_VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v")
_TRANSCRIPT_SUFFIXES = (".srt", ".vtt", ".ass", ".txt")
_SUBSETS = {"train": "training", "val": "validation", "valid": "validation", "test": "testing"}


@dataclass
class Step:
    segment: Segment
    sentence: str
    frames: list[Path] = field(default_factory=list)
    """Up to three images that stand in for the segment's middle frames."""


@dataclass
class Video:
    id: str
    steps: list[Step]
    path: Path | None = None
    transcript: str | Path | None = None
    """The text or its file. None takes the video's own subtitles, if any."""
    summary: str | None = None

    @property
    def shown_steps(self) -> list[Step]:
        """Those that there is something to look at for."""
        return [step for step in self.steps if step.frames or self.path]

    @property
    def reference(self) -> str:
        """The summary, or the steps' sentences where there is none."""
        return self.summary or as_prose(step.sentence for step in self.steps)

    def spoken(self) -> str:
        if isinstance(self.transcript, Path):
            return joined(read_transcript(self.transcript))
        return self.transcript or (joined(read_subtitle_stream(self.path)) if self.path else "")


def as_prose(sentences: Iterable[str]) -> str:
    """Each once, with a capital and a full stop."""
    closed = (text if text[-1] in ".!?。！？" else text + "." for text in dict.fromkeys(sentences))
    return " ".join(text[0].upper() + text[1:] for text in closed)


def read_dataset(
    path: Path | str, subset: str | None = None, folder: Path | str | None = None
) -> list[Video]:
    """The videos of a subset; a row that names none is in every subset.

    A row with no `video` or `transcript` takes the file named after its id from `folder` or any below it.
    """
    path = Path(path)
    with open_text(path) as file:
        records = parse_records(file.read(), path)
    files = _files_by_id(Path(folder)) if folder else {}
    videos, others = [], set()
    for where, record in records.items():
        record = fields(record, where)
        own = _subset(record.get("subset"))
        if subset and own and own != _subset(subset):
            others.add(own)
        else:
            videos.append(_video(record, where, path.parent, files))
    if not videos:
        raise InputError(
            f"{path}: has no {subset} videos, only {', '.join(sorted(others))}"
            if others
            else f"{path}: empty"
        )
    if not (shown := sum(bool(video.shown_steps) for video in videos)):
        raise InputError(f"{path}: no step has a video or frames; give the folder of videos with --videos")
    if shown < len(videos):
        log.warning(f"{path}: {len(videos) - shown} of {len(videos)} videos have neither a file nor frames")
    return videos


def read_concepts(path: Path | str) -> list[str]:
    """One concept a line, with or without a bullet or number, or a JSON list of them."""
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{path}: is a table; save its concepts as a .txt file, one a line")
    text = read_text(path)
    if Path(path).suffix.lower() in (".json", ".jsonl"):
        lines = [_text(item, where, "a concept") for where, item in parse_records(text, path).items()]
    else:
        lines = [re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line) for line in text.splitlines()]
    concepts = list(dict.fromkeys(filter(None, (" ".join(clean(line).split()) for line in lines))))
    if not 0 < len(concepts) <= MAX_CONCEPTS:
        raise InputError(f"{path}: has {len(concepts):,} concepts; it needs from 1 to {MAX_CONCEPTS:,}")
    return concepts


def _video(record: dict[str, Any], where: str, base: Path, files: dict[str, list[Path]]) -> Video:
    steps = [_step(step, f"{where}, step {n}", base) for n, step in enumerate(steps_of(record, where), 1)]
    if not steps:
        raise InputError(f"{where}: has no steps or annotations")
    path = _file(record["video"], where, base) if record.get("video") else None
    name = str(record.get("id", path.stem if path else where))
    transcript = record.get("transcript")
    if isinstance(transcript, list):
        transcript = " ".join(_text(line, where, "transcript") for line in transcript if line)
    elif transcript and _text(transcript, where, "transcript").lower().endswith(_TRANSCRIPT_SUFFIXES):
        transcript = _file(transcript, where, base)

    def found(suffixes: tuple[str, ...]) -> Path | None:
        return next(
            (f for suffix in suffixes for f in files.get(name, []) if f.suffix.lower() == suffix), None
        )

    summary = _text(record["summary"], where, "summary") if record.get("summary") else None
    steps.sort(key=lambda step: step.segment)
    return Video(
        name, steps, path or found(_VIDEO_SUFFIXES), transcript or found(_TRANSCRIPT_SUFFIXES), summary
    )


def _step(record: Any, where: str, base: Path) -> Step:
    record = fields(record, where)
    images = record.get("frames") or record.get("frame") or []
    images = images if isinstance(images, list) else [images]
    if len(images) > FRAMES_PER_SEGMENT:
        raise InputError(f"{where}: has {len(images)} frames; give the middle {FRAMES_PER_SEGMENT}")
    if not (sentence := _text(record.get("sentence"), where, "sentence")):
        raise InputError(f"{where}: its sentence is empty")
    return Step(segment_of(record, where), sentence, [_file(image, where, base) for image in images])


def _text(value: Any, where: str, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where}: {name} must be text, not {value!r:.40}")
    return " ".join(clean(value).split())


def _file(name: Any, where: str, base: Path) -> Path:
    if not (path := base / str(name).strip().replace("\\", "/")).is_file():
        raise InputError(f"{where}: {path}: no such file")
    return path


def _subset(name: Any) -> str:
    name = str(name or "").strip().lower()
    return _SUBSETS.get(name, name)


def _files_by_id(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    files = defaultdict(list)
    for path in sorted(folder.rglob("*.*")):
        files[path.stem.removesuffix(".en")].append(path)
    return files
