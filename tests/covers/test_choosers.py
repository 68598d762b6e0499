from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from fastdims import Summarizer
from fastdims.backbones.image_text import ImageTextModel
from fastdims.covers import CHOOSERS
from fastdims.covers.faces import can_find_faces
from fastdims.covers.image_files import ImageFiles
from fastdims.covers.matching import ImageTextChooser
from fastdims.video import probe, read_frames
from tests.corpora import video_model
from tests.covers.faces import with_face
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


def test_a_short_shot_in_a_long_take_is_a_candidate(summarizer, tmp_path):
    pictures = [scene(2) if 302 <= index < 314 else scene(1) for index in range(600)]
    covers = summarizer("the red boat", write_video(tmp_path / "film.mp4", pictures), covers=2).covers
    assert sorted(302 <= cover.index < 314 for cover in covers) == [False, True]


def test_the_few_sharp_frames_of_a_shot_are_found(summarizer, tmp_path):
    smeared = np.mean([np.roll(scene(1), shift, axis=1) for shift in range(-3, 4)], axis=0)
    pictures = [scene(1) if index % 20 in (6, 7) else smeared for index in range(480)]
    [cover] = summarizer("the red boat", write_video(tmp_path / "shaky.mp4", pictures)).covers
    assert cover.index % 20 in (6, 7)


@pytest.mark.skipif(not can_find_faces(), reason="needs OpenCV's cascades")
def test_a_talking_head_has_open_eyes(summarizer, tmp_path):
    shut, opened = (
        with_face(scene(1, 180, 320), 100, 20, 140, eyes_open=is_open) for is_open in (False, True)
    )
    pictures = [opened if index % 20 in (6, 7) else shut for index in range(480)]
    [cover] = summarizer("the red boat", write_video(tmp_path / "talk.mp4", pictures)).covers
    assert cover.index % 20 in (6, 7)


def test_a_video_with_no_text_at_all_has_a_cover(summarizer, tmp_path):
    [cover] = summarizer(None, write_video(tmp_path / "silent.mp4", [BLACK] * 10 + [scene(1)] * 10)).covers
    assert cover.index >= 10


def test_text_that_the_model_cannot_read_gives_the_cover_of_no_text(model, tmp_path):
    film = write_video(tmp_path / "film.mp4", [scene(seed) for seed in range(4) for _ in range(10)])
    unread, without = (Summarizer(None, ImageTextChooser(model))(text, film) for text in ("火箭 升空", None))
    assert unread.covers == without.covers
    assert any("cannot read the text" in note for note in unread.notes)


def test_a_softer_photograph_is_not_judged_by_the_others(tmp_path):
    photographs = [Image.fromarray(scene(seed).astype(np.uint8)) for seed in range(4)]
    files = [tmp_path / f"{number}.png" for number in range(4)]
    for file, photograph, radius in zip(files, photographs, (6, 1.2, 0, 0), strict=True):
        photograph.filter(ImageFilter.GaussianBlur(radius)).save(file)
    shortlist, _ = ImageFiles().read(files)
    assert shortlist.looks.sharpness[1] < 0.6 * shortlist.looks.sharpness[2]
    [cover] = replace(shortlist, scores=-torch.arange(4.0)).best("", 1)
    assert cover.index == 1


def test_an_image_is_embedded_once_until_it_changes(tmp_path):
    file, seen = tmp_path / "a.png", []
    images = ImageFiles(
        lambda pictures: seen.extend(pictures) or torch.tensor([[p.shape[2]] for p in pictures])
    )
    Image.new("RGB", (30, 20)).save(file)
    assert [images.read([file, file])[1].tolist() for _ in range(2)] == [[[30], [30]]] * 2
    Image.new("RGB", (400, 20)).save(file)
    assert images.read([file])[1].tolist() == [[400]] and len(seen) == 2
