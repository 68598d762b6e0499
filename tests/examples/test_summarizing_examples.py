import runpy
import sys
from pathlib import Path

import pytest

from fastdims import Summarizer
from tests.corpora import text_model, video_rows
from tests.pretrained.tiny import prose

EXAMPLES = Path(__file__).parents[2] / "examples"
ARTICLE = prose(8)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("article.txt").write_text(ARTICLE)

    def run(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_summarize(run, bart, siglip):
    summary, *covers, page = run("summarize.py", "article.txt", video_rows()[0]["video"], "out", bart, siglip)
    assert summary == Summarizer.untrained(bart)(ARTICLE).summary
    assert [Path(line.split(":")[0]).is_file() for line in covers] == [True] * 3
    assert summary in Path(page).read_text("utf-8")


def test_mix_writer_and_covers(run, siglip):
    lines = run("mix_writer_and_covers.py", text_model(), "article.txt", video_rows()[0]["video"], siglip)
    summaries = [line.partition(". ")[2] for line in lines]
    assert summaries == [Summarizer.from_pretrained(text_model())(ARTICLE).summary, prose(1), ""]
