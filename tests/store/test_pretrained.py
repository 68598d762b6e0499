"""`from_pretrained` and `save_pretrained`, for DIMS and for subclasses."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fastdims import DIMS, DIMSConfig, InputError, Summarizer
from fastdims.model import dims
from fastdims.training import run
from fastdims.training.dataset import ManifestDataset
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train
from tests.corpora import (
    TINY,
    fastdims,
    save_timm_backbone,
    text_model,
    text_rows,
    video_model,
    video_rows,
    videos,
    write_rows,
)
from tests.pretrained.conftest import siglip  # noqa: F401
from tests.pretrained.tiny import prose

SMALL = {"vocab_size": 20, "embedding_size": 8, "hidden_size": 8}
PICTURES = {"height": 32, "width": 32, "count": 3, "epochs": 1}


class Normed(DIMS):
    """Has weights, and buffers that change in training, of its own."""

    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.BatchNorm1d(2 * config.hidden_size)

    def encode(self, batch):
        encoding = super().encode(batch)
        return encoding._replace(article=self.norm(encoding.article))


class Weighted(DIMS):
    same_architecture = True

    def forward(self, batch):
        losses = super().forward(batch)
        return losses._replace(summary=2 * losses.summary)


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", text_rows(32))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_saved_copy_scores_as_the_trained_folder_does(tmp_path):
    state = torch.get_rng_state()
    trained, test = video_model(), videos() / "test.jsonl"
    torch.set_rng_state(state)
    model = DIMS.from_pretrained(trained)
    assert torch.equal(torch.get_rng_state(), state) and not model.training
    assert isinstance(model, dims.DIMS)
    model.save_pretrained(tmp_path)
    assert evaluate(tmp_path, test, with_baselines=False) == evaluate(trained, test, with_baselines=False)


def test_a_model_from_a_config_alone_loads_again_but_reads_no_text(tmp_path):
    model = DIMS(config := DIMSConfig(**SMALL, frame_feature_size=4))
    model.bfloat16().save_pretrained(tmp_path)
    loaded = DIMS.from_pretrained(tmp_path)
    assert_same_weights(loaded, model.float())
    assert loaded.config == config == pickle.loads(pickle.dumps(loaded)).config
    assert {loaded.config} == {config}
    with pytest.raises(InputError, match="no vocabulary"):
        Summarizer.from_pretrained(tmp_path)


def test_saving_replaces_an_earlier_save_but_no_run_and_no_other_file(tmp_path):
    model = DIMS.from_pretrained(text_model())
    for _ in range(2):
        model.decoder.score.data += 1
        model.save_pretrained(tmp_path / "saved")
    assert_same_weights(DIMS.from_pretrained(tmp_path / "saved"), model)

    shutil.copytree(text_model(), tmp_path / "run")
    with pytest.raises(InputError, match="overwrite=True"):
        model.save_pretrained(tmp_path / "run")
    model.save_pretrained(tmp_path / "run", overwrite=True)
    assert not list(tmp_path.glob("run/checkpoints/*.safetensors"))

    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match=r"config\.json"):
        model.save_pretrained(tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_timm_backbone_is_saved_with_the_model_even_if_it_was_trained(tmp_path):
    test = videos() / "test.jsonl"
    settings = TINY | PICTURES | {"backbone": save_timm_backbone(tmp_path / "timm")}
    DIMS.from_dataset(ManifestDataset(test, settings=settings)).save_pretrained(tmp_path / "new")
    train(test, test, tmp_path / "tuned", settings | {"train_backbone": True}, model_class=Normed)
    shutil.rmtree(tmp_path / "timm")
    Normed.from_pretrained(tmp_path / "tuned").save_pretrained(tmp_path / "copy")
    assert evaluate(tmp_path / "new", test, with_baselines=False)["cover_rows"]
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("tuned", "copy")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert {"norm", "backbone"} <= {name.split(".")[0] for name in weights[0]}


def test_a_relative_image_text_backbone_is_found_from_anywhere(tmp_path, monkeypatch, siglip):  # noqa: F811
    shutil.copytree(siglip, tmp_path / "project/encoder")
    monkeypatch.chdir(tmp_path / "project")
    rows = [row | {"content": prose(2)} for row in video_rows()]
    test = write_rows(tmp_path / "test.jsonl", rows)
    train(test, test, "models/first", TINY | PICTURES | {"backbone": "encoder"})
    expected = evaluate("models/first", test, with_baselines=False)

    monkeypatch.chdir(tmp_path)
    shutil.copytree("project/models/first", "elsewhere")
    assert evaluate("elsewhere", test, with_baselines=False) == expected
    Path("project").rename("moved")
    assert evaluate("moved/models/first", test, with_baselines=False) == expected
    assert DIMS.from_pretrained("moved/models/first").folder.backbone.source == str(
        tmp_path / "moved/encoder"
    )


def test_a_subclass_trains_and_its_folder_opens_with_that_class_alone(data, tmp_path):
    epochs = train(data, data, out := tmp_path / "model", TINY | {"epochs": 1}, model_class=Normed)
    model = DIMS.from_pretrained(out)
    assert type(model) is Normed and model.norm.num_batches_tracked == 4
    assert not torch.equal(model.norm.weight, torch.ones(16))
    report = evaluate(out, data, model_class=Normed, with_baselines=False)
    assert report["systems"]["DIMS"]["word_rougeL"]["mean"] == pytest.approx(epochs[0]["word_rougeL"])
    with pytest.raises(InputError, match="Normed"):
        Weighted.from_pretrained(out)

    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"architecture": "__main__.Normed"}))
    assert type(DIMS.from_pretrained(out)) is Normed
    (out / "config.json").write_text(json.dumps(config | {"architecture": "elsewhere.Unknown"}))
    done = fastdims("evaluate", out, data)
    assert done.code and "made by the class elsewhere.Unknown" in done.err


def test_a_subclass_resumes_with_its_buffers_and_no_other_class_does(data, tmp_path, monkeypatch):
    train(data, data, tmp_path / "whole", TINY, model_class=Normed)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):

        def stop_after_an_epoch(self):
            if self.position.epochs:
                raise KeyboardInterrupt

        patched.setattr(run.Run, "_stalled", stop_after_an_epoch)
        train(data, data, tmp_path / "stopped", TINY, model_class=Normed)
    with pytest.raises(InputError, match="unfinished run"):
        train(data, data, tmp_path / "stopped", TINY)
    train(data, data, tmp_path / "stopped", TINY, model_class=Normed)
    last = [load_file(tmp_path / name / "checkpoints/epoch-002.safetensors") for name in ("whole", "stopped")]
    torch.testing.assert_close(*last, rtol=0, atol=0)


def test_a_subclass_starts_from_a_plain_model(caplog):
    model, plain = Normed.from_pretrained(text_model()), DIMS.from_pretrained(text_model())
    assert torch.equal(model.embedding.weight, plain.embedding.weight)
    assert "norm.weight" in caplog.text


def test_a_subclass_that_changes_only_the_training_leaves_a_plain_folder(data, tmp_path):
    frozen = TINY | {"epochs": 1, "learning_rate": 1e-12}
    (weighted,) = train(data, data, tmp_path / "weighted", frozen, model_class=Weighted)
    (plain,) = train(data, data, tmp_path / "plain", frozen)
    assert weighted["loss"] == pytest.approx(2 * plain["loss"])
    assert type(DIMS.from_pretrained(tmp_path / "weighted")) is DIMS


def test_a_class_that_is_no_dims_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="subclass"):
        train(data, data, tmp_path / "model", TINY, model_class=nn.Linear)
