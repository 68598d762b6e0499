"""What earlier releases stored must go on working. Never write these fixtures again: add new ones."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fastdims import Summarizer
from fastdims.backbones.description import BackboneDescription
from fastdims.data import frame_shards, shards
from fastdims.data.dataset import Dataset
from fastdims.data.prepare import Recipe, prepare
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.settings import Settings, TextSettings
from fastdims.training import run
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train
from tests.corpora import read_rows
from tests.fixtures.inputs import TINY, UNFINISHED, picture, write_manifest

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Works in a copy of the fixtures, and in float32, as they were made."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    packed = tmp_path / "model-format-2-timm/backbone.safetensors.xz"
    packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return tmp_path


def expected(name):
    return json.loads((FIXTURES / "expected" / f"{name}.json").read_text())


def assert_predicts_as_it_did(model, data):
    evaluate(model, data, predictions="predicted.jsonl", with_baselines=False, device="cpu")
    for now, then in zip(read_rows(Path("predicted.jsonl"))[::3], expected(model), strict=True):
        # Features are stored in float16, and an image-text match is 100 times their cosine.
        assert now == then | {"cover_scores": pytest.approx(then["cover_scores"], abs=0.02)}


@pytest.mark.parametrize(
    "model",
    ["model-format-2", "model-format-2-timm", "model-format-2-image-text", "model-format-1-image-text"],
)
def test_a_model_predicts_as_it_did_and_can_be_fine_tuned(released, model):
    if "image-text" in model:
        pytest.importorskip("transformers")
    assert_predicts_as_it_did(model, data := write_manifest(released))
    train(data, data, "tuned", {"epochs": 1, "learning_rate": 1e-9}, init=model, device="cpu")
    summaries = (
        Summarizer.from_pretrained(name, "cpu")("The red wall is in town.", ["0.png", "1.png"]).summary
        for name in (model, "tuned")
    )
    assert list(summaries) == ["Red wall"] * 2


@pytest.mark.parametrize("model", ["concepts-format-1", "concepts-format-2"])
def test_a_concept_model_predicts_as_it_did(released, model):
    pytest.importorskip("transformers")
    from fastdims.concepts import ConceptModel

    frames = torch.from_numpy(np.stack([picture(number) for number in range(5)])).permute(0, 3, 1, 2)
    for _ in ("as released", "saved again over itself"):
        loaded = ConceptModel.from_pretrained(model, "cpu")
        loaded.leniency = 100  # a random encoder sees nothing
        predicted = loaded.predict([frames[start : start + 3] for start in range(3)], top=3)
        assert list(map(dict, predicted)) == [pytest.approx(then, abs=2e-3) for then in expected(model)]
        loaded.save(model)


@pytest.mark.parametrize(
    ("model", "prepared"),
    [
        ("model-format-2", "prepared-format-1-frames"),
        ("model-format-2-image-text", "prepared-format-1-image-text"),
    ],
)
def test_prepared_frames_give_the_same_predictions(released, model, prepared):
    assert_predicts_as_it_did(model, prepared)


@pytest.mark.parametrize("kind", ["frames", "text"])
def test_an_unfinished_run_ends_where_it_would_have(released, monkeypatch, caplog, kind):
    monkeypatch.setattr(run, "STRETCH", 2)
    monkeypatch.setattr("fastdims.ops.dropout.runs_natively", lambda _: False)  # the masks of the release
    data = "prepared-format-1-frames" if kind == "frames" else write_manifest(released, with_frames=False)
    with caplog.at_level("INFO", "fastdims"):
        epochs = train(data, data, out := f"run-format-1-{kind}", UNFINISHED, device="cpu")
    assert "at step 6" in caplog.text
    for now, then in zip(epochs, expected(out)["epochs"], strict=True):
        assert {name: now[name] for name in then} == pytest.approx(then, rel=1e-4)
    weights = load_file(f"{out}/checkpoints/epoch-003.safetensors")
    torch.testing.assert_close(weights, load_file(f"expected/{out}.safetensors"), atol=1e-4, rtol=1e-4)
    assert len(list(Path(out, "checkpoints").iterdir())) == UNFINISHED["keep"]


def test_the_same_media_have_the_sources_that_a_released_run_knows_them_by(monkeypatch):
    sizes = [145, 141, 141, 150, 154, 149]  # of the pictures then
    monkeypatch.setattr(frame_shards, "file_state", lambda file: (sizes[int(Path(file).stem)], 0))
    prepared = Prepared.open(FIXTURES / "prepared-format-1-frames")
    encoder = frame_shards.FrameEncoder(
        prepared.frames, BackboneDescription.of("pixels"), torch.device("cpu")
    )
    (shard,), rows = prepared.shards, list(prepared.rows())
    assert [shards.text_shard_name(rows), encoder.sources(rows)] == [shard.text, shard.frames]


@pytest.mark.parametrize(
    "out", ["model-format-2", "model-format-2-timm", "run-format-1-frames", "concepts-format-2"]
)
def test_overwriting_takes_all_of_a_released_model_and_nothing_else(released, out):
    (own := Path(out, "checkpoints/epoch-mine.safetensors")).parent.mkdir(exist_ok=True)
    own.write_text("mine")
    Path(out, "backbone.safetensors.xz").unlink(missing_ok=True)
    arguments = write_manifest(released, with_frames=False), None, out, TINY | {"epochs": 1}
    with pytest.raises(InputError, match="--overwrite"):
        train(*arguments, device="cpu")
    train(*arguments, device="cpu", overwrite=True)
    left = {file.name for file in Path(out).rglob("[!.]*") if file.is_file()}
    assert left == {
        "config.json",
        "vocabulary.json",
        "training.json",
        "model.safetensors",
        "epoch-001.safetensors",
        own.name,
    }


def test_a_released_folder_is_prepared_again(released):
    folder = Path("prepared-format-1-frames")
    prepared = prepare(write_manifest(released), folder, Recipe(Prepared.open(folder).frames, device="cpu"))
    assert len(list((folder / "shards").iterdir())) == 2 * len(prepared.shards)
    assert_predicts_as_it_did("model-format-2", folder)


def test_a_model_of_format_1_gives_what_it_gave_when_it_was_saved(tmp_path):
    images = [tmp_path / f"{number}.png" for number in range(7)]
    for number, image in enumerate(images):
        blocks = (np.arange(6 * 8 * 3).reshape(6, 8, 3) * (2 * number + 29) % 256).astype(np.uint8)
        Image.fromarray(blocks.repeat(12, 0).repeat(16, 1)).save(image)
    summarizer = Summarizer.from_pretrained(FIXTURES / "model-format-1", "cpu")
    result = summarizer("Critics were kind. Rolumi has finished a picture of one kite.", images, covers=2)
    assert result.summary == "Kite paints the a in desert"
    assert {cover.index: cover.score for cover in result.covers} == pytest.approx(
        {2: 6.1939, 4: 3.8325}, abs=1e-3
    )


def test_prepared_data_of_format_1_opens():
    prepared = Prepared.open(FIXTURES / "prepared-format-1")
    vocabulary = Vocabulary.build(prepared.texts(), TextSettings(min_count=1))
    batch = Dataset(prepared, vocabulary, Settings(), torch.device("cpu")).batch(np.arange(2))
    assert [row.id for row in prepared.rows()] == ["one", "two"]
    titles = [vocabulary.decode(ids, []) for ids in batch.target.tolist()]
    assert titles == [["Rolumi", "paints", "the", "kite"], ["画家", " ", "新作"]]
