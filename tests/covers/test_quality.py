import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from fastdims.covers.quality import inspect_images, inspect_window
from fastdims.covers.ranking import choose_covers
from fastdims.video import read_frames
from tests.video.files import LOSSLESS, encode, moon, scene


def as_frames(pictures):
    return torch.from_numpy(np.stack(pictures).round().astype(np.uint8)).permute(0, 3, 1, 2)


def blurred(picture):
    return np.array(Image.fromarray(picture.astype(np.uint8)).filter(ImageFilter.GaussianBlur(2)), float)


def smeared(picture):
    return np.mean([np.roll(picture, shift, axis=1) for shift in range(7)], axis=0)


def best_first(pictures, count):
    """As frames of one video, with scores that fall from the first picture to the last."""
    looks = inspect_images(as_frames(pictures))
    return choose_covers(
        -torch.arange(len(pictures)), looks.blurred_below(0.6 * looks.usual_sharpness), count
    )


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


@pytest.mark.parametrize("ground", [0, 255])
def test_a_small_subject_on_a_plain_ground_is_not_blank(ground):
    empty = np.full((180, 320, 3), ground)
    assert best_first([empty, abs(ground - moon(150)), empty], 2) == [1]


def test_a_small_subject_comes_after_full_pictures_and_a_lone_logo_never():
    logo = moon(12, y=12, radius=8)
    assert best_first([logo, moon(150), scene(0, 180, 320)], 3) == [2, 1]


def test_of_blank_frames_one_that_shows_anything_is_taken():
    assert best_first([0 * moon(0), moon(12, radius=8), 0 * moon(0)], 2) == [1]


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
    path = tmp_path_factory.mktemp("film") / "film.mp4"
    return encode(path, pictures, rate=10, **LOSSLESS)


def test_fades_and_dissolves_are_told_from_stills_cuts_and_motion(film):
    fading, steady = [5, 10, 15, 45, 50, 55, 105, 110, 115], [30, 70, 79, 80, 90]
    triples = [read_frames(film, [index - 2, index, index + 2]).data for index in fading + steady]
    assert [bool(inspect_window(triple).fading[1]) for triple in triples] == [True] * 9 + [False] * 5
