import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fastdims import Summarizer
from tests.corpora import feature_rows, write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train.jsonl", "test.jsonl"]):
        write_rows(tmp_path / name, feature_rows(tmp_path, 24, seed))

    def run(name, epochs):
        monkeypatch.setattr(sys, "argv", [name, "train.jsonl", "test.jsonl", "model", str(epochs)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_own_loop(run):
    first, *_, last = (float(line.split()[-1]) for line in run("own_loop.py", epochs=4))
    assert last < first
    assert Summarizer.from_pretrained("model")("w1 w2 w3 w4").summary.startswith("w")


def test_changed_architecture(run):
    rouge, size = run("changed_architecture.py", epochs=1)
    weights = load_file("model/model.safetensors")
    assert rouge.startswith("ROUGE-L") and "second_layer.weight_hh_l0" in weights
    assert size == f"DeeperDIMS has {sum(weight.numel() for weight in weights.values()):,} weights"
