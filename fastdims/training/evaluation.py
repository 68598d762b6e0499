"""A model's ROUGE and cover ranking on a corpus, beside the baselines."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastdims.data.dataset import Dataset
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.io.files import json_line, write_bytes
from fastdims.io.outputs import check_file
from fastdims.model.dims import DIMS
from fastdims.runtime import distributed
from fastdims.runtime.device import pick_device
from fastdims.runtime.progress import progress
from fastdims.store.folder import LoadedModel, ModelFolder
from fastdims.store.hub import at_revision
from fastdims.store.layout import WEIGHTS
from fastdims.text.spelling import Article
from fastdims.training import baselines
from fastdims.training.checkpoints import kept_checkpoints
from fastdims.training.metrics import RECALL_AT, ROUGE_TYPES, bootstrap_interval, ranking, rouge
from fastdims.training.plan import prepared_for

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
        """Each figure's mean over the rows."""
        return {
            name: float(mean)
            for names, table in self._tables()
            for name, mean in zip(names, table.mean(0), strict=True)
        }

    def with_intervals(self) -> dict[str, dict[str, float]]:
        """Each figure's `mean`, and the `low` and `high` of its 95% bootstrap interval."""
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
    model_class: type[DIMS] = DIMS,
    revision: str | None = None,
    checkpoints: bool = False,
    predictions: Path | str | None = None,
    with_baselines: bool = True,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Scores a model's summaries and covers, beside the baselines.

    Args:
        model: Its folder or Hub name.
        data: A manifest or a prepared folder.
        settings: Changes to the search and to what the model reads, by the keys of `--set`.
        model_class: A subclass of `DIMS` to run it with. By default the class that it was trained as.
        revision: A branch, tag or commit of a model on the Hub.
        checkpoints: Average the scores of the kept epochs.
        predictions: A JSON Lines file for each row's result. Only an earlier such file is replaced.
        with_baselines: Also score the lead sentence, TextRank, chance and the best position.
        columns: The manifest's names for fields, as in `{"content": "story"}`.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.

    Returns:
        Counts of rows and candidates, and in `systems` the `mean`, `low` and `high` of each system's figures.
        The last two are a 95% interval.

    Example:
        >>> evaluate("model", "test.jsonl")["systems"]["DIMS"]["map"]["mean"]
    """
    trained, chosen = ModelFolder.open(at_revision(model, revision)), pick_device(device)
    folder = trained.for_inference(settings or {})
    if predictions:
        check_file(Path(predictions), [data], is_own=holds_predictions)
    files = kept_checkpoints(folder.path) if checkpoints else [folder.path / WEIGHTS]
    loaded = LoadedModel(folder, folder.weights(files[0]), chosen, model_class)
    prepared = prepared_for(
        folder, Path(data), trained=trained.settings.frames, columns=columns, device=device
    )
    dataset = Dataset(prepared, folder.vocabulary, folder.settings, chosen)
    dataset.warn_of_long_articles()
    rows = np.arange(len(dataset))

    runs = [score_model(loaded, folder, dataset, rows)]
    for file in files[1:]:
        loaded.load(folder.weights(file))
        runs.append(score_model(loaded, folder, dataset, rows))
    best = runs[0]
    if best.summary is None and best.cover is None:
        raise InputError(f"{data}: the model only chooses covers, and no row has one")
    if predictions and distributed.rank() == 0:
        write_bytes(predictions, "".join(map(json_line, best.predictions)).encode())
    systems = {"DIMS": Scores(_mean([run.summary for run in runs]), _mean([run.cover for run in runs]))}

    labelled = (dataset.cover >= 0) & (best.cover is not None)
    counts, covers = dataset.frame_count[labelled], dataset.cover[labelled]
    if with_baselines and folder.settings.model.summary:
        systems |= {name: _score_extract(one, dataset, rows) for name, one in baselines.EXTRACTS.items()}
    if with_baselines and len(covers):
        systems |= cover_baselines(counts, covers)
    candidates = counts if len(covers) else dataset.frame_count
    return {
        "rows": len(rows),
        "skipped": dataset.prepared.skipped,
        "cover_rows": len(covers),
        "unmatched_covers": dataset.prepared.unmatched,
        "fewest_candidates": int(candidates.min()),
        "most_candidates": int(candidates.max()),
        "cover_similarity": dataset.prepared.cover_similarity,
        "checkpoints": len(files),
        "systems": {name: scores.with_intervals() for name, scores in systems.items()},
    }


def score_model(model: LoadedModel, folder: ModelFolder, dataset: Dataset, rows: np.ndarray) -> Scores:
    """Predicts and scores some rows. Each process does its share, and all get the whole result.

    Args:
        model: The weights to score.
        folder: Their settings and vocabulary.
        dataset: The data.
        rows: The numbers of the rows, ascending.

    Returns:
        Each row's figures and prediction.
    """
    summary: dict[int, np.ndarray] = {}
    predictions, cover = {}, {}
    for window, advance in _my_share(dataset, rows, "Evaluating"):
        for batch in dataset.by_length(np.array(list(window)), model.batch_size):
            tokens, _, cover_scores = model(dataset.batch(batch))
            for index, number in enumerate(batch.tolist()):
                row = window[number]
                predictions[number] = predicted = dict[str, Any](id=row.id)
                if tokens is not None:
                    article = Article(row.content, folder.settings.text.source_length)
                    words = folder.vocabulary.decode(tokens[index, 0].tolist(), article.words)
                    predicted |= {"summary": "".join(article.spell(words)), "reference": row.title}
                if cover_scores is not None and (count := dataset.frame_count[number]):
                    scores = cover_scores[index, :count].float().numpy()
                    predicted |= {"cover_index": int(scores.argmax()), "cover_scores": scores.tolist()}
                    if dataset.cover[number] >= 0:
                        cover[number] = ranking(scores[None], dataset.cover[number, None])[0]
            advance(len(batch))
        if folder.settings.model.summary:
            summary |= _rouge(window, [predictions[number]["summary"] for number in window])
    return Scores(_table(summary), _table(cover), _joined(predictions))


def summary_scores(titles: Sequence[str], summaries: Sequence[str]) -> np.ndarray:
    """[pairs, SUMMARY_METRICS]."""
    by_word, by_character = rouge(titles, summaries, "word"), rouge(titles, summaries, "character")
    return 100 * np.hstack([by_word[..., 2], by_character[..., 2]])


def cover_baselines(counts: np.ndarray, covers: np.ndarray) -> dict[str, Scores]:
    """By name, from each labelled row's number of candidates and its true cover."""
    return {
        "Chance": _score_positions(baselines.chance(counts), counts, covers),
        "Best position": _score_positions(baselines.best_position(counts, covers), counts, covers),
    }


