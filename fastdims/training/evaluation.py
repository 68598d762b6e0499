"""A model's ROUGE and cover ranking on a corpus, beside the baselines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastdims.data.dataset import Dataset
from fastdims.data.manifest import Row
from fastdims.data.prepare import Recipe, load, require_frames
from fastdims.errors import InputError
from fastdims.io.files import json_line, write_bytes
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import log, progress
from fastdims.store.folder import LoadedModel, ModelFolder
from fastdims.text.words import Article
from fastdims.training import baselines
from fastdims.training.checkpoints import kept_checkpoints
from fastdims.training.metrics import RECALL_AT, ROUGE_TYPES, bootstrap_interval, ranking, rouge

SUMMARY_METRICS = [f"{level}_{kind}" for level in ("word", "character") for kind in ROUGE_TYPES]
COVER_METRICS = ["map", *(f"recall@{k}" for k in RECALL_AT)]
_WINDOW = 4096  # rows whose text is in memory at once


@dataclass
class Scores:
    """Of each row, in the order of the data."""

    summary: np.ndarray | None = None
    """[rows, SUMMARY_METRICS]: F1 times 100."""
    cover: np.ndarray | None = None
    """[rows with a known cover, COVER_METRICS]."""
    predictions: Sequence[dict[str, Any]] = ()

    def means(self) -> dict[str, float]:
        return {
            n: float(mean)
            for names, table in self._tables()
            for n, mean in zip(names, table.mean(0), strict=True)
        }

    def with_intervals(self) -> dict[str, dict[str, float]]:
        return {
            name: {"mean": float(mean), "low": float(low), "high": float(high)}
            for names, table in self._tables()
            for name, mean, low, high in zip(names, table.mean(0), *bootstrap_interval(table), strict=True)
        }

    def _tables(self) -> list[tuple[list[str], np.ndarray]]:
        tables = (SUMMARY_METRICS, self.summary), (COVER_METRICS, self.cover)
        return [(names, table) for names, table in tables if table is not None]


def evaluate(
    model: Path | str,
    data: Path | str,
    settings: Mapping[str, Any] | None = None,
    *,
    checkpoints: bool = False,
    predictions: Path | str | None = None,
    with_baselines: bool = True,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Means and 95% intervals of each system. `checkpoints` averages the scores of the kept epochs."""
    folder, chosen = ModelFolder.open(model).for_inference(settings or {}), pick_device(device)
    if predictions and Path(predictions).resolve() == Path(data).resolve():
        raise InputError(f"{predictions}: the predictions would replace the data")
    files = kept_checkpoints(folder.path) if checkpoints else [None]
    config, first = folder.settings.model, folder.weights(files[0])
    frames = folder.settings.frames if config.sees_video else None
    prepared = load(Path(data), Recipe(frames, config.summary, columns or {}, device, folder.saved_backbone))
    if frames:
        require_frames(prepared, frames, config.frame_feature_size)
        if not prepared.frames:
            log.warning(f"{data}: the model was trained with video, and these rows have none")
    dataset = Dataset(prepared, folder.vocabulary, folder.settings, chosen)
    rows = np.arange(len(dataset))

    loaded = LoadedModel(folder, first, chosen)
    runs = [score_model(loaded, folder, dataset, rows)]
    for file in files[1:]:
        loaded.load(folder.weights(file))
        runs.append(score_model(loaded, folder, dataset, rows))
    if runs[0].summary is None and runs[0].cover is None:
        raise InputError(f"{data}: the model only chooses covers, and no row has one")
    if predictions and distributed.rank() == 0:
        write_bytes(predictions, "".join(map(json_line, runs[0].predictions)).encode())
    tables = {name: [getattr(run, name) for run in runs] for name in ("summary", "cover")}
    averaged = {name: np.mean(own, axis=0) for name, own in tables.items() if own[0] is not None}
    systems = {"DIMS": replace(runs[0], **averaged)}

    known = dataset.cover >= 0
    if with_baselines and config.summary:
        systems["Lead"] = _score_extract(baselines.lead, dataset, rows)
        systems["TextRank"] = _score_extract(baselines.text_rank, dataset, rows)
    if with_baselines and runs[0].cover is not None:
        counts, covers = dataset.frame_count[known], dataset.cover[known]
        systems["Chance"] = Scores(cover=ranking(baselines.chance(counts), covers))
        systems["Best position"] = Scores(cover=ranking(baselines.best_position(counts, covers), covers))
    return {
        "rows": len(rows),
        "skipped": prepared.skipped,
        "cover_rows": 0 if runs[0].cover is None else int(known.sum()),
        "most_candidates": int(dataset.frame_count.max()),
        "cover_similarity": prepared.cover_similarity,
        "checkpoints": len(files),
        "systems": {name: scores.with_intervals() for name, scores in systems.items()},
    }


