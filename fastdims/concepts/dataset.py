"""Annotated videos, in YouCook2's own format or as JSON lines, and lists of concepts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastdims.errors import InputError
from fastdims.io.folders import SUBTITLE_SUFFIXES, VIDEO_SUFFIXES, names_a_transcript
from fastdims.io.records import fields
from fastdims.io.segments import Segment, has_steps, segment_of, steps_of
from fastdims.io.tables import JSON_SUFFIXES, TABLE_SUFFIXES, NoHeader, looks_like_json, read_values
from fastdims.io.text import read_text
from fastdims.io.transcripts import joined, read_subtitle_stream, read_transcript
from fastdims.runtime.progress import log
from fastdims.settings.concepts import FRAMES_PER_SEGMENT
from fastdims.text.words import clean

MAX_CONCEPTS = 200_000
_CONCEPT_COLUMNS = ("concept", "concepts", "sentence", "text")
_SUBSETS = {"train": "training", "val": "validation", "valid": "validation", "test": "testing"}


@dataclass
class Step:
    """One segment of a video, and the sentence that describes it.

    Attributes:
        segment: Its start and end, in seconds.
        sentence: What happens in it.
        frames: Up to three images that stand in for the segment's middle frames.

    Example:
        >>> Step((12, 30), "chop the onions").frames
        []
    """

    segment: Segment
    sentence: str
    frames: list[Path] = field(default_factory=list)


@dataclass
class Video:
    """An annotated video.

    Attributes:
        id: Its name in the dataset.
        steps: Its steps, in order of time.
        path: The video file, if there is one.
        transcript: The text or its file. None takes the video's own subtitles, if any.
        summary: The reference summary, if there is one.

    Example:
        >>> Video("soup", [Step((12, 30), "chop the onions")]).reference
        'Chop the onions.'
    """

    id: str
    steps: list[Step]
    path: Path | None = None
    transcript: str | Path | None = None
    summary: str | None = None

    @property
    def shown_steps(self) -> list[Step]:
        """The steps that have images or a video file."""
        return [step for step in self.steps if step.frames or self.path]

    @property
    def reference(self) -> str:
        """The summary, or the steps' sentences where there is none."""
        return self.summary or as_prose(step.sentence for step in self.steps)

    def spoken(self) -> str:
        """Reads what is said in the video. It is "" if there is no transcript."""
        if isinstance(self.transcript, Path):
            return joined(read_transcript(self.transcript))
        return self.transcript or (joined(read_subtitle_stream(self.path)) if self.path else "")


def as_prose(sentences: Iterable[str]) -> str:
    """Joins sentences into a paragraph.

    Args:
        sentences: Sentences that are not empty.

    Returns:
        Each sentence once, with a capital and a full stop.

    Example:
        >>> as_prose(["chop", "fry", "chop"])
        'Chop. Fry.'
    """
    closed = (text if text[-1] in ".!?。！？" else text + "." for text in dict.fromkeys(sentences))
    return " ".join(text[0].upper() + text[1:] for text in closed)


def read_dataset(
    path: Path | str, subset: str | None = None, folder: Path | str | None = None
) -> list[Video]:
    """Reads annotated videos.

    Args:
        path: YouCook2's annotation file, or JSON with a row for each video.
        subset: Such as "training". A row that names no subset is in every one.
        folder: A row with no `video` or `transcript` takes the file named after its id from here or below.

    Returns:
        The subset's videos, in the file's order.

    Example:
        >>> videos = read_dataset("annotations.json", "training", "videos/")  # doctest: +SKIP
    """
    path = Path(path)
    try:
        records = read_values(path, has_steps)
    except NoHeader:
        raise InputError(f"{path}: not JSON with the steps or annotations of each video") from None
    files = _files_by_id(Path(folder)) if folder else {}
    videos, others = [], set()
    for where, value in records.items():
        record = fields(value, where)
        its_subset = _subset(record.get("subset"))
        if subset and its_subset and its_subset != _subset(subset):
            others.add(its_subset)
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
    """Reads a list of concepts.

    Args:
        path: One concept a line, with or without a bullet or number; a JSON list; or a table with a
            `concept` column.

    Returns:
        Each concept once, in the file's order.

    Example:
        >>> read_concepts("concepts.txt")  # doctest: +SKIP
        ['chop the onions', 'fry them']
    """
    text = read_text(path)
    if Path(path).suffix.lower() in (*JSON_SUFFIXES, *TABLE_SUFFIXES) or looks_like_json(text.lstrip()):
        try:
            rows = read_values(path, lambda names: any(name in names for name in _CONCEPT_COLUMNS))
        except NoHeader:
            raise InputError(f"{path}: no column is called concept; or save one a line as .txt") from None
        lines = [concept for where, row in rows.items() for concept in _concepts_in(row, where)]
    else:
        lines = [re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line) for line in text.splitlines()]
    concepts = list(dict.fromkeys(filter(None, (" ".join(clean(line).split()) for line in lines))))
    if not 0 < len(concepts) <= MAX_CONCEPTS:
        raise InputError(f"{path}: has {len(concepts):,} concepts; it needs from 1 to {MAX_CONCEPTS:,}")
    return concepts


def _concepts_in(row: Any, where: str) -> list[str]:
    if isinstance(row, dict):
        cells = fields(row, where)
        row = next((cells[name] for name in _CONCEPT_COLUMNS if name in cells), row)
    return [_text(concept, where, "a concept") for concept in (row if isinstance(row, list) else [row])]


def _video(record: dict[str, Any], where: str, base: Path, files: dict[str, list[Path]]) -> Video:
    steps = [_step(step, step_where, base) for step_where, step in steps_of(record, where).items()]
    if not steps:
        raise InputError(f"{where}: has no steps or annotations")
    path = _file(record["video"], where, base) if record.get("video") else None
    name = str(record.get("id", path.stem if path else where))
    transcript = record.get("transcript")
    if isinstance(transcript, list):
        transcript = " ".join(_text(line, where, "transcript") for line in transcript if line)
    elif transcript and names_a_transcript(_text(transcript, where, "transcript")):
        transcript = _file(transcript, where, base)

    def found(suffixes: tuple[str, ...]) -> Path | None:
        by_suffix = {file.suffix.lower(): file for file in reversed(files.get(name, []))}
        return next((by_suffix[suffix] for suffix in suffixes if suffix in by_suffix), None)

    summary = _text(record["summary"], where, "summary") if record.get("summary") else None
    steps.sort(key=lambda step: step.segment)
    return Video(
        id=name,
        steps=steps,
        path=path or found(VIDEO_SUFFIXES),
        transcript=transcript or found((*SUBTITLE_SUFFIXES, ".txt")),
        summary=summary,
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
