from dataclasses import dataclass
from typing import Annotated

import pytest

from fastdims.errors import InputError
from fastdims.io.config import read_changes
from fastdims.settings import ADDED, ConceptConfig, Decoding, FrameSettings, Range, Settings


@pytest.mark.parametrize(
    ("kind", "table", "key"),
    [(Settings, "training", "epochs"), (ConceptConfig, "concepts", "epochs"), (Decoding, "search", "beams")],
)
def test_every_kind_is_changed_by_a_file_and_then_the_command_line(tmp_path, kind, table, key):
    (file := tmp_path / "settings.toml").write_text(f"[{table}]\n{key} = 7")
    for assignments, wanted in (([], 7), ([f"{key.upper()}= 9"], 9)):
        changed = kind.preset("paper").change(read_changes(file, assignments, kind))
        assert getattr(getattr(changed, "training", changed), key) == wanted


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (Settings, {"epoch": 1}, "did you mean epochs"),
        (Settings, {"epochs": True}, "epochs must be a whole number"),
        (Settings, {"epochs": 1.5}, "epochs must be a whole number"),
        (Settings, {"dropout": "nan"}, "dropout must be at least 0 and below 1"),
        (Settings, {"cover": "perhaps"}, "cover must be true or false"),
        (Settings, {"n_best": 5}, "n_best must be from 1 to beams"),
        (ConceptConfig, {"pooling": "max"}, "pooling must be pretrained, learned or resampler"),
        (ConceptConfig, {"learning_rate": 0}, "learning_rate must be above 0"),
        (Decoding, {"beams": "0"}, "beams must be from 1 to"),
    ],
)
def test_a_wrong_value_is_named(kind, changes, message):
    with pytest.raises(InputError, match=message):
        kind().change(changes)


def test_one_new_field_is_a_checked_setting_that_leaves_old_keys_alone():
    @dataclass(frozen=True)
    class Later(FrameSettings):
        blur: Annotated[float, Range(0, 1), ADDED] = 0.0

    assert Later().as_key() == FrameSettings().as_key()
    assert Later().change({"blur": "0.5"}).as_key()["blur"] == 0.5
    with pytest.raises(InputError, match="blur must be from 0 to 1"):
        Later(blur=2)
