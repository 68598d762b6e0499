"""What summarising gives, by any route, and how it is saved."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fastdims.covers.cover import Cover
from fastdims.covers.cropping import Aspect
from fastdims.inference.story import Attention
from fastdims.io.files import json_bytes
from fastdims.io.outputs import Inputs, Outputs, write_new
from fastdims.io.transcripts import Cue
from fastdims.summarizer.pictures import file_names, parse_aspects, pictures_of

JSON, PAGE = "summary.json", "summary.html"


class _Concept(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def score(self) -> float: ...


class Seen(NamedTuple):
    """What one segment of a video shows."""

    segment: tuple[float, float]
    """Its start and end, in seconds."""
    concepts: Sequence[_Concept]
    """Best first; empty where none matched."""


@dataclass
class Result:
    """A summary and its covers.

    Example:
        >>> result = summarizer(article, "video.mp4", covers=3)
        >>> result.summary, result.covers[0].seconds, result.notes
    """

    summary: str
    """Empty where there was nothing to say, or no writer."""
    covers: list[Cover] = field(default_factory=list)
    """Best first."""
    notes: list[str] = field(default_factory=list)
    """What the reader should know, such as that the article was longer than the model reads."""
    alternatives: list[str] = field(default_factory=list)
    """The next best summaries, when `n_best` is above 1."""
    article: str = field(default="", repr=False)
    """The text that was summarised."""
    transcript: list[Cue] = field(default_factory=list, repr=False, kw_only=True)
    """What is said in the video, if it was given, read from subtitles or recognised."""
    copied: list[tuple[str, float]] | None = field(default=None, repr=False)
    """The pieces of the summary, each with the share of its probability that came from copying."""
    attention: Attention | None = field(default=None, repr=False)
    segments: list[Seen] = field(default_factory=list)
    """The concepts that a `ConceptSummarizer` saw."""
    finished: bool = True
    """False in a stream, while more segments are to come."""
    inputs: list[str] = field(default_factory=list, repr=False)
    """The files that it was made from, which saving it never replaces."""

    def to_dict(self, relative_to: Path | None = None) -> dict[str, Any]:
        """The result as `--json` prints it.

        Args:
            relative_to: A folder that holds the saved covers, to give their paths from there.

        Returns:
            `summary` and `covers`, and those of `notes`, `alternatives`, `transcript` and `segments` that
            are not empty. A transcript is there only if it has times.

        Example:
            >>> json.dumps(result.to_dict())
        """

        def shown(path: Path | None) -> str | None:
            if path and relative_to:
                return path.relative_to(relative_to).as_posix()
            return str(path) if path else None

        def described(cover: Cover) -> dict[str, Any]:
            own = {
                "path": shown(cover.path),
                "index": cover.index,
                "seconds": cover.seconds,
                "score": cover.score,
            }
            crops = {aspect: shown(path) for aspect, path in cover.crops.items()}
            return own | {"crops": crops} if crops else own

        fields: dict[str, Any] = {"summary": self.summary, "covers": list(map(described, self.covers))}
        if self.notes:
            fields["notes"] = self.notes
        if self.alternatives:
            fields["alternatives"] = self.alternatives
        if any(cue.start is not None for cue in self.transcript):
            fields["transcript"] = [
                {"start": cue.start, "end": cue.end, "text": cue.text} for cue in self.transcript
            ]
        if self.segments:
            fields["segments"] = [
                {
                    "start": start,
                    "end": end,
                    "concepts": [{"text": one.text, "score": one.score} for one in concepts],
                }
                for (start, end), concepts in self.segments
            ]
            fields["finished"] = self.finished
        return fields

    def save(self, folder: Path | str, inputs: Inputs = (), aspects: Iterable[Aspect | str] = ()) -> Path:
        """Writes `cover-1.jpg`, ..., `summary.json` and the page `summary.html`.

        They replace an earlier result in the folder. Any other file in their way raises `InputError` before
        anything is written.

        Args:
            folder: It is made if need be.
            inputs: More files to keep from harm, such as the one that the article was read from.
            aspects: Shapes to crop each cover to. `9:16` adds `cover-1-9x16.jpg`, ...

        Returns:
            The page's path.

        Example:
            >>> webbrowser.open(result.save("result").resolve().as_uri())
        """
        from fastdims.summarizer.page import render

        def stage(name: str, data: bytes) -> Path:
            (staged / name).write_bytes(data)
            written.append(name)
            return Path(folder, name)

        folder, shapes = Path(folder), parse_aspects(aspects)
        pictures = pictures_of(self.covers, shapes)
        written: list[str] = []
        with result_outputs(folder, [*self.inputs, *inputs], len(pictures), shapes) as outputs:
            earlier = outputs.names()
            with outputs.staging() as staged:
                for picture, stem in zip(pictures, _cover_stems(len(pictures)), strict=True):
                    picture.save(stem, stage)
                stage(PAGE, render(self, pictures).encode(errors="replace"))
                stage(JSON, json_bytes(self.to_dict(relative_to=folder)))
                outputs.move_in(staged, written)
            outputs.remove(*set(earlier).difference(written))
        return folder / PAGE

    def save_covers(self, folder: Path | str, aspects: Iterable[Aspect | str] = ()) -> None:
        """Writes only the covers, as `VIDEO-frame-INDEX.jpg`, and sets their `path`.

        Args:
            folder: Nothing in it is replaced: a name that another picture has gains a number.
            aspects: Shapes to crop each cover to. `9:16` adds `VIDEO-frame-INDEX-9x16.jpg`.

        Example:
            >>> result.save_covers(".")
        """
        for picture in pictures_of(self.covers, parse_aspects(aspects)):
            assert picture.cover.source
            stem = f"{picture.cover.source.stem}-frame-{picture.cover.index}"
            picture.save(stem, lambda name, data: write_new(Path(folder, name), data))


def result_outputs(folder: Path, inputs: Inputs, covers: int, aspects: Sequence[Aspect] = ()) -> Outputs:
    """Where a result with this many covers will be saved. Raises InputError now if it cannot be."""
    outputs = Outputs(folder, "summarize", inputs, wait=True)
    outputs.adopt(_unrecorded_result(folder))
    outputs.check(JSON, PAGE, *_cover_names(covers, aspects))
    return outputs


def _cover_stems(count: int) -> list[str]:
    return [f"cover-{rank}" for rank in range(1, count + 1)]


def _cover_names(count: int, aspects: Sequence[Aspect] = ()) -> list[str]:
    return [name for stem in _cover_stems(count) for name in file_names(stem, aspects)]


def _unrecorded_result(folder: Path) -> list[str]:
    """The files of a result that was saved before folders kept a record, known by their content."""
    try:
        saved, page = json.loads((folder / JSON).read_bytes()), (folder / PAGE).read_bytes()
        covers = [cover["path"] for cover in saved["covers"] if cover["path"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    is_ours = "summary" in saved and covers == _cover_names(len(covers)) and b'<p class="article"' in page
    return [JSON, PAGE, *covers] if is_ours else []
