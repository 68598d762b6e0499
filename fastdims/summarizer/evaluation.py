"""Scores a `Summarizer` on a manifest, by the measures and baselines of a trained model."""

import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdims.backbones.description import BackboneDescription
from fastdims.data.candidates import require, sampler_of
from fastdims.data.frame_shards import FrameEncoder
from fastdims.data.manifest import BadRow, Row, report
from fastdims.data.shards import Prepared
from fastdims.data.sources import is_prepared, read_source
from fastdims.errors import InputError
from fastdims.inference.story import Story, each_or_error
from fastdims.io.files import json_line, write_bytes
from fastdims.io.images import to_image
from fastdims.io.outputs import check_file
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import progress
from fastdims.settings import FrameSettings
from fastdims.summarizer.pipeline import MAX_COVERS, Summarizer
from fastdims.summarizer.result import Result
from fastdims.text.phrases import HEADLINE_WORDS
from fastdims.training import baselines
from fastdims.training.evaluation import Scores, cover_baselines, holds_predictions, summary_scores
from fastdims.training.metrics import ranking, rouge_words
from fastdims.video import read_frames

SYSTEM = "Untrained"

_WINDOW = 16  # rows whose candidates are on the disk at once


class _Scored(NamedTuple):
    """What is kept of one row."""

    prediction: dict[str, Any]
    summaries: dict[str, np.ndarray]
    """The `SUMMARY_METRICS` of each system."""
    candidates: int
    label: int
    """The true cover's index, or -1."""
    cover: np.ndarray | None
    """`COVER_METRICS`."""
    is_unmatched: bool


def has_headlines(data: Path, columns: Mapping[str, str] | None = None) -> bool:
    """Tells whether a manifest's titles are headlines, and not longer summaries.

    Args:
        data: A manifest or a prepared folder.
        columns: The manifest's names for fields.

    Returns:
        Whether the median of the first 200 has at most 20 words.

    Example:
        >>> Summarizer.untrained(headline=has_headlines(Path("test.jsonl")))
    """
    rows = (row for row in islice(read_source(data, columns), 200) if isinstance(row, Row))
    lengths = [len(rouge_words(row.title)) for row in rows if row.title]
    return bool(lengths) and statistics.median(lengths) <= HEADLINE_WORDS


