import os
import shutil

import pytest

from fastdims.errors import InputError
from fastdims.io.keys import model_state
from fastdims.io.outputs import RECORD, Outputs, check_file, write_new


def write(folder, name="a.txt", data=b"ours", owner="job", inputs=()):
    with Outputs(folder, owner, inputs) as outputs:
        return outputs.write_bytes(name, data)


def test_its_own_file_is_replaced_also_in_a_copy_of_the_folder(tmp_path):
    write(tmp_path / "out")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    assert write(copy, data=b"new").read_bytes() == b"new"


@pytest.mark.parametrize("origin", ["user", "edited", "another job", "removed and made again"])
def test_any_other_file_is_neither_replaced_nor_removed(tmp_path, origin):
    if origin != "user":
        write(
            tmp_path,
            data=b"kept" if origin != "edited" else b"ours",
            owner=origin.removesuffix("edited") or "job",
        )
    if origin == "removed and made again":
        with Outputs(tmp_path, origin) as outputs:
            outputs.remove("a.txt")
    (tmp_path / "a.txt").write_bytes(b"kept")
    with Outputs(tmp_path, origin if origin.startswith("removed") else "job") as outputs:
        outputs.remove("a.txt")
        with pytest.raises(InputError, match="in the way"):
            outputs.write_bytes("a.txt", b"new")
    assert (tmp_path / "a.txt").read_bytes() == b"kept"


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_an_input_is_kept_under_any_name(tmp_path, link):
    own, other_name = write(tmp_path / "out"), tmp_path / "out" / ".." / "out" / "a.txt"
    if link:
        link(own, other_name := tmp_path / "link")
    with Outputs(tmp_path / "out", "job", [None, other_name]) as outputs:
        outputs.remove("a.txt")
        with pytest.raises(InputError, match="an input"):
            outputs.write_bytes("a.txt", b"new")
    with pytest.raises(InputError, match="an input"):
        check_file(own, [other_name], is_own=lambda _: True)
    assert own.read_bytes() == b"ours"


def test_a_failed_replacement_leaves_the_old_file_still_owned(tmp_path):
    write(tmp_path)
    with pytest.raises(KeyError), Outputs(tmp_path, "job") as outputs, outputs.replacing("a.txt") as partial:
        partial.write_bytes(b"half")
        raise KeyError
    assert (tmp_path / "a.txt").read_bytes() == b"ours"
    assert Outputs(tmp_path, "job").names() == ["a.txt"]


def test_staged_files_move_in_all_or_none(tmp_path):
    write(tmp_path)
    (tmp_path / "b.txt").write_bytes(b"kept")
    with Outputs(tmp_path, "job") as outputs, outputs.staging() as staged:
        for name in ("a.txt", "b.txt"):
            (staged / name).write_bytes(b"new")
        with pytest.raises(InputError, match=r"b\.txt"):
            outputs.move_in(staged)
        assert (tmp_path / "a.txt").read_bytes() == b"ours"
        (tmp_path / "b.txt").unlink()
        assert outputs.move_in(staged) == outputs.names() == ["a.txt", "b.txt"]


def test_adopting_takes_only_unrecorded_files_inside_the_folder(tmp_path):
    edited = write(tmp_path / "out")
    for file in (edited, tmp_path / "out" / "old.txt", tmp_path / "outside.txt"):
        file.write_bytes(b"other")
    outputs = Outputs(tmp_path / "out", "job")
    outputs.adopt(["a.txt", "old.txt", "../outside.txt", str(tmp_path / "outside.txt"), "missing"])
    with outputs:
        pass
    assert Outputs(tmp_path / "out", "job").names() == ["old.txt"]


def test_a_record_stays_small_and_survives_a_cut_line(tmp_path):
    with Outputs(tmp_path, "job") as outputs:
        for _ in range(200):
            outputs.growing("journal").write_text("more")
    with (tmp_path / RECORD).open("a") as record:
        record.write('\n["cut')
    write(tmp_path)
    assert Outputs(tmp_path, "job").names() == ["a.txt", "journal"]
    assert (tmp_path / RECORD).stat().st_size < 200


def test_a_second_job_is_refused(tmp_path):
    with Outputs(tmp_path, "job"), pytest.raises(InputError, match="another job"):
        write(tmp_path)


def test_a_new_file_takes_a_free_name_or_finds_its_twin(tmp_path):
    names = [write_new(tmp_path / "v.jpg", data).name for data in (b"one", b"two", b"one", b"two")]
    assert names == ["v.jpg", "v (2).jpg"] * 2
    assert sorted(file.read_bytes() for file in tmp_path.iterdir()) == [b"one", b"two"]


def test_a_models_state_follows_its_files_or_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--name" / "refs").mkdir(parents=True)
    states = []
    for content in ("1", "22"):
        (refs / "main").write_text(content)
        states.append((model_state("hf-hub:owner/name"), model_state(refs)))
    assert all(before != after for before, after in zip(*states, strict=True))
