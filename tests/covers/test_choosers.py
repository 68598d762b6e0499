import numpy as np
import pytest
import torch
from PIL import Image

from fastdims import Summarizer
from fastdims.backbones.image_text import ImageTextModel
from fastdims.covers import CHOOSERS
from fastdims.covers.matching import ImageTextChooser
from fastdims.video import probe, read_frames
from tests.corpora import video_model
from tests.pretrained.tiny import as_frames, cut_short, scene, write_video

BLACK = np.zeros_like(scene(0))


@pytest.fixture
def model(siglip):
    return ImageTextModel(siglip, "cpu", torch.float32)


@pytest.fixture(params=CHOOSERS)
def summarizer(request, siglip):
    names = {"dims": {"model": video_model()}, "image-text": {"image_text_model": siglip}}
    return Summarizer.load(writer="lead", chooser=request.param, **names.get(request.param, {}))


def test_matched_covers_are_sound_and_in_the_order_of_their_cosines(model, tmp_path):
    shots = [BLACK, scene(1), scene(2), BLACK, scene(3), scene(4)]
    film = write_video(tmp_path / "film.mp4", [picture for picture in shots for _ in range(10)])
    covers = Summarizer(None, ImageTextChooser(model))("the red boat", film, covers=3).covers
    cosines = (
        model.embed_images(read_frames(film, range(5, 60, 10)).data) @ model.embed_texts(["the red boat"])[0]
    )
    best = sorted((1, 2, 4, 5), key=lambda shot: -cosines[shot])[:3]
    assert [cover.index // 10 for cover in covers] == best
    assert [cover.score for cover in covers] == pytest.approx(cosines[best].tolist(), abs=2e-3)
    assert [cover.seconds for cover in covers] == pytest.approx([cover.index / 10 for cover in covers])


def test_more_images_than_are_read_at_once(model, tmp_path):
    pictures = [scene(seed).round().astype(np.uint8) for seed in range(40)]
    cosines = model.embed_images(as_frames(pictures)) @ model.embed_texts(["the red boat"])[0]
    files = [tmp_path / f"{rank}.png" for rank in range(40)]
    for file, index in zip(files, cosines.argsort(), strict=True):
        Image.fromarray(pictures[index]).save(file)
    [cover] = Summarizer(None, ImageTextChooser(model))("the red boat", files).covers
    assert (cover.index, cover.source) == (39, files[39])
    assert cover.score == pytest.approx(cosines.max().item(), abs=1e-5)


def test_a_video_that_is_black_at_every_candidate_gives_what_it_does_show(summarizer, tmp_path):
    pictures = [scene(1) if 197 <= index < 203 else BLACK for index in range(600)]
    [cover] = summarizer("the red boat", write_video(tmp_path / "dark.mp4", pictures)).covers
    assert 197 <= cover.index < 203


def test_a_video_that_shows_nothing_still_has_a_cover(summarizer, tmp_path):
    assert (
        len(summarizer("the red boat", write_video(tmp_path / "black.mp4", [BLACK] * 9), covers=2).covers)
        == 1
    )


def test_the_note_on_a_file_that_ends_early_reaches_the_result_once(summarizer, tmp_path):
    video = cut_short(write_video(tmp_path / "stopped.mkv", [scene(seed) for seed in range(30)]))
    [note] = probe(video).notes
    result = summarizer("the red boat", video, covers=7)
    assert result.covers and result.notes.count(note) == 1
