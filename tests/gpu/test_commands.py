"""Every command runs on the GPU. The two tests of training also pass on a stand-in with no values."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from fastdims.training.checkpoints import Checkpoints
from tests.concepts.conftest import corpus, subtitled  # noqa: F401
from tests.corpora import PIXELS, TINY, as_options, fastdims, save_timm_backbone, video_rows, videos
from tests.pretrained.conftest import bart, siglip  # noqa: F401
from tests.pretrained.tiny import prose

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-format-1"
pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _an_unseen_card(tmp_path, monkeypatch):
    """In place of the shared fixture: whether the checks run is left to the environment."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "article.txt").write_text(prose(30))


def run(*arguments):
    done = fastdims(*arguments, "--device=cuda")
    assert done.code == 0 and "is not used" not in done.err, done.err
    return done


def test_training_resuming_evaluating_and_summarizing(monkeypatch):
    options, test = as_options(TINY | PIXELS), videos() / "test.jsonl"
    run("prepare", videos() / "train.jsonl", "--out=prepared", *options)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "finish", Mock(side_effect=OSError("the disk is full")))
        assert fastdims("train", "prepared", "--valid", test, "--out=model", *options).code == 1
    assert "Resuming" in run("train", "prepared", "--valid", test, "--out=model", *options).err
    assert json.loads(run("evaluate", "model", test, "--json").out)["rows"] == 5
    shown = run(
        "summarize",
        video_rows()[0]["video"],
        "--article=article.txt",
        "--model=model",
        "--json",
    )
    assert len(json.loads(shown.out)["covers"]) == 1


def test_training_the_backbone(tmp_path):
    backbone = {
        "backbone": save_timm_backbone(tmp_path / "resnet"),
        "height": 32,
        "width": 32,
        "train_backbone": True,
    }
    run("train", videos() / "train.jsonl", "--out=model", *as_options(TINY | backbone))
    assert (tmp_path / "model/backbone.safetensors").exists()


def test_the_page_shows_the_cpus_summary(tmp_path):
    command = ["summarize", video_rows()[0]["video"], "--article=article.txt", "--model", FIXTURE, "--json"]
    expected = json.loads(fastdims(*command, "--device=cpu").out)
    actual = json.loads(run(*command, "--out=result").out)
    assert actual["summary"] == expected["summary"]
    # This small model's frames nearly tie, so bf16 may take another one of the same score.
    assert actual["covers"][0]["score"] == pytest.approx(expected["covers"][0]["score"], rel=2**-8)
    assert (tmp_path / "result/summary.html").exists()


def test_summarize_with_pretrained_models(bart, siglip, subtitled):  # noqa: F811
    models = ["--summarizer", bart, "--image-text-model", siglip]
    shown = run("summarize", subtitled, "--article=article.txt", *models, "--json")
    assert len(json.loads(shown.out)["covers"]) == 1


def test_concepts(corpus, bart, siglip, subtitled):  # noqa: F811
    data = [corpus / "annotations.json", "--videos", corpus / "videos"]
    run(
        "concepts",
        "train",
        *data,
        "--out=model",
        "--image-text-model",
        siglip,
        "--epochs=1",
        "--fine-tune",
        bart,
    )
    assert json.loads(run("concepts", "evaluate", "model", *data, "--json").out)["concepts"]["segments"] == 6
    assert json.loads(run("concepts", "summarize", subtitled, "--model=model", "--json").out)["segments"]
