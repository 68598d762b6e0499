import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from fastdims import demo
from tests.corpora import TINY, as_options, fastdims, text_rows, video_model, video_rows, write_rows


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "article.txt").write_text(video_rows()[0]["content"])
    shutil.copy(video_rows()[0]["video"], "clip.mp4")
    return shutil.copytree(video_model(), tmp_path / "model").parent


SUMMARIZE = "summarize clip.mp4 --article article.txt --model model"


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fastdims", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "summarize" in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "av", "rich"}


def test_summarize_prints_json_and_writes_the_cover(here):
    result = json.loads(fastdims(*SUMMARIZE.split(), "--json").out)
    (cover,) = result["covers"]
    assert result.keys() == {"summary", "covers"} and cover.keys() == {"path", "index", "seconds", "score"}
    assert cover["path"] == f"clip-frame-{cover['index']}.jpg" and Image.open(cover["path"]).size == (
        256,
        144,
    )
    assert fastdims(*SUMMARIZE.split(), "--out", "out").out.startswith(result["summary"] + "\n")
    assert {file.name for file in (here / "out").glob("[!.]*")} == {
        "cover-1.jpg",
        "summary.html",
        "summary.json",
    }


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("article.txt", b" \n", "article.txt: the article is empty"),
        ("article.txt", None, "article.txt: no such file"),
        ("clip.mp4", None, "clip.mp4: no such file"),
        ("clip.mp4", b"not a video", "clip.mp4"),
        ("model/config.json", None, "not a model folder"),
        ("model/config.json", b"{", "config.json: damaged"),
        ("model/config.json", b'{"format_version": 1}', "config.json: damaged"),
        ("model/config.json", b'{"format_version": 99}', "format 99 is newer"),
        ("model/vocabulary.json", b'["a"]', "vocabulary.json: 1 words"),
        ("model/model.safetensors", b"cut", "model.safetensors: damaged"),
        ("model/model.safetensors", None, "model.safetensors: no such file"),
    ],
)
def test_a_bad_file_gives_one_line(here, file, content, cause):
    (here / file).unlink() if content is None else (here / file).write_bytes(content)
    done = fastdims(*SUMMARIZE.split())
    assert (done.code, done.out, done.err.count("\n")) == (1, "", 1)
    assert cause in done.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("summarize", "--article FILE"),
        ("summarize --article article.txt --model nowhere", "no such model folder"),
        (f"{SUMMARIZE} --device tpu", "the device must be"),
        (f"{SUMMARIZE} --out article.txt", "article.txt"),
        (f"{SUMMARIZE} --covers many", "--covers"),
        ("train article.txt", "--out"),
        ("train article.txt --out new", "no column is called content"),
        ("train article.txt --out model", "--overwrite"),
        ("train article.txt --out new --set epoch=3", "did you mean epochs"),
        ("train article.txt --out new --set epochs=2.5", "whole number"),
        ("train article.txt --out new --set dropout=2", "dropout must be"),
        ("train article.txt --out new --preset best", "default or paper"),
        ("train article.txt --out new --config article.txt", "not valid TOML"),
        ("evaluate model model", "not a manifest"),
    ],
)
def test_a_bad_command_gives_one_line(here, command, cause):
    done = fastdims(*command.split())
    assert done.code and done.err.count("\n") == 1
    assert cause in done.err


def test_settings_come_from_the_preset_then_the_file_then_the_options(tmp_path):
    (tmp_path / "a.toml").write_text(
        "seed = 5\n[text]\nsource_length = 6\n[model]\nhidden_size = 64\n", "utf-16"
    )
    data, options = write_rows(tmp_path / "rows.jsonl", text_rows(9)), as_options(TINY | {"min_length": 2})
    done = fastdims(
        "train",
        data,
        "--out",
        tmp_path,
        "--preset=paper",
        "--config",
        tmp_path / "a.toml",
        *options,
        "--epochs=1",
    )
    assert "of 9 articles are longer than the 6 words" in done.err
    config = json.loads((tmp_path / "config.json").read_text())
    assert [config["training"][name] for name in ("optimizer", "seed", "epochs")] == ["adagrad", 5, 1]
    assert config["model"]["hidden_size"] == 8


def test_doctor():
    done = fastdims("doctor", "--device=cpu")
    assert done.code == 0 and torch.__version__.split("+")[0] in done.out and "video" in done.out


def test_the_demo_learns_all_three_parts(tmp_path, monkeypatch):
    monkeypatch.setitem(demo.SPLITS, "valid", 20)
    monkeypatch.setitem(demo.SPLITS, "test", 40)
    done = fastdims("demo", tmp_path)
    assert done.code == 0 and "generated" in done.out and (tmp_path / "result/summary.html").exists()
    shares = [int(line.split("%")[0]) for line in done.out.splitlines() if "unseen" in line]
    assert len(shares) == 3 and min(shares) >= 90
