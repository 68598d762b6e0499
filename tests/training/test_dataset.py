"""A manifest as a dataset, under a DataLoader and under the trainers of transformers and Lightning."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastdims import DIMS, InputError
from fastdims.model.config import EOS
from fastdims.training.dataset import ManifestDataset, collate, collate_for_trainer
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train
from tests.corpora import TINY, feature_rows, write_rows

STEADY = TINY | {"dropout": 0, "word_dropout": 0, "learning_rate": 0.02, "weight_decay": 0.1}


@pytest.fixture
def rows(tmp_path):
    rows = feature_rows(tmp_path, 12)
    del rows[3]["features"], rows[3]["cover_index"]
    return rows


@pytest.fixture
def manifest(tmp_path, rows):
    return write_rows(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def dataset(manifest):
    return ManifestDataset(manifest, settings=STEADY | {"min_count": 4})


@torch.no_grad()
def mean_loss(model, dataset):
    return sum(model(row).total for row in dataset).item() / len(dataset)


def test_a_batch_holds_the_manifests_rows(dataset, rows, tmp_path):
    batch, vocabulary = collate(list(dataset)), dataset.folder.vocabulary
    assert len(batch.source) == len(rows) and (batch.source >= len(vocabulary)).any()
    for index, row in enumerate(rows):
        words = row["content"].split()
        assert vocabulary.decode(batch.source[index].tolist(), words) == words
        assert vocabulary.decode(batch.target[index].tolist(), words) == row["title"].split()
        assert (batch.source_length[index], batch.target[index, 2]) == (len(words), EOS)
        features = np.load(tmp_path / row["features"]) if "features" in row else np.zeros((0, 4))
        assert (batch.frame_count[index], batch.cover[index]) == (len(features), row.get("cover_index", -1))
        assert np.array_equal(batch.frames[index, : len(features)], features)
        assert not batch.frames[index, len(features) :].any()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_batches(dataset, start):
    loader = DataLoader(dataset, 5, collate_fn=collate, num_workers=1, multiprocessing_context=start)
    torch.testing.assert_close(list(loader), list(DataLoader(dataset, 5, collate_fn=collate)), rtol=0, atol=0)
    assert b"torch.storage" not in pickle.dumps(dataset)


def test_a_trained_model_reads_rows_as_its_validation_did(manifest, tmp_path):
    (epoch,) = train(manifest, manifest, tmp_path / "model", TINY | {"epochs": 1})
    model = DIMS.from_pretrained(tmp_path / "model")
    assert mean_loss(model, ManifestDataset(manifest, model)) == pytest.approx(epoch["valid_loss"], rel=1e-5)
    with pytest.raises(InputError, match="fixed when the model was trained"):
        ManifestDataset(manifest, model, settings={"hidden_size": 16})
    with pytest.raises(InputError, match="no vocabulary"):
        ManifestDataset(manifest, DIMS(model.config))
    with pytest.raises(InputError, match="train_backbone"):
        ManifestDataset(manifest, settings={"train_backbone": True})


def test_the_trainer_of_transformers_trains_evaluates_and_resumes(dataset, manifest, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        tmp_path / "runs",
        num_train_epochs=4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=5,
        learning_rate=0.02,
        save_steps=6,
        use_cpu=True,
        report_to="tensorboard" if transformers.integrations.is_tensorboard_available() else "none",
    )

    def trainer():
        model = DIMS.from_dataset(dataset)
        return transformers.Trainer(model, arguments, collate_for_trainer, dataset, dataset)

    whole, resumed = trainer(), trainer()
    before = mean_loss(whole.model, dataset)
    whole.train()
    assert whole.evaluate()["eval_loss"] == pytest.approx(mean_loss(whole.model, dataset), rel=1e-5)
    assert mean_loss(whole.model, dataset) < 0.9 * before
    resumed.train(resume_from_checkpoint=str(tmp_path / "runs/checkpoint-6"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    whole.model.save_pretrained(tmp_path / "model")
    assert evaluate(tmp_path / "model", manifest, with_baselines=False)["cover_rows"] == 11


@pytest.mark.parametrize("changes", [{}, {"optimizer": "adagrad", "weight_decay": 0}])
def test_lightning_takes_the_steps_that_the_command_takes(manifest, tmp_path, changes):
    lightning = pytest.importorskip("lightning")
    from fastdims.training.lightning import LightningDIMS

    settings = STEADY | changes | {"batch_size": 12, "epochs": 4, "clip_value": 0.05}
    epochs = train(manifest, manifest, tmp_path / "command", settings)
    dataset = ManifestDataset(manifest, settings=settings)
    torch.manual_seed(0)
    model, loader = LightningDIMS.from_dataset(dataset).eval(), DataLoader(dataset, 12, collate_fn=collate)
    trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", default_root_dir=tmp_path, logger=False)
    trainer.fit(model, loader, loader)
    assert model.training
    assert trainer.callback_metrics["valid_loss"].item() == pytest.approx(epochs[-1]["valid_loss"], rel=1e-4)

    restored = LightningDIMS.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    restored.save_pretrained(tmp_path / "model")
    loaded = DIMS.from_pretrained(tmp_path / "model")
    assert type(loaded) is DIMS and loaded.vocabulary.words == model.vocabulary.words
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
