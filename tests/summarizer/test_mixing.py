"""Any writer goes with any cover chooser."""

import json
from functools import cache

import numpy as np
import pytest

from fastdims import InputError, Summarizer
from fastdims.covers import CHOOSERS
from fastdims.covers.clearest import ClearestChooser
from fastdims.data.manifest import Row
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Predictor
from fastdims.settings import Decoding
from fastdims.training.loop import train
from fastdims.video.runs import decode_frames
from fastdims.writers import WRITERS
from fastdims.writers.pretrained import TextSummarizer
from fastdims.writers.writer import Draft, Writer
from tests.corpora import TINY, feature_rows, text_model, video_model, video_rows, write_rows
from tests.corpora import fastdims as command
from tests.pretrained.tiny import prose
from tests.writers.tiny import save_instruction_model

ARTICLE = prose(8)


@pytest.fixture(scope="module")
def video():
    return video_rows()[0]["video"]


@pytest.fixture(scope="module")
def result_of(bart, siglip, video, tmp_path_factory):
    names = {
        "dims": {"model": video_model()},
        "auto": {"summarizer": bart},
        "pretrained": {"summarizer": bart},
        "headline": {"summarizer": save_instruction_model(tmp_path_factory.mktemp("instructed"))},
        "image-text": {"image_text_model": siglip},
    }

    @cache
    def result_of(writer, chooser):
        models = names.get(writer, {}) | names.get(chooser, {})
        return Summarizer.load(writer=writer, chooser=chooser, **models)(ARTICLE, video, covers=2)

    return result_of


@pytest.fixture
def encoded(monkeypatch):
    """The batches that DIMS models encode."""
    video_model()
    batches, encode = [], DIMS.encode
    monkeypatch.setattr(DIMS, "encode", lambda model, batch: batches.append(batch) or encode(model, batch))
    return batches


@pytest.mark.parametrize("chooser", CHOOSERS)
@pytest.mark.parametrize("writer", WRITERS)
def test_the_summary_is_the_writers_and_the_covers_are_the_choosers(result_of, writer, chooser):
    result = result_of(writer, chooser)
    assert result.summary == result_of(writer, "clearest").summary
    assert bool(result.summary) == (writer != "none")
    assert result.to_dict()["covers"] == result_of("none", chooser).to_dict()["covers"]
    assert [cover.score is None for cover in result.covers] == [chooser == "clearest"] * 2


def test_a_model_that_does_both_jobs_searches_once_and_reads_again_only_to_refine(video, monkeypatch):
    summarizer, reads, searches = Summarizer.from_pretrained(video_model()), [], []
    search = Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda *a, **k: searches.append(a) or search(*a, **k))
    for module in ("fastdims.video.reader", "fastdims.video.drawing"):
        monkeypatch.setattr(
            f"{module}.decode_frames", lambda *a, **k: reads.append(a) or decode_frames(*a, **k)
        )
    result = summarizer(ARTICLE, video)
    assert result.summary and result.covers[0].image()
    assert (len(reads), len(searches)) == (2, 1)


def test_a_long_video_does_not_pad_the_others_to_its_length(tmp_path, encoded):
    rows = feature_rows(tmp_path, 63)
    train(write_rows(tmp_path / "rows.jsonl", rows), None, tmp_path / "model", TINY | {"epochs": 1})
    random = np.random.default_rng(0)
    for name, frames in (("short", 10), ("long", 5000)):
        np.save(tmp_path / f"{name}.npy", random.normal(size=(frames, 4)))
    files = [tmp_path / "short.npy"] * 30 + [tmp_path / "long.npy"] + [tmp_path / "short.npy"] * 33
    summarizer = Summarizer.from_pretrained(tmp_path / "model", "cpu")
    encoded.clear()
    results = summarizer(["w1 w2 w3"] * 64, files)
    assert sorted(batch.frames.shape[:2] for batch in encoded) == [(1, 5000), (63, 10)]
    for index in (0, 30):
        assert results[index].covers[0].index == summarizer("w1 w2 w3", files[index]).covers[0].index


