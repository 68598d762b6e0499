import errno
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fastdims import Summarizer
from fastdims.data.dataset import Dataset
from fastdims.data.manifest import Row
from fastdims.data.prepare import Recipe, load
from fastdims.errors import InputError
from fastdims.inference.story import Story
from fastdims.io.outputs import RECORD, locked
from fastdims.ops import trust
from fastdims.store.folder import ModelFolder
from fastdims.store.models import Diverged, write_model
from fastdims.store.saving import saving_model
from fastdims.training import loop, run
from fastdims.training.evaluation import evaluate
from tests.corpora import (
    PIXELS,
    TINY,
    feature_rows,
    read_rows,
    save_timm_backbone,
    text_model,
    text_rows,
    video_model,
    video_rows,
    write_rows,
)


class Killed(BaseException):
    pass


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "STRETCH", 1)
    return write_rows(tmp_path / "rows.jsonl", feature_rows(tmp_path, 16))


def train(data, out, settings=(), **options):
    return loop.train(
        data, data, out, TINY | {"checkpoint_minutes": 0} | dict(settings), device="cpu", **options
    )


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def killed_copies(out, monkeypatch, job):
    """A copy of the folder just before each file lands is what a kill at that moment would leave."""
    copies, replace = [], Path.replace

    def copy_first(partial, path):
        if out in path.parents and path.name != RECORD:
            copies.append(shutil.copytree(out, out.with_name(f"killed-{len(copies)}")))
        return replace(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        job()
    return copies


def test_a_run_killed_at_any_write_resumes_to_the_same_files(data, tmp_path, monkeypatch):
    out = tmp_path / "model"
    copies = killed_copies(out, monkeypatch, lambda: train(data, out, {"keep": 1}))
    assert len(copies) >= 10
    for copy in copies:
        train(data, copy, {"keep": 1})
        assert files(copy) == files(out), copy.name


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_loses_no_earlier_checkpoint(data, tmp_path, monkeypatch, caplog, fault):
    out, before, write = tmp_path / "model", {}, Path.write_bytes

    def fail_in_the_second_epoch(path, content):
        if (out / "model.safetensors").exists() and ".last." in path.name:
            before.update(files(out))
            write(path, content[:100])
            raise fault
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(Path, "write_bytes", fail_in_the_second_epoch)
        train(data, out)
    assert files(out) == before
    with pytest.raises(InputError, match="unfinished run of other data or settings"):
        train(data, out, {"seed": 1})
    with caplog.at_level("INFO", "fastdims"):
        assert train(data, out, overwrite=True) == train(data, tmp_path / "unbroken")
    assert "at step 1" in caplog.text


def test_a_loss_that_is_not_finite_never_reaches_a_file(data, tmp_path, monkeypatch):
    out, batch = tmp_path / "model", Dataset.batch

    def poisoned(self, rows):
        clean = batch(self, rows)
        return (
            clean._replace(frames=clean.frames * torch.nan) if (out / "model.safetensors").exists() else clean
        )

    monkeypatch.setattr(Dataset, "batch", poisoned)
    with pytest.raises(InputError, match="diverged"):
        train(data, out)
    saved = list(out.rglob("*.safetensors"))
    assert len(saved) == 3
    assert all(tensor.isfinite().all() for file in saved for tensor in load_file(file).values())


def test_a_model_is_never_overwritten_unasked(data, tmp_path):
    train(data, out := tmp_path / "model")
    (out / "notes.txt").write_text("mine")
    before = files(out)
    with pytest.raises(InputError, match="--overwrite"):
        train(data, out, {"seed": 1})
    with pytest.raises(InputError, match="no such file"):
        train(tmp_path / "typo.jsonl", out, overwrite=True)
    assert files(out) == before
    train(data, out, {"seed": 1, "epochs": 1}, overwrite=True)
    assert files(out).keys() == before.keys() - {"checkpoints/epoch-002.safetensors"}
    assert files(out)["model.safetensors"] != before["model.safetensors"]


def test_the_users_logs_and_checkpoints_are_kept(data, tmp_path):
    out = tmp_path / "model"
    own = {"logs/events.out.tfevents.1": b"log", "checkpoints/epoch-final.safetensors": b"weights"}
    for name, content in (own | {"checkpoints/epoch-001.safetensors": b"more"}).items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
    before = files(out)
    with pytest.raises(InputError, match=r"epoch-001\.safetensors is in the way"):
        train(data, out, overwrite=True)
    assert files(out) == before
    (out / "checkpoints/epoch-001.safetensors").unlink()
    for seed in (0, 1):
        train(data, out, {"seed": seed}, overwrite=True)
    assert own.items() <= files(out).items()


def test_a_replacement_that_diverges_leaves_the_old_model(data, tmp_path, monkeypatch):
    train(data, out := tmp_path / "model")
    before, scores = files(out), iter([{"score": 1.0, "valid_loss": 1.0}])

    def diverge_in_the_second_epoch(*_):
        for score in scores:
            return score
        raise Diverged

    monkeypatch.setattr(run.Validation, "__call__", diverge_in_the_second_epoch)
    with pytest.raises(InputError, match="diverged"):
        train(data, out, {"hidden_size": 4}, overwrite=True)
    assert files(out) == before


def test_a_replacement_killed_at_any_write_never_mixes_two_models(data, tmp_path, monkeypatch):
    train(data, out := tmp_path / "model")
    old, changes = files(out), {"hidden_size": 4, "epochs": 1}
    copies = killed_copies(out, monkeypatch, lambda: train(data, out, changes, overwrite=True))
    new = files(out)
    assert len(copies) >= 10 and "checkpoints/epoch-002.safetensors" in old.keys() - new.keys()
    for copy in copies:
        left = files(copy)
        if "config.json" in left:
            model = old if left["config.json"] == old["config.json"] else new
            assert left["model.safetensors"] == model["model.safetensors"]
        train(data, copy, changes, overwrite=True)
        assert files(copy) == new, copy.name


def test_the_two_kinds_of_model_do_not_replace_each_other(data, tmp_path, monkeypatch):
    with saving_model(tmp_path / "concepts", "concepts") as staged:
        write_model(staged, "concepts", {"config": {}}, {"weight": torch.ones(1)})
    for options in ({}, {"keep_finished": True}):
        with pytest.raises(InputError, match="already holds a model"):
            train(data, tmp_path / "concepts", **options)
    monkeypatch.setattr(run.Run, "_epoch", Mock(side_effect=Killed))
    with pytest.raises(Killed):
        train(data, tmp_path / "dims")
    for mode in ("new", "update"):
        with (
            pytest.raises(InputError, match="unfinished run"),
            saving_model(tmp_path / "dims", "concepts", mode),
        ):
            pass


def test_a_resumed_run_repeats_its_kernel_choices(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, trust.pinned({"some kernel": False}), pytest.raises(Killed):
        patch.setattr(run.Checkpoints, "finish", Mock(side_effect=Killed))
        train(data, tmp_path / "model")
    seen, make_step = {}, run.TrainingStep
    monkeypatch.setattr(run, "TrainingStep", lambda *given: seen.update(trust.choices()) or make_step(*given))
    train(data, tmp_path / "model")
    assert seen["some kernel"] is False and "some kernel" not in trust.choices()


def test_a_row_of_very_many_frames_pads_no_other(tmp_path, monkeypatch):
    rows, gather, sizes = feature_rows(tmp_path, 64), Dataset.batch, []
    np.save(tmp_path / rows[5]["features"], np.ones((1000, 4), np.float16))

    def measured(self, numbers):
        batch = gather(self, numbers)
        sizes.append(batch.frames.shape[:2].numel())
        return batch

    monkeypatch.setattr(Dataset, "batch", measured)
    train(
        data := write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "model", {"batch_size": 64, "epochs": 1}
    )
    assert evaluate(tmp_path / "model", data)["cover_rows"] == 64
    assert max(sizes) == 1000


def test_two_jobs_cannot_train_into_one_folder(data, tmp_path):
    with locked(tmp_path / "model", wait=False), pytest.raises(InputError, match="another job"):
        train(data, tmp_path / "model")


def test_early_stopping_and_the_best_five(data, tmp_path, monkeypatch):
    scores = iter([0.1, 0.5, 0.2, 0.9, 0.3, 0.6, 0.4])
    monkeypatch.setattr(run.Validation, "__call__", lambda *_: {"score": next(scores), "valid_loss": 1.0})
    out = tmp_path / "model"
    assert len(train(data, out, {"epochs": 20, "patience": 3, "learning_rate": 0.05})) == 7
    kept = sorted((out / "checkpoints").iterdir())
    assert [file.stem for file in kept] == [f"epoch-00{number}" for number in (2, 4, 5, 6, 7)]
    assert kept[1].read_bytes() == (out / "model.safetensors").read_bytes()

    averaged, singly = evaluate(out, data, checkpoints=True)["systems"]["DIMS"], []
    for file in kept:
        shutil.copy(file, out / "model.safetensors")
        singly.append(evaluate(out, data, with_baselines=False)["systems"]["DIMS"])
    assert len({scores["map"]["mean"] for scores in singly}) > 1
    for name, score in averaged.items():
        assert score["mean"] == pytest.approx(sum(scores[name]["mean"] for scores in singly) / 5)


def test_fine_tuning_starts_from_the_model_and_may_add_video(data, tmp_path):
    loop.train(data, None, out := tmp_path / "tuned", {"learning_rate": 1e-9, "epochs": 1}, init=text_model())
    before, after = (load_file(folder / "model.safetensors") for folder in (text_model(), out))
    for name, weight in before.items():
        torch.testing.assert_close(after[name][: len(weight)], weight)
    assert (out / "vocabulary.json").read_bytes() == (text_model() / "vocabulary.json").read_bytes()
    assert "map" in evaluate(out, data)["systems"]["DIMS"]
    with pytest.raises(InputError, match="cannot change the size"):
        loop.train(data, None, tmp_path / "wider", {"hidden_size": 16}, init=text_model())
    with pytest.raises(InputError, match="precomputed and not pixels"):
        loop.train(data, None, tmp_path / "other", init=video_model())


def test_the_backbone_trains_end_to_end_at_its_own_rate(tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", rows := video_rows()), tmp_path / "model"
    frames = PIXELS | {"backbone": save_timm_backbone(tmp_path / "net"), "train_backbone": True, "count": 3}
    train(data, out, frames | {"epochs": 1, "learning_rate": 0.01, "backbone_rate": 0.1})
    shutil.rmtree(tmp_path / "net")
    pretrained, tuned = (load_file(out / f"{name}.safetensors") for name in ("backbone", "model"))
    moved = {name: (tuned[f"backbone.network.{name}"] - was).abs().max() for name, was in pretrained.items()}
    assert moved["conv1.0.weight"] == pytest.approx(0.001, rel=0.01)  # Adam's first step is its learning rate
    assert not any(distance for name, distance in moved.items() if "running" in name)

    evaluate(out, data, predictions=tmp_path / "predicted.jsonl", device="cpu")
    summarizer = Summarizer.from_pretrained(out, "cpu")
    story = Story(Row(0, "0", content=rows[0]["content"], video=rows[0]["video"]))
    [reading] = summarizer.chooser.model.read([story])  # its usual frames, before other shots join them
    scores = read_rows(tmp_path / "predicted.jsonl")[0]["cover_scores"]
    assert reading.cover_scores.tolist() == pytest.approx(scores, abs=1e-3)
    assert summarizer(story.text, story.row.video).covers[0].score is not None


def test_an_image_text_backbone_starts_from_its_own_match(tmp_path):
    pytest.importorskip("transformers")
    from fastdims.backbones.image_text import ImageTextModel
    from fastdims.video import Evenly, read_frames
    from tests.pretrained.tiny import prose, save_image_text

    save_image_text(tmp_path / "siglip")
    rows = [row | {"content": prose(2, seed)} for seed, row in enumerate(video_rows())]
    data, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "model"
    train(data, out, PIXELS | {"backbone": str(tmp_path / "siglip"), "epochs": 1})
    folder = ModelFolder.open(out)
    prepared = load(data, Recipe(folder.settings.frames, device="cpu"))
    batch = Dataset(prepared, folder.vocabulary, folder.settings, torch.device("cpu")).batch(
        torch.arange(5).numpy()
    )
    model = ImageTextModel(str(tmp_path / "siglip"), "cpu")
    images = model.embed_images(read_frames(rows[3]["video"], Evenly(10), size=(16, 16)).data)
    assert folder.settings.model.pretrained_similarity
    torch.testing.assert_close(
        batch.similarity[3], images @ model.embed_texts([rows[3]["content"]])[0], atol=5e-3, rtol=0
    )

    articles = model.embed_texts([row["content"] for row in rows])
    torch.testing.assert_close(folder.weights()["selector.match.mean"], articles.mean(0), atol=5e-3, rtol=0)

    evaluate(out, data, predictions=tmp_path / "predicted.jsonl", device="cpu")
    (cover,) = Summarizer.from_pretrained(out, "cpu")(rows[3]["content"], rows[3]["video"]).covers
    assert cover.score == pytest.approx(
        read_rows(tmp_path / "predicted.jsonl")[3]["cover_scores"][cover.index // 3], abs=0.5
    )


@pytest.mark.parametrize(("valid_cover", "trust"), [(0, 1.0), (1, 0.0)])
def test_the_learned_cover_score_counts_only_if_it_helps_in_validation(tmp_path, valid_cover, trust):
    pytest.importorskip("transformers")
    from tests.pretrained.tiny import prose, save_image_text

    save_image_text(tmp_path / "siglip")
    for colour in ("red", "blue"):
        Image.new("RGB", (16, 16), colour).save(tmp_path / f"{colour}.png")
    row = {"content": prose(2), "frames": ["red.png", "blue.png"]}  # one article, so the match is no help
    data, valid = (
        write_rows(tmp_path / f"{name}.jsonl", [row | {"cover_index": cover}] * 64)
        for name, cover in (("train", 0), ("valid", valid_cover))
    )
    changes = {"backbone": str(tmp_path / "siglip"), "summary": False, "dropout": 0, "learning_rate": 0.02}
    loop.train(data, valid, tmp_path / "model", TINY | PIXELS | changes | {"epochs": 1}, device="cpu")
    assert load_file(tmp_path / "model/model.safetensors")["selector.match.trust"] == trust


def test_with_no_labels_the_cover_head_is_left_out(tmp_path):
    rows = [row | {"cover_index": None} for row in feature_rows(tmp_path, 8)]
    train(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "model", {"epochs": 1})
    assert json.loads((tmp_path / "model/config.json").read_text())["model"]["cover"] is False


def test_tensorboard_logs(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    epochs = train(write_rows(tmp_path / "rows.jsonl", text_rows(8)), tmp_path / "model", tensorboard=True)
    (first,) = (tmp_path / "model/logs").iterdir()
    train(tmp_path / "rows.jsonl", tmp_path / "model", tensorboard=True, overwrite=True)
    assert not first.exists()
    logged = events.EventAccumulator(str(tmp_path / "model/logs")).Reload().Scalars("epoch/valid_loss")
    assert [event.value for event in logged] == pytest.approx([epoch["valid_loss"] for epoch in epochs])
