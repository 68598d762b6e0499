import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from fastdims.backbones.image_text import ImageTextModel
from fastdims.covers.matching import match_covers
from fastdims.covers.quality import choose_covers, inspect_images, inspect_triples, with_neighbours
from fastdims.video import read_frames
from tests.pretrained.tiny import as_frames, scene, write_video


def blurred(picture):
    return np.array(Image.fromarray(picture.astype(np.uint8)).filter(ImageFilter.GaussianBlur(2)), float)


def smeared(picture):
    return np.mean([np.roll(picture, shift, axis=1) for shift in range(7)], axis=0)


def best_first(pictures, count):
    """With scores that fall from the first picture to the last."""
    return choose_covers(-torch.arange(len(pictures)), inspect_images(as_frames(pictures)), count)


@pytest.mark.parametrize(
    "spoil", [blurred, smeared, lambda p: 0.05 * p, lambda p: 0 * p + 255, lambda p: 0 * p + (0, 0, 200)]
)
def test_a_flawed_frame_loses_to_sound_ones_whatever_its_score(spoil):
    assert best_first([spoil(scene(0)), scene(1), scene(2)], 2) == [1, 2]


def test_a_dim_but_sharp_frame_is_sound():
    assert best_first([0.4 * scene(0), scene(1)], 1) == [0]


def test_other_shots_come_before_a_near_repeat_and_a_repeat_never_comes():
    nudged = np.roll(scene(0), 2, axis=1)
    assert best_first([scene(0), scene(0) + 1, nudged, scene(1), scene(2)], 5) == [0, 3, 4, 2]


def test_flawed_frames_fill_in_but_blank_ones_only_stand_alone():
    black = 0 * scene(0)
    assert best_first([black, blurred(scene(1)), scene(2)], 3) == [2, 1]
    assert best_first([black, black], 2) == [0]


def test_pictures_of_any_size_are_judged():
    frames = [as_frames([scene(seed, *size)])[0] for seed, size in enumerate([(1, 1), (3, 200), (720, 400)])]
    assert inspect_images(frames).sharpness.isfinite().all()


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Two seconds each: a fade in, a still, a dissolve, a still, a cut to a pan, and its fade to white."""
    steps = np.arange(20) / 20
    pan = [np.roll(scene(2), 3 * step, axis=1) for step in range(40)]
    pictures = [share * scene(0) for share in steps] + [scene(0)] * 20
    pictures += [scene(0) + share * (scene(1) - scene(0)) for share in steps] + [scene(1)] * 20
    pictures += pan[:20] + [p + share * (255 - p) for p, share in zip(pan[20:], steps, strict=True)]
    return write_video(tmp_path_factory.mktemp("film") / "film.mp4", pictures)


def test_fades_and_dissolves_are_told_from_stills_cuts_and_motion(film):
    fading, steady = [5, 10, 15, 45, 50, 55, 105, 110, 115], [30, 70, 79, 80, 90]
    assert (
        inspect_triples(read_frames(film, with_neighbours(fading + steady)).data).fading.tolist()
        == [True] * 9 + [False] * 5
    )


def test_covers_with_no_training_are_sound_and_in_the_order_of_their_cosines(film, siglip):
    model = ImageTextModel(siglip, "cpu", torch.float32)
    covers = match_covers(model, "the red boat", film, 3)
    assert all(18 <= c.index <= 42 or 58 <= c.index <= 102 for c in covers)
    assert [cover.seconds for cover in covers] == pytest.approx([cover.index / 10 for cover in covers])
    frames = read_frames(film, [cover.index for cover in covers]).data
    cosines = (model.embed_images(frames) @ model.embed_texts(["the red boat"])[0]).tolist()
    assert [cover.score for cover in covers] == pytest.approx(sorted(cosines, reverse=True), abs=1e-5)