def test_the_command_gives_a_text_model_the_covers_of_an_image_text_model(siglip, video, result_of, tmp_path):
    (tmp_path / "article.txt").write_text(ARTICLE)
    inputs = video, "--article", tmp_path / "article.txt", "--out", tmp_path, "--json"
    done = command("summarize", *inputs, "--model", text_model(), "--image-text-model", siglip)
    result = json.loads(done.out)
    assert result["summary"] == Summarizer.from_pretrained(text_model())(ARTICLE).summary
    assert result["covers"][0]["index"] == result_of("none", "image-text").covers[0].index


def test_covers_need_no_article(siglip, video, tmp_path):
    done = command("summarize", video, "--writer=none", "--chooser=clearest", "--out", tmp_path, "--json")
    result = json.loads(done.out)
    assert (result["summary"], len(result["covers"]), "notes" in result) == ("", 1, False)


def test_with_nothing_to_say_the_summary_is_empty_and_a_note_says_so(bart, siglip, video):
    result = Summarizer.untrained(bart, siglip)(None, video)
    assert result.summary == "" and result.covers[0].score is not None
    assert "no audio track" in result.notes[0] and "by its looks alone" in result.notes[1]


def test_set_and_config_change_a_pretrained_writers_search(bart, tmp_path):
    (tmp_path / "article.txt").write_text(ARTICLE)
    (tmp_path / "search.toml").write_text("[search]\nbeams = 3\nmin_length = 6\n")
    options = "--summarizer", bart, "--config", tmp_path / "search.toml", "--set", "max_length=9"
    summary = command("summarize", "--article", tmp_path / "article.txt", *options).out.strip()
    assert [summary] == TextSummarizer(bart, decoding=Decoding(beams=3, min_length=6, max_length=9))(
        [ARTICLE]
    )
    assert [summary] != TextSummarizer(bart)([ARTICLE])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"writer": "best"}, "must be one of auto, dims, pretrained, headline, lead, none"),
        ({"writer": "dims"}, "needs a trained model"),
        ({"writer": "lead", "summarizer": "bart"}, "takes --summarizer"),
        ({"model": "m", "summarizer": "bart", "image_text_model": "siglip"}, "takes --model"),
        ({"writer": "lead", "source_length": 9}, "takes text.source_length"),
        ({"writer": "none", "beams": 2}, "takes beams"),
        ({"writer": "lead", "beams": 2}, "beams is not a setting of the lead writer"),
        ({"n_best": 2}, "n_best is not a setting of the pretrained writer"),
        ({"beam": 2}, "did you mean beams"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Summarizer.load(**options)


@pytest.mark.parametrize(
    ("article", "max_length", "lead"),
    [
        ("Dr. Lee opened\nthe bridge, at last. Crowds came.", 30, "Dr. Lee opened the bridge, at last."),
        ("大桥今天通车。市民前来参观。", 30, "大桥今天通车。"),
        ("one two three four", 3, "one two three…"),
    ],
)
def test_the_lead_sentence(article, max_length, lead):
    assert Summarizer.untrained(writer="lead", max_length=max_length)(article).summary == lead


def test_a_writer_of_the_users_own_is_spared_the_rows_that_failed_before_it(video):
    class Shouting(Writer):
        identity = "shouting"

        def check(self, story):
            if story.text.isupper():
                raise InputError("loud enough")

        def write(self, stories):
            written.extend(story.text for story in stories)
            return [Draft(story.text.upper()) for story in stories]

    written = []
    rows = [Row(1, "", "A"), Row(2, "", "b", video="missing.mp4"), Row(3, "", "c", video=video)]
    loud, missing, good = Summarizer(Shouting(), ClearestChooser()).each(rows)
    assert (str(loud), "missing.mp4" in str(missing)) == ("loud enough", True)
    assert (good.summary, len(good.covers), written) == ("C", 1, ["c"])