def evaluate_summarizer(
    summarizer: Summarizer,
    data: Path | str,
    *,
    frames: FrameSettings | None = None,
    predictions: Path | str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Scores a summarizer's summaries and covers, beside the baselines.

    A row's candidates are those that a trained model would rank: its `frames`, or some frames of its video.
    Their rank is their order as covers, so the rules on blurred and blank frames count.

    Args:
        summarizer: With no writer, only covers are scored and rows need no title.
        data: A manifest or a prepared folder.
        frames: Which frames of a video are the candidates, and the backbone that matches a `cover` image with
            them. By default those of the prepared folder, or else ten even ones.
        predictions: A JSON Lines file for each row's result. Only an earlier such file is replaced.
        columns: The manifest's names for fields, as in `{"content": "story"}`.
        device: Where `cover` images are matched with the candidates.

    Returns:
        What `fastdims.training.evaluation.evaluate` does, with the system `Untrained` in place of `DIMS`.

    Example:
        >>> evaluate_summarizer(Summarizer.untrained(headline=True), "test.jsonl")["systems"]["Untrained"]
    """
    data = Path(data)
    if predictions:
        check_file(Path(predictions), [data], is_own=holds_predictions)

    def my_share() -> Iterator[Row | BadRow]:
        rows = read_source(data, columns, need_title=summarizer.writer is not None)
        return islice(rows, distributed.rank(), None, distributed.world_size())

    frames = frames or (Prepared.open(data).frames if is_prepared(data) else None) or FrameSettings()
    run, rows = _Run(summarizer, frames, pick_device(device)), my_share()
    with progress("Evaluating", sum(1 for _ in my_share())) as advance:
        while window := list(islice(rows, _WINDOW)):
            run.bad += [row for row in window if isinstance(row, BadRow)]
            run.score([row for row in window if isinstance(row, Row)])
            advance(len(window))
    parts = distributed.gather((run.scored, run.bad))
    by_number = {number: row for own, _ in parts for number, row in own.items()}
    scored, bad = [by_number[n] for n in sorted(by_number)], [row for _, own in parts for row in own]
    report(data, bad, usable=len(scored))
    if not any(row.summaries or row.cover is not None for row in scored):
        raise InputError(f"{data}: there is no writer to score, and no row has a cover")
    if predictions and distributed.rank() == 0:
        write_bytes(predictions, "".join(json_line(row.prediction) for row in scored).encode())
    return _report(scored, skipped=len(bad))


@dataclass
class _Run:
    summarizer: Summarizer
    frames: FrameSettings
    device: torch.device
    scored: dict[int, _Scored] = field(default_factory=dict)
    """By the row's number."""
    bad: list[BadRow] = field(default_factory=list)

    def score(self, rows: list[Row]) -> None:
        with tempfile.TemporaryDirectory(prefix="fastdims-") as folder:
            prepared = each_or_error(lambda row: self._story(row, Path(folder)), rows)
            results = self.summarizer.each([s for s in prepared if isinstance(s, Story)], covers=MAX_COVERS)
            for row, story in zip(rows, prepared, strict=True):
                try:
                    self.scored[row.number] = self._scored(require(story).row, require(next(results)))
                except InputError as error:
                    self.bad.append(BadRow(row.number, row.id, str(error)))

    @cached_property
    def _encoder(self) -> FrameEncoder:
        return FrameEncoder(self.frames, BackboneDescription.of(self.frames.backbone), self.device)

    def _story(self, row: Row, folder: Path) -> Story:
        """The row with its candidates as image files and its cover as their index, or else with neither."""
        if self.summarizer.writer and not row.title:
            raise InputError("it has no title")
        if row.features:  # only a model that was trained on them can rank them
            row = row._replace(features="", cover="", cover_index=-1)
        self.summarizer.listen(story := Story(row))
        label, images = row.cover_index, list(row.frames)
        if label < 0 and row.cover:
            label = self._encoder.label(row)
        if label >= 0 and row.video:
            for index, frame in enumerate(read_frames(row.video, sampler_of(self.frames)).data):
                images.append(str(folder / f"{row.number}-{index}.bmp"))
                to_image(frame).save(images[-1])
        if label >= len(images):
            raise InputError(f"cover_index is {label}, but its {len(images)} candidates count from 0")
        story.row = row._replace(video="", frames=images if label >= 0 else (), cover_index=label)
        return story

    def _scored(self, row: Row, result: Result) -> _Scored:
        prediction, summaries, cover = dict[str, Any](id=row.id), {}, None
        if self.summarizer.writer:
            prediction |= {"summary": result.summary, "reference": row.title}
            written = {SYSTEM: result.summary} | {
                name: extract(result.article) if result.article else ""
                for name, extract in baselines.EXTRACTS.items()
            }
            scores = summary_scores([row.title] * len(written), list(written.values()))
            summaries = dict(zip(written, scores, strict=True))
        if row.frames:
            order = np.zeros(len(row.frames))  # those that would never be a cover tie for the last rank
            order[[chosen.index for chosen in result.covers]] = np.arange(len(result.covers), 0, -1)
            prediction |= {"cover_index": int(order.argmax()), "cover_scores": order.tolist()}
            [cover] = ranking(order[None], np.array([row.cover_index]))
        return _Scored(
            prediction=prediction,
            summaries=summaries,
            candidates=len(row.frames),
            label=row.cover_index,
            cover=cover,
            is_unmatched=bool(row.cover) and row.cover_index < 0,
        )


def _report(scored: list[_Scored], skipped: int) -> dict[str, Any]:
    systems = {
        name: Scores(np.stack([row.summaries[name] for row in scored])) for name in scored[0].summaries
    }
    labelled = [row for row in scored if row.cover is not None]
    counts = np.array([row.candidates for row in labelled] or [0])
    if labelled:
        systems.setdefault(SYSTEM, Scores()).cover = np.array([row.cover for row in labelled])
        systems |= cover_baselines(counts, np.array([row.label for row in labelled]))
    return {
        "rows": len(scored),
        "skipped": skipped,
        "cover_rows": len(labelled),
        "unmatched_covers": sum(row.is_unmatched for row in scored),
        "fewest_candidates": int(counts.min()),
        "most_candidates": int(counts.max()),
        "systems": {name: scores.with_intervals() for name, scores in systems.items()},
    }
