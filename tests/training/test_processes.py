"""Two gloo processes under torchrun, against one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.corpora import TINY, as_options, fastdims, feature_rows, read_rows, write_rows

WORKER = """
import contextlib, json, os, sys
from fastdims.cli import main
from fastdims.data import frame_shards, prepare
from fastdims.runtime.distributed import process_group

prepare.SHARD_ROWS, write = 4, frame_shards.FrameEncoder.write

def write_and_tell(encoder, path, *arguments):
    with open(f"shards-{os.environ['RANK']}.txt", "a") as file:
        print(path, file=file)
    write(encoder, path, *arguments)

frame_shards.FrameEncoder.write = write_and_tell
with process_group("cpu"):
    for command in json.loads(sys.argv[1]):
        try:
            main(command)
        except SystemExit as exit:
            assert not exit.code
"""


def commands(folder, name):
    # 33 rows leave a last batch of one, so the second process steps on padding. Adagrad, unlike Adam, does
    # not turn the rounding in a gradient near zero into a whole step.
    settings = as_options(
        TINY | {"dropout": 0, "word_dropout": 0, "optimizer": "adagrad", "learning_rate": 0.1}
    )
    data, own, shared = folder / "rows.jsonl", folder / name, folder / "one"
    train = ["train", own / "prepared", "--valid", own / "prepared", "--out", own / "model", *settings]
    lines = [
        ["prepare", data, "--out", own / "prepared"],
        [*train, "--epochs=1"],
        [*train, "--overwrite"],
        [
            "evaluate",
            shared / "model",
            own / "prepared",
            "--json",
            "--predictions",
            own / "predictions.jsonl",
        ],
        ["summarize", "--batch", own / "prepared", "--model", shared / "model", "--out", own],
    ]
    return [[*map(str, line), "--device=cpu"] for line in lines]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    write_rows(folder / "rows.jsonl", feature_rows(folder, 33))
    (folder / "one.txt").write_text("".join(fastdims(*command).out for command in commands(folder, "one")))
    (folder / "worker.py").write_text(WORKER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launch += ["--nproc-per-node=2", "worker.py", json.dumps(commands(folder, "two"))]
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(launch, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (folder / "two.txt").write_text(done.stdout)
    return folder


def test_each_shard_is_prepared_by_one_process(folder):
    first, second = ((folder / f"shards-{rank}.txt").read_text().splitlines() for rank in (0, 1))
    assert sorted(first + second) == sorted(map(str, (folder / "two/prepared/shards").glob("frames-*")))


def test_the_updates_are_those_of_the_joined_batch(folder):
    one, two = (
        load_file(folder / name / "model/checkpoints/epoch-002.safetensors") for name in ("one", "two")
    )
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)


def test_every_row_is_scored_once(folder):
    texts = [(folder / f"{name}.txt").read_text() for name in ("one", "two")]
    one, two = (json.loads(text[text.index("{") : text.rindex("}") + 1]) for text in texts)
    assert two == one and two["rows"] == 33
    for file in ("predictions.jsonl", "summaries.jsonl"):
        one, two = (
            [(r["id"], r["summary"]) for r in read_rows(folder / name / file)] for name in ("one", "two")
        )
        assert two == one and len(two) == 33
    journals = [(folder / f"two/journal/{rank}.jsonl").read_text().strip().splitlines() for rank in (0, 1)]
    assert list(map(len, journals)) == [17, 16]
