"""`evaluate --untrained`, against scores that are worked out by hand."""

import json

import numpy as np
import pytest
from PIL import Image

from fastdims import Summarizer
from fastdims.summarizer.evaluation import evaluate_summarizer, has_headlines
from tests.corpora import fastdims as command
from tests.corpora import read_rows, text_model, text_rows, write_rows
from tests.pretrained.tiny import prose, scene, write_video

PLAIN = "--untrained", "--writer=lead", "--chooser=clearest"
BLACK = np.zeros((72, 128, 3))


def save(path, picture):
    Image.fromarray(picture.astype(np.uint8)).save(path)
    return path.name


def means(report, system):
    return {name: score["mean"] for name, score in report["systems"][system].items()}


def test_summaries_and_covers_get_the_scores_that_follow_from_them(tmp_path):
    frames = [save(tmp_path / f"{n}.png", picture) for n, picture in enumerate([BLACK, scene(1), BLACK])]
    rows = [
        {"content": "Rain fell hard today. More.", "title": "Rain fell", "frames": frames, "cover_index": 1},
        {"content": "Snow. More.", "title": "Sun", "frames": frames, "cover_index": 2},
        {"content": "Wind. More.", "title": "Wind"},
        {"content": "No title.", "title": ""},
        {"content": "Lost.", "title": "Lost", "frames": ["lost.png"], "cover_index": 0},
    ]
    data, predictions = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "predictions.jsonl"
    for _ in range(2):  # its own predictions may be replaced
        done = command("evaluate", *PLAIN, "--no-headline", data, "--json", "--predictions", predictions)
    report = json.loads(done.out)
    assert (report["rows"], report["cover_rows"], report["skipped"]) == (3, 2, 2)
    assert "row 4: the title is empty" in done.err and "row 5: " in done.err
    ours = means(report, "Untrained")
    assert ours["word_rouge1"] == pytest.approx(100 * (2 / 3 + 0 + 1) / 3)
    assert ours["word_rouge1"] == means(report, "Lead")["word_rouge1"]
    # The second cover is one of two blank frames, which tie for ranks 2 and 3.
    assert (ours["recall@1"], ours["recall@2"]) == (0.5, 0.75)
    assert ours["map"] == pytest.approx((1 + (1 / 2 + 1 / 3) / 2) / 2)
    assert [(row["summary"], row.get("cover_index")) for row in read_rows(predictions)] == [
        ("Rain fell hard today.", 1),
        ("Snow.", 1),
        ("Wind.", None),
    ]


def test_the_baselines_are_those_beside_a_trained_model(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", text_rows(20))
    trained, untrained = (
        json.loads(command("evaluate", *how, data, "--json").out) for how in ([text_model()], PLAIN)
    )
    for name in "Lead", "TextRank":
        assert untrained["systems"][name] == trained["systems"][name]
    assert "20 rows, written as headlines" in command("evaluate", *PLAIN, data).out


def test_a_videos_candidates_are_ten_even_frames_and_its_subtitles_are_its_text(tmp_path):
    (tmp_path / "said.srt").write_text("1\n00:00:00,100 --> 00:00:00,900\nThe ferry left.\n")
    write_video(
        tmp_path / "v.mkv", [BLACK] * 18 + [scene(1)] * 3 + [BLACK] * 9, subtitles=tmp_path / "said.srt"
    )
    covers = [
        {"cover_index": 6},
        {"cover": save(tmp_path / "cover.png", scene(1))},
        {"cover": save(tmp_path / "other.png", scene(2))},
        {"cover_index": 10},
    ]
    data = write_rows(
        tmp_path / "rows.jsonl", [{"video": "v.mkv", "title": "The ferry left", **c} for c in covers]
    )
    report = json.loads(command("evaluate", *PLAIN, data, "--json", "--set=backbone=pixels").out)
    counts = [report[name] for name in ("cover_rows", "unmatched_covers", "skipped", "most_candidates")]
    assert counts == [2, 1, 1, 10]
    assert (means(report, "Untrained")["recall@1"], means(report, "Untrained")["word_rougeL"]) == (1, 100)


def test_prepared_data_keeps_its_own_candidates(tmp_path):
    write_video(tmp_path / "v.mp4", [BLACK] * 20 + [scene(1)] * 10)
    row = {"content": "Rain.", "title": "Rain", "video": "v.mp4", "cover_index": 2}
    data, prepared = write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "prepared"
    command("prepare", data, "--out", prepared, "--backbone=pixels", "--set=count=3")
    report = json.loads(command("evaluate", *PLAIN, prepared, "--json").out)
    assert (report["most_candidates"], means(report, "Untrained")["recall@1"]) == (3, 1)


def test_the_first_in_rank_is_the_cover_that_summarize_gives(bart, siglip, tmp_path):
    frames = [save(tmp_path / f"{seed}.png", scene(seed)) for seed in range(6)]
    rows = [{"content": prose(8, n), "title": prose(4), "frames": frames, "cover_index": 0} for n in range(3)]
    summarizer = Summarizer.untrained(bart, siglip)
    evaluate_summarizer(
        summarizer, write_rows(tmp_path / "rows.jsonl", rows), predictions=tmp_path / "p.jsonl"
    )
    for row, predicted in zip(rows, read_rows(tmp_path / "p.jsonl"), strict=True):
        result = summarizer(row["content"], [tmp_path / name for name in frames])
        assert (predicted["summary"], predicted["cover_index"]) == (result.summary, result.covers[0].index)


def test_long_titles_are_not_headlines(tmp_path):
    for words, expected in (8, True), (40, False):
        assert (
            has_headlines(write_rows(tmp_path / "a.jsonl", [{"content": "A.", "title": "word " * words}]))
            == expected
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["DATA"], "give MODEL DATA, or --untrained DATA"),
        (["--untrained", "model", "DATA"], "give MODEL DATA, or --untrained DATA"),
        (["model", "DATA", "--headline"], "--headline goes with --untrained"),
        (["--untrained", "DATA", "--checkpoints"], "goes with a MODEL"),
        (["--untrained", "DATA", "--writer=none", "--chooser=clearest"], "no row has a cover"),
        ([*PLAIN, "DATA", "--predictions", "DATA"], "would replace an input"),
    ],
)
def test_bad_arguments_give_one_line(tmp_path, arguments, cause):
    data = write_rows(tmp_path / "rows.jsonl", text_rows(2))
    done = command("evaluate", *(data if argument == "DATA" else argument for argument in arguments))
    assert done.code and done.err.count("\n") == 1 and cause in done.err
