import json
import re

import numpy as np
import pytest
from safetensors.torch import load_file

from fastdims.errors import InputError
from fastdims.training import baselines
from fastdims.training.evaluation import evaluate
from fastdims.training.metrics import bootstrap_interval, ranking, rouge
from tests.corpora import (
    TINY,
    as_options,
    fastdims,
    feature_rows,
    read_rows,
    text_model,
    text_rows,
    video_model,
    video_rows,
    write_rows,
)


def test_rouge_of_chinese_against_counts_by_hand():
    # 香港|失业率|创新|高 and 香港|失业率|下降: 8 and 7 characters, of which the first 5 are shared.
    pair = ["香港失业率，创新高"], ["香港失业率下降！"]
    expected = [[5 / 7, 5 / 8, 2 / 3], [4 / 6, 4 / 7, 8 / 13], [5 / 7, 5 / 8, 2 / 3]]
    np.testing.assert_allclose(rouge(*pair, "character")[0], expected)
    np.testing.assert_allclose(rouge(*pair)[0, :, 0], [2 / 3, 1 / 2, 2 / 3])
    assert (rouge(pair[0], pair[0]) == 1).all()
    assert rouge(["2020年北京下雪"], ["上海股市2020点"])[0, 0, 2] < 0.3
    assert not rouge(["标题"], [""]).any()


def test_rouge_of_english_is_the_librarys_own():
    from rouge_score.rouge_scorer import RougeScorer

    pair = "The cat sat on the mat, twice.", "the Cat was on a mat"
    expected = list(RougeScorer(["rouge1", "rouge2", "rougeL"]).score(*pair).values())
    np.testing.assert_allclose(rouge([pair[0]], [pair[1]])[0], expected)


def test_ranking_and_ties():
    scores = np.array([[0.1, 0.9, 0.5, -np.inf], [0.3, 0.2, 0.1, 0.0], [1, 1, 2, 0], [np.nan, 0, 1, 2]])
    expected = [[1 / 2, 0, 1, 1], [1, 1, 1, 1], [(1 / 2 + 1 / 3) / 2, 0, 0.5, 1], [1 / 4, 0, 0, 1]]
    np.testing.assert_allclose(ranking(scores, np.array([2, 0, 1, 0])), expected)


def test_the_interval_is_that_of_the_normal_approximation():
    values = np.random.default_rng(1).normal(size=(900, 1))
    margin = 1.96 * values.std() / 30
    np.testing.assert_allclose(bootstrap_interval(values)[:, 0] - values.mean(), [-margin, margin], rtol=0.15)


def test_baselines():
    article = "Good evening. Rain fell today. Rain and floods closed roads today. Floods closed schools."
    assert baselines.lead(article) == "Good evening."
    assert baselines.text_rank(article) == "Rain and floods closed roads today."
    assert baselines.text_rank("……") == "……"
    counts, covers = np.full(4, 10), np.array([3, 3, 3, 7])
    harmonic = sum(1 / rank for rank in range(1, 11))
    for scores, expected in (
        (baselines.chance(counts), [harmonic / 10, 0.1, 0.2, 0.5]),
        (baselines.best_position(counts, covers), [7 / 8, 0.75, 1, 1]),
    ):
        np.testing.assert_allclose(ranking(np.tile(scores, (4, 1)), covers).mean(0), expected)


def test_the_report_follows_from_the_predictions(tmp_path):
    rows = video_rows()
    data = write_rows(tmp_path / "rows.jsonl", [*rows, rows[0] | {"video": "missing.mp4"}])
    done = fastdims("evaluate", video_model(), data, "--json", "--predictions", tmp_path / "out.jsonl")
    report, predicted = json.loads(done.out), read_rows(tmp_path / "out.jsonl")
    assert (report["rows"], report["skipped"]) == (5, 1) and "row 6" in done.err
    assert list(report["systems"]) == ["DIMS", "Lead", "TextRank", "Chance", "Best position"]
    assert [row["id"] for row in predicted] == [row["id"] for row in rows]
    ranks = [
        sorted(own["cover_scores"], reverse=True).index(own["cover_scores"][row["answers"]["shot"]]) + 1
        for own, row in zip(predicted, rows, strict=True)
    ]
    f1 = rouge([row["title"] for row in rows], [own["summary"] for own in predicted], "character")[:, 2, 2]
    scores = report["systems"]["DIMS"]
    assert scores["map"]["mean"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert scores["character_rougeL"]["mean"] == pytest.approx(100 * f1.mean())
    assert "R10@5" in fastdims("evaluate", video_model(), data).out


def test_other_candidates_are_refused_only_where_they_would_move_a_label(tmp_path):
    rows = video_rows()
    by_image = write_rows(tmp_path / "images.jsonl", rows)
    by_index = write_rows(tmp_path / "indices.jsonl", [row | {"cover_index": 3} for row in rows])
    assert evaluate(video_model(), by_image, {"count": 20})["most_candidates"] == 20
    assert evaluate(video_model(), by_index, {"count": 10, "step": 2})["cover_rows"] == len(rows)
    for changes in ({"count": 20}, {"sampler": "every_nth"}):
        with pytest.raises(InputError, match="row 1: its cover_index"):
            evaluate(video_model(), by_index, changes)


@pytest.mark.parametrize(("counts", "heading"), [((10, 10), "R10@1"), ((3, 3), "R3@1"), ((3, 10), "R@1")])
def test_recall_is_named_by_the_candidates_that_there_are(tmp_path, counts, heading):
    row = video_rows()[0]
    rows = [row | {"video": None, "frames": [row["cover"]] * count, "cover_index": 0} for count in counts]
    shown = fastdims("evaluate", video_model(), write_rows(tmp_path / "rows.jsonl", rows)).out
    assert re.findall(r"R\d*@1", shown) == [heading]
    assert ("among 3 to 10 candidates" in shown) == (heading == "R@1")


def test_predictions_replace_only_predictions(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", text_rows(3))
    other = write_rows(tmp_path / "other.jsonl", text_rows(4))
    (tmp_path / "link.jsonl").hardlink_to(data)
    for path, cause in ((other, "in the way"), (tmp_path / "link.jsonl", "an input")):
        with pytest.raises(InputError, match=cause):
            evaluate(text_model(), data, predictions=path)
    for rows in (data, other):
        evaluate(text_model(), rows, predictions=tmp_path / "predicted.jsonl")
    assert len(read_rows(tmp_path / "predicted.jsonl")) == 4


def test_the_ablations_have_their_own_tasks_and_are_not_trained_twice(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", feature_rows(tmp_path, 8))
    command = "ablate", data, "--valid", data, "--test", data, "--out", tmp_path, "--json", *as_options(TINY)
    first, second = fastdims(*command), fastdims(*command)
    assert first.out == second.out and "Epoch" not in second.err
    systems = json.loads(first.out)["systems"]
    tasks = {
        name: ("word_rouge1" in scores, "map" in scores)
        for name, scores in systems.items()
        if "DIMS" in name or name == "PG"
    }
    assert tasks == dict.fromkeys(["DIMS", "DIMS-G", "DIMS-S"], (True, True)) | {
        "PG": (True, False),
        "DIMS-textual summary": (True, False),
        "DIMS-cover frame": (False, True),
    }
    assert not json.loads((tmp_path / "dims-g/config.json").read_text())["model"]["global_attention"]
    parts = {name.split(".")[0] for name in load_file(tmp_path / "pg/model.safetensors")}
    assert parts == {"embedding", "text_encoder", "decoder"}
