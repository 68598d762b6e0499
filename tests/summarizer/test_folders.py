"""`--batch` on a folder of videos, and on rows that have no article."""

import shutil

import pytest
from PIL import Image

from fastdims.data.manifest import BadRow, read_manifest
from fastdims.data.sources import read_source
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.writers.lead import LeadWriter
from tests.corpora import fastdims as command
from tests.corpora import read_rows
from tests.pretrained.tiny import scene, write_video

SENTENCES = (
    "The mayor opened the bridge. It took four years to build, and it cost far more than was planned. "
)
PAGE = f"<html><body><nav>Home</nav><article><p>{SENTENCES}</p><p>Crowds came.</p></article></body></html>"


def srt(text):
    return f"1\n00:00:00,000 --> 00:00:00,400\n{text}\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("video"), {"own.srt": srt("Said inside.")})
    return write_video(folder / "v.mkv", [scene(1)] * 5, subtitles=folder / "own.srt").read_bytes()


def batch(source, out, *options):
    done = command(
        "summarize", "--batch", source, "--out", out, "--writer=lead", "--chooser=clearest", *options
    )
    assert done.code == 0, done.err
    return {row["id"]: row for row in read_rows(out / "summaries.jsonl")}


def test_each_video_is_summarised_from_the_best_text_beside_it(video, tmp_path):
    videos = ["a.mkv", "B.MKV", "c.mkv", "d.mkv", "e.mkv", "more/f.mkv", ".hidden/g.mkv", "e_files/ad.mkv"]
    texts = {
        "a.txt": "From text. More.",
        "a.srt": srt("Not this."),
        "b.Md": "*From* Markdown.",
        "c.zh-Hans.srt": srt("来自字幕。").encode("utf-16"),
        "e.html": PAGE,
        "more/f.mkv.txt": "From a subfolder.",
        "note.txt": "No video.",
        "._a.mkv": b"\0\5\26\7",
        "a.jpg": b"",
    }
    folder = fill(tmp_path, dict.fromkeys(videos, video) | texts)
    for _ in range(2):  # the results are inside the folder
        rows = batch(folder, folder / "results")
        assert {name: (row["summary"], len(row["covers"])) for name, row in rows.items()} == {
            "a.mkv": ("From text.", 1),
            "B.MKV": ("From Markdown.", 1),
            "c.mkv": ("来自字幕。", 1),
            "d.mkv": ("Said inside.", 1),
            "e.mkv": ("The mayor opened the bridge.", 1),
            "more/f.mkv": ("From a subfolder.", 1),
            "note.txt": ("No video.", 0),
        }
    assert rows["d.mkv"]["transcript"] == [{"start": 0.0, "end": 0.4, "text": "Said inside."}]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["t.mp4", "t.vtt", "t.srt", "t.fr.srt"], {"t.mp4": "t.srt"}),
        (["t.mp4", "t.en.vtt", "t.en.srt"], {"t.mp4": "t.en.srt"}),
        (["t.mp4", "t.eng.sdh.srt"], {"t.mp4": "t.eng.sdh.srt"}),
        (["t.mp4", "t.webm", "t.srt"], {"t.mp4": "t.srt", "t.webm": "t.srt"}),
        (["t.mp4", "t.two.mp4", "t.two.srt"], {"t.mp4": "", "t.two.mp4": "t.two.srt"}),
        (["t.mp4", "t2.srt"], {"t.mp4": "", "t2.srt": "t2.srt"}),
        (["t [1].v2.mp4", "t [1].v2.srt"], {"t [1].v2.mp4": "t [1].v2.srt"}),
    ],
)
def test_subtitles_go_to_the_video_that_they_are_named_after(tmp_path, names, expected):
    rows = read_source(fill(tmp_path, dict.fromkeys(names, "")))
    assert {row.id: row.transcript.removeprefix(f"{tmp_path}/") for row in rows} == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"t.en.srt": "", "t.fr.srt": ""}, "t.en.srt or t.fr.srt; keep one"),
        ({"t.md": "One.", "t.txt": "Two."}, "t.md or t.txt; keep one"),
        ({"t.rtf": r"{\rtf1 Text.}"}, "an RTF file"),
        ({"t.html": "<html><body><nav>Home</nav></body></html>"}, "holds no article"),
    ],
)
def test_text_that_is_ambiguous_or_unreadable_costs_only_its_video(tmp_path, files, cause):
    bad, good = read_source(fill(tmp_path, files | {"t.mp4": "", "u.mp4": ""}))
    assert isinstance(bad, BadRow) and cause in bad.cause and good.video.endswith("u.mp4")


