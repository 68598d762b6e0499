"""The whole job in miniature: make a corpus, train on it, and summarise videos that the model never saw."""

import json
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from fastdims.demo.corpus import FRAMES_PER_SHOT, SPLITS, make_corpus
from fastdims.io.config import read_changes
from fastdims.io.outputs import Outputs
from fastdims.summarizer import Summarizer
from fastdims.summarizer.result import Result, result_outputs
from fastdims.training.loop import train

_COVERS = 3

SETTINGS = """\
[frames]
backbone = "pixels"
height = 72
width = 128

[text]
min_count = 10  # names are rarer, so the model must copy them

[model]
embedding_size = 64
hidden_size = 64
co_attention = "none"  # the paper's form, which carries the place to the decoder sooner
dropout = 0.1
word_dropout = 0.0
coverage_weight = 0.0

[training]
epochs = 10
batch_size = 16
learning_rate = 0.002
weight_decay = 0.0
"""


class Shown(NamedTuple):
    """The result for one unseen video, and the share of all `tested` that got each part right."""

    result: Result
    video: Path
    page: Path
    tested: int
    accuracy: dict[str, float]


def run(
    out: Path, device: str | None = None, overwrite: bool = False, splits: dict[str, int] = SPLITS
) -> Shown:
    """Makes `corpus/`, `model/` and `result/` in `out`. A corpus or a model that is there is used again."""
    corpus, model, shown_in = out / "corpus", out / "model", out / "result"
    result_outputs(shown_in, inputs=(), covers=_COVERS)  # refused before the training
    make_corpus(corpus, splits)
    if not (config := corpus / "settings.toml").exists():
        _write(config, SETTINGS)
    train(
        corpus / "train.jsonl",
        corpus / "valid.jsonl",
        model,
        read_changes(config),
        device=device,
        overwrite=overwrite,
        keep_finished=True,
    )

    summarizer = Summarizer.from_pretrained(model, device)
    rows = [json.loads(line) for line in (corpus / "test.jsonl").read_bytes().splitlines()]
    videos = [corpus / row["video"] for row in rows]
    results = summarizer([row["content"] for row in rows], videos)
    pairs = [(row["answers"], result) for row, result in zip(rows, results, strict=True)]
    accuracy = {
        "the name, copied from the article": mean(a["name"] in r.summary.split() for a, r in pairs),
        "the place, which only the video shows": mean(a["place"] in r.summary.split() for a, r in pairs),
        "the cover, of ten shots": mean(r.covers[0].index // FRAMES_PER_SHOT == a["shot"] for a, r in pairs),
    }
    shown = summarizer(rows[0]["content"], videos[0], covers=_COVERS, explain=True)
    _write(shown_in / "article.txt", rows[0]["content"])
    return Shown(shown, videos[0], page=shown.save(shown_in), tested=len(rows), accuracy=accuracy)


def _write(path: Path, text: str) -> None:
    if not (path.is_file() and path.read_bytes() == text.encode()):
        with Outputs(path.parent, "demo") as outputs:
            outputs.write_bytes(path.name, text.encode())
