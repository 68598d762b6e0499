"""Saving a result loses nothing, and a batch's saved results are those of today's models."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from fastdims import InputError, Summarizer, demo
from fastdims.io.outputs import RECORD
from fastdims.summarizer.batch import summarize_manifest
from tests.corpora import fastdims, read_rows, video_rows, write_rows
from tests.pretrained.tiny import prose, scene, write_video

NO_MODELS = "--writer=lead", "--chooser=clearest"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("article.txt").write_text("A bridge opened. Crowds came.")
    shutil.copy(video_rows()[0]["video"], "clip.mp4")


def summarize(*arguments):
    return fastdims("summarize", *NO_MODELS, *arguments)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("ours", [False, True], ids=["the user's", "an earlier result"])
def test_an_output_never_replaces_the_article(ours):
    if ours:
        summarize("--article=article.txt", "--out=r")
        article = "r/summary.html"
    else:
        Path("r").mkdir()
        Path(article := "r/summary.json").write_text('{"content": "A bridge opened."}')
    before, done = contents("r"), summarize("--article", article, "--out", "r/../r")
    assert done.code == 1 and "would replace an input" in done.err
    assert contents("r") == before


def test_a_cover_never_replaces_an_image_that_was_a_candidate():
    summarizer = Summarizer.load(writer="lead", chooser="clearest")
    summarizer("A kite.", "clip.mp4", covers=2).save("r")
    before = contents("r")
    with pytest.raises(InputError, match="would replace an input"):
        summarizer("A kite.", ["r/cover-2.jpg", "r/cover-1.jpg"]).save("r")
    assert contents("r") == before


@pytest.mark.parametrize("name", ["cover-1.jpg", "summary.json", "summary.html"])
def test_a_users_file_in_the_way_is_kept(name):
    Path("r").mkdir()
    Path("r", name).write_text("mine")
    done = summarize("clip.mp4", "--article=article.txt", "--out=r")
    assert done.code == 1 and f"{name} is in the way" in done.err
    assert contents("r") == {name: b"mine"}


@pytest.mark.parametrize("recorded", [True, False])
def test_a_result_replaces_the_whole_of_an_earlier_one(recorded):
    summarize("clip.mp4", "--article=article.txt", "--out=r", "--covers=3")
    Path("r/cover-9.jpg").write_text("mine")
    if not recorded:
        Path("r", RECORD).unlink()
    assert summarize("clip.mp4", "--article=article.txt", "--out=r").code == 0
    assert contents("r").keys() == {"cover-1.jpg", "cover-9.jpg", "summary.html", "summary.json"}


def test_videos_of_one_name_keep_each_others_covers():
    paths = []
    for seed in (0, 1, 0):
        (folder := Path(f"d{seed}")).mkdir(exist_ok=True)
        video = write_video(folder / "video.mp4", [scene(seed)])
        [cover] = json.loads(summarize(video, "--article=article.txt", "--json").out)["covers"]
        paths.append(cover["path"])
    assert paths == ["video-frame-0.jpg", "video-frame-0 (2).jpg", "video-frame-0.jpg"]


@pytest.mark.parametrize("name", ["summaries.jsonl", "journal/0.jsonl"])
def test_a_batch_keeps_a_users_file(name):
    Path("r/journal").mkdir(parents=True)
    Path("r", name).write_text('{"mine": 1}\n')
    done = summarize("--batch", write_rows(Path("rows.jsonl"), [{"content": "A kite."}]), "--out=r")
    assert done.code == 1 and "is in the way" in done.err
    assert list(contents("r").values()) == [b'{"mine": 1}\n']


def test_a_batch_goes_on_in_a_folder_with_no_record():
    rows = [{"content": "A kite.", "video": "clip.mp4"}, {"content": "A boat."}]
    summarize("--batch", write_rows(Path("rows.jsonl"), rows[:1]), "--out=r")
    Path("r", RECORD).unlink()
    assert summarize("--batch", write_rows(Path("rows.jsonl"), rows), "--out=r").code == 0
    assert [row["summary"] for row in read_rows(Path("r/summaries.jsonl"))] == ["A kite.", "A boat."]


def test_a_batch_is_done_again_when_weights_or_settings_change(bart, siglip):
    def change(folder):
        weights = load_file(file := folder / "model.safetensors")
        save_file(
            {name: tensor.flip(0) if tensor.ndim else tensor.clone() for name, tensor in weights.items()},
            file,
        )

    def run(**settings):
        summarizer = Summarizer.untrained(str(writer), str(chooser), **settings)
        summarize_manifest(summarizer, manifest, Path("r"))
        [saved], fresh = read_rows(Path("r/summaries.jsonl")), summarizer(prose(8), "clip.mp4")
        assert (saved["summary"], saved["covers"][0]["score"]) == (fresh.summary, fresh.covers[0].score)
        return fresh.summary, fresh.covers[0].score

    writer, chooser = shutil.copytree(bart, Path("bart")), shutil.copytree(siglip, Path("siglip"))
    manifest = write_rows(Path("rows.jsonl"), [{"content": prose(8), "video": "clip.mp4"}])
    results = [run(), run(max_length=6)]
    for folder in (writer, chooser):
        change(folder)
        results.append(run())
    assert len(set(results)) == 4


@pytest.mark.parametrize("name", ["corpus/train.jsonl", "corpus/media/train-0.mp4", "result/summary.html"])
def test_the_demo_keeps_a_users_file(name, monkeypatch):
    monkeypatch.setitem(demo.SPLITS, "train", 1)
    (file := Path("demo", name)).parent.mkdir(parents=True)
    file.write_text("mine")
    done = fastdims("demo", "demo")
    assert done.code == 1 and "is in the way" in done.err
    assert contents("demo") == {file.name: b"mine"}