def score_model(model: LoadedModel, folder: ModelFolder, dataset: Dataset, rows: np.ndarray) -> Scores:
    """`rows` ascend. Each process predicts its share, and all get the whole result."""
    summary: dict[int, np.ndarray] = {}
    predictions, cover = {}, {}
    for window, advance in _my_share(dataset, rows, "Evaluating"):
        for batch in dataset.by_length(np.array(list(window)), model.batch_size):
            tokens, _, cover_scores = model(dataset.batch(batch))
            for place, number in enumerate(batch.tolist()):
                predictions[number] = own = dict[str, Any](id=window[number].id)
                if tokens is not None:
                    article = Article(window[number].content, folder.settings.text.source_length)
                    words = folder.vocabulary.decode(tokens[place, 0].tolist(), article.words)
                    own |= {"summary": "".join(article.spell(words)), "reference": window[number].title}
                if cover_scores is not None and (count := dataset.frame_count[number]):
                    scores = cover_scores[place, :count].float().numpy()
                    own |= {"cover_index": int(scores.argmax()), "cover_scores": scores.tolist()}
                    if dataset.cover[number] >= 0:
                        cover[number] = ranking(scores[None], dataset.cover[number, None])[0]
            advance(len(batch))
        if folder.settings.model.summary:
            summary |= _rouge(window, [predictions[number]["summary"] for number in window])
    return Scores(_table(summary), _table(cover), _joined(predictions))


def _score_extract(extract: Callable[[str], str], dataset: Dataset, rows: np.ndarray) -> Scores:
    scores: dict[int, np.ndarray] = {}
    for window, advance in _my_share(dataset, rows, "Scoring baselines"):
        scores |= _rouge(window, [extract(row.content) for row in window.values()])
        advance(len(window))
    return Scores(_table(scores))


def _my_share(dataset: Dataset, rows: np.ndarray, doing: str) -> Iterator[tuple[dict[int, Row], Callable]]:
    mine = set(rows[distributed.rank() :: distributed.world_size()].tolist())
    numbered = ((number, row) for number, row in enumerate(dataset.prepared.rows()) if number in mine)
    with progress(doing, len(mine)) as advance:
        while window := dict(islice(numbered, _WINDOW)):
            yield window, advance


def _rouge(window: dict[int, Row], summaries: list[str]) -> dict[int, np.ndarray]:
    titles = [row.title for row in window.values()]
    f1 = np.hstack([rouge(titles, summaries, "word")[..., 2], rouge(titles, summaries, "character")[..., 2]])
    return dict(zip(window, 100 * f1, strict=True))


def _joined(by_row: dict[int, Any]) -> list[Any]:
    everyone = {number: value for part in distributed.gather(by_row) for number, value in part.items()}
    return [everyone[number] for number in sorted(everyone)]


def _table(by_row: dict[int, np.ndarray]) -> np.ndarray | None:
    return np.stack(joined) if (joined := _joined(by_row)) else None
