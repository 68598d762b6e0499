"""The Python of docs/copy-head.md runs."""

import re
from pathlib import Path

from tests.pretrained.tiny import save_bart

PAGE = Path(__file__).parents[2] / "docs" / "copy-head.md"


def test_the_first_example_trains_saves_and_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(code.replace("facebook/bart-base", save_bart("bart")), names := {})
    again = names["model"].generate(names["batch"].input_ids, num_beams=4, max_length=16)
    assert again.tolist() == names["tokens"].tolist()