def holds_predictions(path: Path) -> bool:
    """Whether each line has just the fields that `score_model` gives, as no manifest's do."""
    of_summary, of_cover = {"id", "summary", "reference"}, {"id", "cover_index", "cover_scores"}
    forms = [of_summary, of_cover, of_summary | of_cover, {"id"}]
    seen = []
    with path.open("rb") as lines, suppress(ValueError, AttributeError):
        seen = [forms.index(set(json.loads(line).keys())) for line in lines]
    return path.stat().st_size == 0 or any(forms[form] != {"id"} for form in seen)


def _mean(tables: list[Any]) -> np.ndarray | None:
    return None if tables[0] is None else np.mean(tables, axis=0)


def _score_positions(by_position: np.ndarray, counts: np.ndarray, covers: np.ndarray) -> Scores:
    """Of a baseline that gives every row the same scores. Rows are not padded to the longest."""
    table = np.empty((len(covers), len(COVER_METRICS)))
    for count in np.unique(counts):
        rows = counts == count
        table[rows] = ranking(np.broadcast_to(by_position[:count], (rows.sum(), count)), covers[rows])
    return Scores(cover=table)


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
    return dict(zip(window, summary_scores(titles, summaries), strict=True))


def _joined(by_row: dict[int, Any]) -> list[Any]:
    everyone = {number: value for part in distributed.gather(by_row) for number, value in part.items()}
    return [everyone[number] for number in sorted(everyone)]


def _table(by_row: dict[int, np.ndarray]) -> np.ndarray | None:
    return np.stack(joined) if (joined := _joined(by_row)) else None