def test_a_folder_with_nothing_to_summarise_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no videos"):
        list(read_source(fill(tmp_path, {"a.jpg": ""})))


def test_a_file_name_in_no_encoding_costs_no_row(video, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "warning", lambda message: None)  # xdist cannot send a log that holds the name
    folder = fill(tmp_path / "clips", {"caf\udce9.mkv": video, "th\udce9.mkv": b"broken"})
    summaries = {name: row.get("summary") for name, row in batch(folder, tmp_path / "out").items()}
    assert summaries == {"caf\udce9.mkv": "Said inside.", "th\udce9.mkv": None}


def test_only_rows_whose_subtitles_or_crops_changed_are_done_again(video, tmp_path, monkeypatch):
    folder, out = (
        fill(tmp_path / "clips", {"a.mkv": video, "b.mkv": video, "b.srt": srt("One.")}),
        tmp_path / "out",
    )
    written, write = [], LeadWriter.write
    monkeypatch.setattr(LeadWriter, "write", lambda self, batch: written.extend(batch) or write(self, batch))
    batch(folder, out)
    fill(folder, {"b.srt": srt("Another.")})
    assert batch(folder, out)["b.mkv"]["summary"] == "Another."
    crop = out / batch(folder, out, "--aspect=1:1")["a.mkv"]["covers"][0]["crops"]["1:1"]
    crop.unlink()
    batch(folder, out, "--aspect=1:1")
    assert Image.open(crop).size == (72, 72)
    assert "".join(story.row.id[0] for story in written) == "ab" + "b" + "ab" + "a"


def test_a_manifests_row_may_have_a_transcript_or_only_a_video(video, tmp_path):
    rows = "a,An article.,v.mkv,lost.srt\nb,,v.mkv,t.srt\nc,,,We spoke.\nd,,v.mkv,\ne,,,\n"
    files = {"v.mkv": video, "t.srt": srt("From a file."), "rows.csv": f"id,content,video,Transcript\n{rows}"}
    found = batch(fill(tmp_path, files) / "rows.csv", tmp_path / "out").values()
    expected = ["An article.", "From a file.", "We spoke.", "Said inside.", "the article is empty"]
    assert [row.get("summary") or row["error"] for row in found] == expected
    shutil.rmtree(tmp_path / "out")
    assert [isinstance(row, BadRow) for row in read_manifest(tmp_path / "rows.csv")] == [False] + [True] * 4


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_an_article_under_another_name_is_never_passed_over_for_the_speech(video, tmp_path, name):
    def manifest(**row):
        as_json = str(row).replace("'", '"')
        text = f"{','.join(row)}\n{','.join(row.values())}\n" if name.endswith("csv") else as_json
        return fill(tmp_path, {"v.mkv": video, name: text}) / name

    assert batch(manifest(video="v.mkv"), tmp_path / "out")["1"]["summary"] == "Said inside."
    done = command(
        "summarize", "--batch", manifest(video="v.mkv", story="Text."), "--out", tmp_path, "--writer=lead"
    )
    assert done.code == 1 and "--column content=NAME" in done.err


def test_a_missing_model_ends_the_batch_with_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdims.writers.auto.DEFAULT_HEADLINE_MODEL", str(tmp_path / "lost"))
    folder = fill(tmp_path / "texts", dict.fromkeys(["a.txt", "b.txt"], SENTENCES))
    done = command("summarize", "--batch", folder, "--headline", "--out", tmp_path / "out")
    assert (done.code, done.err.count("\n")) == (1, 1) and "cannot load" in done.err
