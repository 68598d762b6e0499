"""The code of docs/model.md runs, from top to bottom."""

import re
from pathlib import Path

import pytest

from tests.corpora import text_rows, write_rows

PAGE = Path(__file__).parents[2] / "docs/model.md"


def test_the_page_runs_as_one_program(tmp_path, monkeypatch):
    for package in ("accelerate", "lightning", "onnxscript", "transformers"):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(tmp_path / name, text_rows(20))
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    assert names["report"]["rows"] == 20 and len(names["tokens"]) == 2
    assert {file.name for file in tmp_path.glob("*.onnx")} == {"encoder.onnx", "step.onnx"}
