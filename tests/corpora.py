"""Tiny corpora and models, made once a process. Importing this keeps the cache out of the home folder."""

import contextlib
import io
import json
import os
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fastdims.cli import main
from fastdims.demo.corpus import make_corpus
from fastdims.training.loop import train

_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)
os.environ["FASTDIMS_CACHE"] = str(SCRATCH / "cache")

TINY = {
    "embedding_size": 8,
    "hidden_size": 8,
    "attention_heads": 2,
    "batch_size": 8,
    "max_length": 8,
    "epochs": 2,
    "min_count": 2,
    "learning_rate": 0.002,
    "weight_decay": 0,
}
PIXELS = {"backbone": "pixels", "height": 16, "width": 16}


def fastdims(*arguments):
    """Runs a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            return SimpleNamespace(code=exit.code, out=out.getvalue(), err=err.getvalue())


def as_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def text_rows(count, seed=0):
    random = np.random.default_rng(seed)
    words = [f"w{number}" for number in range(20)]
    articles = [random.choice(words, random.integers(4, 12)).tolist() for _ in range(count)]
    return [{"id": f"r{n}", "content": " ".join(a), "title": " ".join(a[:2])} for n, a in enumerate(articles)]


def feature_rows(folder, count, seed=0):
    """With 3 to 6 frames of 4 features."""
    random, rows = np.random.default_rng(seed), text_rows(count, seed)
    for row in rows:
        frames = int(random.integers(3, 7))
        row |= {"features": f"{seed}-{row['id']}.npy", "cover_index": int(random.integers(frames))}
        np.save(folder / row["features"], random.normal(size=(frames, 4)).astype(np.float16))
    return rows


@cache
def videos():
    """A folder with train.jsonl and test.jsonl."""
    make_corpus(SCRATCH / "videos", {"train": 16, "test": 5})
    return SCRATCH / "videos"


def video_rows(split="test"):
    rows = read_rows(videos() / f"{split}.jsonl")
    return [row | {field: str(videos() / row[field]) for field in ("video", "cover")} for row in rows]


@cache
def video_model():
    train(videos() / "train.jsonl", videos() / "test.jsonl", SCRATCH / "video-model", TINY | PIXELS)
    return SCRATCH / "video-model"


@cache
def text_model():
    train(write_rows(SCRATCH / "text.jsonl", text_rows(40)), None, SCRATCH / "text-model", TINY)
    return SCRATCH / "text-model"


def save_timm_backbone(folder, **model_args):
    """A small ResNet with random weights, under the name by which timm loads a folder."""
    import timm

    network = timm.create_model("test_resnet", **model_args)
    timm.models.save_for_hf(network, folder, model_args=model_args, safe_serialization=True)
    return f"local-dir:{folder}"
