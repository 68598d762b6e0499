import json
import shutil
from html.parser import HTMLParser

import av
import numpy as np
import pytest
from PIL import Image

from fastdims import InputError, Summarizer
from fastdims.covers.cover import Cover
from fastdims.inference.story import Attention
from fastdims.summarizer.batch import summarize_manifest
from fastdims.summarizer.page import render
from fastdims.summarizer.pictures import Picture
from fastdims.summarizer.result import Result
from fastdims.training.evaluation import evaluate
from tests.corpora import read_rows, text_model, video_model, video_rows, videos, write_rows


@pytest.fixture(scope="module")
def summarizer():
    return Summarizer.from_pretrained(video_model(), "cpu")


def test_one_by_one_in_a_list_and_in_evaluation_give_the_same(summarizer, tmp_path):
    rows = video_rows()
    evaluate(video_model(), videos() / "test.jsonl", predictions=tmp_path / "out.jsonl", device="cpu")
    *listed, bare = summarizer(
        [row["content"] for row in rows] + ["No video"], [r["video"] for r in rows] + [None]
    )
    for row, together, evaluated in zip(rows, listed, read_rows(tmp_path / "out.jsonl"), strict=True):
        alone = summarizer(row["content"], row["video"])
        assert alone.summary == together.summary == evaluated["summary"]
        assert alone.covers[0].index == together.covers[0].index
        assert alone.covers[0].score == pytest.approx(
            evaluated["cover_scores"][alone.covers[0].index // 3], abs=1e-4
        )
    assert (bare.summary, bare.covers) == (summarizer("No video").summary, [])


def test_covers_are_the_frames_that_they_say_at_full_resolution(summarizer):
    row = video_rows()[0]
    with av.open(row["video"]) as container:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    result = summarizer(row["content"], row["video"], covers=7)
    assert result.summary == summarizer(row["content"], row["video"]).summary
    assert len({cover.index // 3 for cover in result.covers}) == 7
    for cover in result.covers:
        seconds, pixels = frames[cover.index]
        assert cover.seconds == pytest.approx(seconds)
        assert np.abs(np.asarray(cover.image()) - pixels.astype(int)).mean() < 2


def test_images_as_candidates(summarizer):
    images = [row["cover"] for row in video_rows()]
    (cover,) = summarizer("A kite", images).covers
    assert (str(cover.source), cover.seconds) == (images[cover.index], None)


def test_a_text_only_model_does_not_pass_off_a_cover_as_its_choice():
    result = Summarizer.from_pretrained(text_model())("w1 w2 w3", video_rows()[0]["video"])
    assert [cover.score for cover in result.covers] == [None]
    assert "not trained to choose covers" in result.notes[0]


def test_a_long_or_foreign_article_is_reported():
    summarizer = Summarizer.from_pretrained(text_model(), source_length=5, n_best=3)
    assert summarizer("w1 " * 9).notes == ["The article has 9 words; the model read the first 5."]
    assert "another language" in summarizer("香港失业率上升").notes[0]
    assert len(summarizer("w1 w2").alternatives) == 2
    with pytest.raises(InputError, match="fixed when the model was trained"):
        Summarizer.from_pretrained(text_model(), hidden_size=4)


@pytest.mark.parametrize(
    ("article", "video", "cause"),
    [
        (" ", None, "empty"),
        (["a", ""], None, "article 1: .*empty"),
        (["a"], "v.mp4", "list"),
        ("a", "v.mp4", "v.mp4"),
    ],
)
def test_bad_calls(summarizer, article, video, cause):
    with pytest.raises(InputError, match=cause):
        summarizer(article, video)


def test_a_hub_name_is_fetched_without_its_checkpoints(monkeypatch):
    asked = []

    def snapshot_download(name, revision, allow_patterns):
        asked.append(
            (name, "model.safetensors" in allow_patterns, any("*" in file for file in allow_patterns))
        )
        return text_model()

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert Summarizer.from_pretrained("owner/model")("w1 w2").summary
    assert asked == [("owner/model", True, False)]


def test_with_no_model_pretrained_ones_answer(tmp_path):
    pytest.importorskip("transformers")
    from tests.pretrained.tiny import prose, save_bart, save_image_text

    save_bart(tmp_path / "bart")
    save_image_text(tmp_path / "siglip")
    summarizer = Summarizer.untrained(str(tmp_path / "bart"), str(tmp_path / "siglip"))
    rows = video_rows()
    for result in summarizer([prose(2)] * 2, [rows[0]["video"], [row["cover"] for row in rows]], covers=2):
        assert result.summary == prose(2)  # too short to shorten
        assert [-1 <= cover.score <= 1 for cover in result.covers] == [True, True]


def test_a_batch_resumes_and_a_bad_row_costs_only_itself(summarizer, tmp_path, monkeypatch):
    rows, out, seen = video_rows(), tmp_path / "out", []
    rows[0]["id"], good_video = "../escape", rows[1]["video"]
    rows[1]["video"] = str(tmp_path / "broken.mp4")
    (tmp_path / "broken.mp4").write_text("not a video")
    manifest = write_rows(tmp_path / "rows.jsonl", [*rows, {"content": ""}])
    stopping = Summarizer.from_pretrained(video_model(), "cpu")
    shortlist = stopping.chooser.shortlist

    def stop_at_the_second_window(stories, count):
        seen.append([story.row.number for story in stories])
        if len(seen) == 2:
            raise KeyboardInterrupt
        return shortlist(stories, count)

    stopping.chooser.window, stopping.chooser.shortlist = 3, stop_at_the_second_window
    with pytest.raises(KeyboardInterrupt):
        summarize_manifest(stopping, manifest, out)
    with (out / "journal/0.jsonl").open("a") as journal:
        journal.write('["cut sho')
    assert summarize_manifest(stopping, manifest, out)[1:] == (4, 2)
    results = read_rows(out / "summaries.jsonl")
    assert [result.get("row") for result in results] == [None, 2, None, None, None, 6]
    assert results[2]["summary"] == summarizer(rows[2]["content"], rows[2]["video"]).summary
    assert (out / results[0]["covers"][0]["path"]).resolve().parent == out / "covers"

    shutil.copy(good_video, rows[1]["video"])
    assert summarize_manifest(stopping, manifest, out)[1:] == (5, 1)
    assert seen == [[1, 2, 3], [4, 5], [2, 4, 5], [2]]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_the_page_holds_everything_itself(summarizer, tmp_path):
    row = video_rows()[0]
    result = summarizer(row["content"], row["video"], covers=2, explain=True)
    page = Page(result.save(tmp_path).read_text("utf-8"))
    assert "".join(piece for piece, _ in result.copied) == result.summary
    assert "".join(result.attention.words) == row["content"]
    np.testing.assert_allclose(np.sum(result.attention.weights, axis=1), [1, 1], rtol=1e-4)
    assert len(page.all("span")) == 2 * len(result.attention.words)
    assert [image["src"][:11] for image in page.all("img")] == ["data:image/"] * (2 + 10)
    saved = json.loads((tmp_path / "summary.json").read_text())["covers"]
    assert [Image.open(tmp_path / cover["path"]).size for cover in saved] == [(256, 144)] * 2


def test_text_stays_text_and_copied_words_are_marked(tmp_path):
    text = '</title><script>alert("{{ 7 * 7 }}")<img src=x>'
    attention = Attention([text], [[1.0]], [[]], [text])
    cover = Cover(tmp_path / "<script>.jpg", 0, None, None)
    result = Result(text, [cover], [text], [text], text, [(text, 0.9), (" mine", 0.1)], attention)
    page = Page(render(result, [Picture(result.covers[0], Image.new("RGB", (4, 4)), {})]))
    assert (len(page.all("script")), len(page.all("img"))) == (0, 1)
    assert page.text.count(text) == 7
    assert [mark for mark in page.all("mark") if mark] == [{"title": "90% copied"}]
