"""The concepts commands share the other commands' settings, store and rule for writing."""

import json

import pytest
from PIL import Image

from fastdims.cli import main
from fastdims.cli.report import table, with_interval
from tests.concepts.test_presence import with_bias


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main(["concepts", *map(str, arguments)])
        output = capsys.readouterr()
        assert stop.value.code == code, output.err
        return output.err if code else output.out

    return command


@pytest.fixture
def training(corpus, siglip):
    data = [corpus / "annotations.json", "--videos", corpus / "videos"]
    return ["train", *data, "--image-text-model", siglip, "--epochs", 1]


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def test_named_options_override_set_which_overrides_the_config_file(run, training, tmp_path):
    (tmp_path / "settings.toml").write_text("[concepts]\nwidth = 64\nlatents = 2\nviews = false\n")
    settings = ["--config", tmp_path / "settings.toml", "--set", "width=32", "--set", "epochs=5"]
    run(*training, "--out", tmp_path / "model", *settings)
    stored = json.loads((tmp_path / "model/config.json").read_text())["config"]
    assert [stored[key] for key in ("latents", "views", "width", "epochs")] == [2, False, 32, 1]
    assert "did you mean width" in run(*training, "--out", tmp_path / "other", "--set", "widht=32", code=1)


def test_an_unfinished_dims_run_is_refused(run, training, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/training.json").write_text('{"format_version": 1, "identity": "a", "finished": false}')
    (tmp_path / "run/checkpoints/last.safetensors").write_bytes(b"hours of training")
    before = contents(tmp_path / "run")
    assert "unfinished run" in run(*training, "--out", tmp_path / "run", code=1)
    assert contents(tmp_path / "run") == before


def test_a_users_own_config_is_not_overwritten(run, training, tmp_path):
    (tmp_path / "config.json").write_text('{"mine": true}')
    assert "in the way" in run(*training, "--out", tmp_path, "--overwrite", code=1)
    assert json.loads((tmp_path / "config.json").read_text()) == {"mine": True}


def test_a_failed_overwrite_leaves_the_old_model(run, training, bart, tmp_path, monkeypatch):
    training = [*training, "--out", tmp_path]
    run(*training, "--fine-tune", bart)
    before = contents(tmp_path)
    diverging = ["--epochs", 9, "--learning-rate", 1e30]
    assert "diverged" in run(*training, "--overwrite", *diverging, code=1)
    assert "replace an input" in run(*training, "--overwrite", "--fine-tune", tmp_path / "summarizer", code=1)
    monkeypatch.setattr(
        "fastdims.concepts.fine_tuning._WITHOUT_CONCEPTS", None
    )  # fails after the first phase
    with pytest.raises(TypeError):
        main(["concepts", *map(str, training), "--overwrite", "--seed", "1", "--fine-tune", bart])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("incremental", [[], ["--incremental"]], ids=["whole", "incremental"])
def test_a_silent_video_that_shows_no_concept_has_an_empty_summary(
    run, corpus, siglip, bart, tmp_path, incremental
):
    (tmp_path / "own.txt").write_text("the boat\n")
    blind = with_bias(siglip, -200.0, tmp_path / "blind")
    command = [
        "summarize",
        corpus / "videos/101/v0.mp4",
        "--concepts",
        tmp_path / "own.txt",
        "--json",
        *incremental,
    ]
    command += ["--image-text-model", blind, "--summarizer", bart, "--out", tmp_path / "out"]

    result = json.loads(run(*command).splitlines()[-1])
    assert (result["summary"], [segment["concepts"] for segment in result["segments"]]) == ("", [[]] * 3)
    assert any("none of the concepts" in note for note in result["notes"])
    assert json.loads(run(*command, "--set", "leniency=300").splitlines()[-1])["summary"] == "The boat."


def test_set_reaches_the_summariser(run, siglip, bart, subtitled, tmp_path):
    (tmp_path / "own.txt").write_text("the boat\n")
    command = ["summarize", subtitled, "--concepts", tmp_path / "own.txt", "--json"]
    command += ["--image-text-model", siglip, "--summarizer", bart]
    default, short = (json.loads(run(*command, *more))["summary"] for more in ([], ["--set", "max_length=6"]))
    assert len(short.split()) <= 4 < len(default.split())


def test_covers_are_cropped_to_each_aspect(run, siglip, bart, subtitled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.txt").write_text("the boat\n")
    command = ["summarize", subtitled, "--concepts", "own.txt", "--aspect", "1:1", "--json"]
    command += ["--image-text-model", siglip, "--summarizer", bart]
    for out in ([], ["--out", "result"]):
        [cover] = json.loads(run(*command, *out))["covers"]
        assert Image.open(cover["crops"]["1:1"]).size == (36, 36)
    assert "there will be none" in run(*command, "--covers", 0, code=1)


def test_a_result_never_replaces_the_list_of_concepts(run, subtitled, tmp_path):
    (tmp_path / "summary.json").write_text('["the boat"]')
    error = run("summarize", subtitled, "--concepts", tmp_path / "summary.json", "--out", tmp_path, code=1)
    assert "replace an input" in error
    assert (tmp_path / "summary.json").read_text() == '["the boat"]'


def test_tables_are_aligned_markdown():
    rows = [["DIMS", with_interval(0.5, 0.25, 0.75, digits=2)], ["A gain", with_interval(1, -2, 3)]]
    assert table(["System", "Score"], rows).splitlines() == [
        "| System | Score             |",
        "| ------ | ----------------- |",
        "| DIMS   | 0.50 (0.25-0.75)  |",
        "| A gain | 1.0 (-2.0 to 3.0) |",
    ]
