"""A video alone, transcripts, videos in memory, and crops."""

import gc
import io
import json
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from fastdims import InputError, Summarizer
from fastdims.io import spool
from fastdims.io.transcripts import Cue
from tests.corpora import fastdims as command
from tests.corpora import text_model
from tests.pretrained.tiny import scene, write_video

PLAIN = {"writer": "lead", "chooser": "clearest"}
OPTIONS = "--writer=lead", "--chooser=clearest", "--json"
SRT = (
    "1\n00:00:00,000 --> 00:00:01,000\nThe ferry left.\n\n2\n00:00:01,200 --> 00:00:01,900\nIf 1 < 2, wave.\n"
)
TIMED = [
    {"start": 0.0, "end": 1.0, "text": "The ferry left."},
    {"start": 1.2, "end": 1.9, "text": "If 1 < 2, wave."},
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, pictures = tmp_path_factory.mktemp("inputs"), [scene(1)] * 10 + [scene(2)] * 10
    (folder / "own.srt").write_text(SRT)
    (folder / "other.vtt").write_text("WEBVTT\n\n00:03.000 --> 00:04.500\nThe train came.\n")
    (folder / "article.txt").write_text("The bridge opened. Crowds came.")
    write_video(folder / "subtitled.mkv", pictures, subtitles=folder / "own.srt")
    write_video(folder / "mute.mp4", pictures)
    return folder


@pytest.fixture(scope="module")
def summarizer():
    return Summarizer.load(**PLAIN)


@pytest.fixture
def spools(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("fastdims-*"))


def summarize(*arguments):
    done = command("summarize", *arguments, *OPTIONS)
    assert done.code == 0, done.err
    return json.loads(done.out)


def test_a_video_alone_is_summarised_from_its_subtitles(files, tmp_path):
    result = summarize(files / "subtitled.mkv", "--out", tmp_path)
    assert (result["summary"], result["transcript"]) == ("The ferry left.", TIMED)
    page = (tmp_path / "summary.html").read_text()
    assert "0:01.20</dt><dd>If 1 &lt; 2, wave.</dd>" in page and "Article" not in page


def test_a_transcript_comes_before_the_subtitles_and_an_article_before_both(files, tmp_path):
    video, given = files / "subtitled.mkv", ("--transcript", files / "other.vtt")
    article = "--article", files / "article.txt", "--out", tmp_path
    assert summarize(video, *given, "--covers=0")["summary"] == "The train came."
    assert summarize(*given)["transcript"] == [{"start": 3.0, "end": 4.5, "text": "The train came."}]
    assert "transcript" not in summarize(video, *article)
    both = summarize(video, *given, *article)
    assert (both["summary"], len(both["transcript"])) == ("The bridge opened.", 1)
    assert all(
        f"<h2>{name}</h2>" in (tmp_path / "summary.html").read_text() for name in ("Article", "Transcript")
    )


def test_a_dims_model_writes_from_subtitles_as_from_an_article(files):
    dims = Summarizer.from_pretrained(text_model())
    said = " ".join(cue["text"] for cue in TIMED)
    assert dims(None, files / "subtitled.mkv", covers=0).summary == dims(said).summary


def test_a_video_with_no_sound_still_gets_a_cover(files, summarizer):
    result = summarizer(None, files / "mute.mp4")
    assert (result.summary, len(result.covers)) == ("", 1)
    assert len(result.notes) == 1 and "audio" in result.notes[0]


def test_a_transcript_is_text_cues_or_a_path(files, summarizer):
    forms = ["The train came.", [Cue("The train", 0, 1), Cue("came.", 1, 2)], files / "other.vtt"]
    results = summarizer([None] * 3, [files / "subtitled.mkv"] * 3, transcript=forms, covers=0)
    assert [result.summary for result in results] == ["The train came."] * 3
    assert ["transcript" in result.to_dict() for result in results] == [False, True, True]


@pytest.mark.parametrize(
    ("transcript", "cause"),
    [("my talk.srt", "give it as a Path"), (["a", "b"], "list of Cue"), (Path("lost.srt"), "no such file")],
)
def test_a_bad_transcript_is_refused(summarizer, transcript, cause):
    with pytest.raises(InputError, match=cause):
        summarizer(None, transcript=transcript)


class Upload:
    """Can only be read, as a request's body."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read


def just_written(data):
    file = io.BytesIO()
    file.write(data)
    return file


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO, just_written, Upload])
def test_a_video_in_memory_gives_what_its_file_gives(files, summarizer, spools, form):
    video = files / "subtitled.mkv"
    expected, result = summarizer(None, video), summarizer(None, form(video.read_bytes()))
    assert result.to_dict() == expected.to_dict()
    [cover] = result.covers
    del result
    gc.collect()
    for _ in range(2):  # the second time, it is decoded again
        assert cover.image() == expected.covers[0].image()
    del cover
    gc.collect()
    assert not spools()


def test_a_list_takes_open_files_and_bytes(files, summarizer):
    with (files / "mute.mp4").open("rb") as file:
        results = summarizer(["One.", "Two."], [file, (files / "mute.mp4").read_bytes()])
        assert not file.closed
    assert results[0].covers[0].image() == results[1].covers[0].image()


def test_a_bad_video_in_memory_leaves_nothing_and_names_no_temporary_file(summarizer, spools, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 100)
    for video, cause in [
        (b"", "^the video: "),
        (b"not a video", "^the video: "),
        (io.StringIO("text"), "binary mode"),
        (bytes(101), "over the limit"),
        ([b"an image"], "paths of images"),
    ]:
        with pytest.raises(InputError, match=cause):
            summarizer("An article.", video)
    gc.collect()
    assert not spools()


def test_crops_are_saved_shown_and_replaced_with_their_covers(files, tmp_path):
    inputs = files / "subtitled.mkv", "--out", tmp_path, "--covers=2"
    covers = summarize(*inputs, "--aspect=9:16", "--aspect=1:1", "--aspect=1x1")["covers"]
    sizes = [{aspect: Image.open(path).size for aspect, path in c["crops"].items()} for c in covers]
    assert sizes == [{"9:16": (40, 72), "1:1": (72, 72)}] * 2
    saved = json.loads((tmp_path / "summary.json").read_text())
    assert saved["covers"][1]["crops"] == {"9:16": "cover-2-9x16.jpg", "1:1": "cover-2-1x1.jpg"}
    assert (tmp_path / "summary.html").read_text().count("<img") == 6
    assert "crops" not in summarize(*inputs)["covers"][0]
    assert sorted(file.name for file in tmp_path.glob("*.jpg")) == ["cover-1.jpg", "cover-2.jpg"]


def test_a_crop_never_replaces_a_users_file(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crop = Path(summarize(files / "subtitled.mkv", "--aspect=1:1")["covers"][0]["crops"]["1:1"])
    for mine in crop, Path("cover-1-1x1.jpg"):
        mine.write_bytes(b"mine")
    assert summarize(files / "subtitled.mkv", "--aspect=1:1")["covers"][0]["crops"]["1:1"] != str(crop)
    done = command("summarize", files / "subtitled.mkv", "--aspect=1:1", "--out=.", *OPTIONS)
    assert "cover-1-1x1.jpg is in the way" in done.err and crop.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--aspect=tall"], "such as 9:16"),
        (["--aspect=1:1", "--covers=0"], "there will be none"),
        (["--writer=none", "--headline"], "takes --headline"),
        (["--transcript=lost.srt"], "lost.srt: no such file"),
        (["--batch=clips", "--out=results"], "or else --batch"),
    ],
)
def test_bad_options_give_one_line(files, options, cause):
    done = command("summarize", files / "mute.mp4", *options)
    assert (done.code, done.err.count("\n")) == (1, 1) and cause in done.err
