import json

import numpy as np
import pytest
from PIL import Image

from fastdims.concepts import detect_shots, read_concepts, read_dataset, read_subtitle_stream
from fastdims.errors import InputError
from tests.io.conftest import saved  # noqa: F401
from tests.pretrained.tiny import scene, write_video

# ruff: noqa: F811 (the fixture is imported)


def test_a_video_with_no_subtitles_says_nothing(corpus):
    assert read_subtitle_stream(corpus / "videos/101/v0.mp4") == []


def test_shots_end_at_cuts_and_not_in_motion_and_long_takes_are_split(tmp_path):
    pan = [np.roll(scene(1, 36, 64), 3 * step, axis=1) for step in range(24)]
    video = write_video(tmp_path / "a.mp4", [scene(0, 36, 64)] * 16 + pan + [scene(2, 36, 64)] * 320, rate=8)
    assert detect_shots(video) == [(0, 2), (2, 5), (5, 25), (25, 45)]
    assert detect_shots(write_video(tmp_path / "b.mp4", [scene(0)])) == [(0, 0.1)]


def test_a_dissolve_ends_a_shot(tmp_path):
    shares = np.clip(np.arange(-28, 36) / 8, 0, 1)
    video = write_video(tmp_path / "a.mp4", [scene(0) + s * (scene(1) - scene(0)) for s in shares], rate=8)
    assert detect_shots(video) == [(0, 4), (4, 8)]


def test_concept_lists(saved):
    expected = ["sauté onions, then garlic", "2 eggs"]
    assert (
        read_concepts(saved("- sauté  onions, then garlic\n\n2. 2 eggs \n2 eggs", encoding="utf-16"))
        == expected
    )
    assert read_concepts(saved(json.dumps(expected), "a.json")) == expected
    assert read_concepts(saved(json.dumps({"concepts": expected}), "a.json")) == expected
    assert read_concepts(saved("n;Concept\n1;" + "\n2;".join(expected), "a.csv")) == expected
    with pytest.raises(InputError, match="has 0 concepts"):
        read_concepts(saved("\n \n"))


def test_youcook2_annotations_find_their_videos_and_transcripts(videos, corpus):
    assert [video.id for video in videos["validation"]] == ["v6", "v7"]
    first = videos["training"][0]
    assert first.path == corpus / "videos/101/v0.mp4"
    assert first.spoken() == (corpus / "videos/101/v0.txt").read_text()
    assert first.reference == "A red wall. The green door opens. Blue river."
    with pytest.raises(InputError, match="--videos"):
        read_dataset(corpus / "annotations.json")
    with pytest.raises(InputError, match="no testing videos, only training, validation"):
        read_dataset(corpus / "annotations.json", "testing")


def test_rows_with_images(saved, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    steps = [
        {"segment": [5, 6], "sentence": "fry", "frame": None},
        {"segment": [0, 1], "Sentence": "chop", "frame": "a.png"},
    ]
    row = {"id": 7, "steps": steps, "transcript": ["so", "there"]}
    [video] = read_dataset(saved(json.dumps(row)), "training")
    assert (video.id, video.spoken(), video.reference) == ("7", "so there", "Chop. Fry.")
    assert [step.frames for step in video.shown_steps] == [[tmp_path / "a.png"]]
    with pytest.raises(InputError, match=r"row 2, step 2: .*b\.png: no such file"):
        read_dataset(saved(json.dumps(row) + "\n" + json.dumps(row).replace("a.png", "b.png")))
