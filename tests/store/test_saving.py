import pytest
import torch

from fastdims.errors import InputError
from fastdims.store.models import StoredModel, write_model
from fastdims.store.saving import saving_model


def save(folder, mode, value, summarizer=False):
    with saving_model(folder, "concepts", mode) as staged:
        if summarizer:
            (staged / "summarizer").mkdir()
            (staged / "summarizer/config.json").write_text("{}")
        write_model(staged, "concepts", {"config": {}}, {"weight": torch.tensor([value])})


def weight(folder):
    return StoredModel.open(folder, "concepts").weights()["weight"].item()


def test_a_model_stays_until_its_replacement_is_whole(tmp_path):
    save(tmp_path, "new", 1.0, summarizer=True)
    (tmp_path / "summarizer/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        save(tmp_path, "new", 2.0)
    with pytest.raises(InputError, match="diverged"):
        save(tmp_path, "overwrite", torch.nan)
    assert weight(tmp_path) == 1
    save(tmp_path, "update", 2.0)
    assert weight(tmp_path) == 2 and (tmp_path / "summarizer/config.json").exists()
    save(tmp_path, "overwrite", 3.0)
    assert weight(tmp_path) == 3 and [file.name for file in (tmp_path / "summarizer").iterdir()] == [
        "notes.txt"
    ]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "summarizer/config.json"])
def test_a_file_of_no_model_of_ours_is_kept_even_with_overwrite(tmp_path, name):
    (tmp_path / "summarizer").mkdir()
    (tmp_path / name).write_text('{"model": "mine"}')
    with pytest.raises(InputError, match="in the way"):
        save(tmp_path, "overwrite", 1.0)
    assert (tmp_path / name).read_text() == '{"model": "mine"}'


def test_a_model_of_another_kind_is_named(tmp_path):
    save(tmp_path, "new", 1.0)
    with pytest.raises(InputError, match="but by `fastdims concepts train`"):
        StoredModel.open(tmp_path, "dims")
