"""A cover is the picture as a viewer sees it."""

import pickle

import numpy as np
import pytest
from PIL import Image

from fastdims.covers.cover import Cover
from fastdims.video import read_frames
from tests.video.files import LOSSLESS, encode, moon, pictures, scene, sequential, x264


def cover_of(path, index):
    return np.array(Cover(path, index, seconds=0.0, score=None).image()).astype(int)


def boxed(picture, top=0, bottom=0, left=0, right=0):
    return np.pad(picture, [(top, bottom), (left, right), (0, 0)])


def test_a_plain_cover_is_its_frame(tmp_path):
    path = encode(tmp_path / "a.mp4", pictures(30))
    assert np.array_equal(cover_of(path, 20), sequential(path)[20].transpose(1, 2, 0))


def test_a_cover_that_holds_its_frame_needs_no_file(tmp_path):
    path = encode(tmp_path / "a.mp4", pictures(30))
    expected, kept = cover_of(path, 20), read_frames(path, [20], size=(8, 8), keep=slice(None)).kept
    cover = Cover(path, 20, 0.8, None, decoded=kept[20])
    assert pickle.loads(pickle.dumps(cover)) == cover
    path.unlink()
    assert np.array_equal(cover.image(), expected)


@pytest.mark.parametrize(
    "bars", [(30, 30, 0, 0), (0, 0, 100, 100), (12, 12, 20, 20), (20, 30, 0, 0), (0, 2, 0, 0)]
)
def test_bars_are_cut_off(tmp_path, bars):
    path = encode(tmp_path / "a.mp4", [boxed(picture, *bars) for picture in pictures(20)])
    cover, expected = cover_of(path, 9), list(pictures(10))[9]
    assert cover.shape == expected.shape
    assert abs(cover - expected).mean() < 6


def test_bars_are_the_videos_and_not_the_dark_scenes(tmp_path):
    night = scene(1)
    night[:18] = night[54:] = 0
    full_frame_title = scene(2, 112)
    shots = [full_frame_title] * 3 + [boxed(night, 20, 20)] * 9 + [boxed(scene(0), 20, 20)] * 12
    assert cover_of(encode(tmp_path / "bars.mp4", shots), 5).shape == (72, 128, 3)
    assert cover_of(tmp_path / "bars.mp4", 1).shape == (112, 128, 3)
    assert cover_of(encode(tmp_path / "none.mp4", [night] * 12 + [scene(0)] * 12), 5).shape == (72, 128, 3)


def test_a_logo_in_a_bar_goes_with_it(tmp_path):
    picture = boxed(scene(0), 20, 20)
    picture[4:14, 110:122] = 255
    assert cover_of(encode(tmp_path / "a.mp4", [picture] * 9), 5).shape == (72, 128, 3)


@pytest.mark.parametrize(
    "shots",
    [
        [moon(60 + 10 * step) for step in range(20)],
        [moon(160, radius=80)] * 9,
        [boxed(scene(0, 110, 100), 35, 35, 110, 110) * (moon(160, radius=50) > 0)] * 9,
        [boxed(scene(0, 60, 60), 60, 60, 130, 130)] * 9,
        [boxed(scene(0, 80, 320), top=100)] * 9,
        [0 * moon(0)] * 9,
    ],
    ids=["moving moon", "large moon", "disc", "small square", "night sky", "black"],
)
def test_the_night_around_a_subject_stays(tmp_path, shots):
    assert cover_of(encode(tmp_path / "a.mp4", shots), 5).shape == (180, 320, 3)


@pytest.mark.parametrize("flags", ["tff=1", "bff=1", ""], ids=["top first", "bottom first", "not flagged"])
def test_combs_are_removed(tmp_path, flags):
    fields = [np.roll(scene(0, 144, 256)[..., [1, 1, 1]], 8 * step, axis=1) for step in range(12)]
    woven = [
        np.where(np.arange(144)[:, None, None] % 2, b, a)
        for a, b in zip(fields[::2], fields[1::2], strict=True)
    ]
    path = encode(tmp_path / "a.ts", woven, **x264(f"qp=10:{flags}"))

    def combing(picture):
        return abs(picture[:-2] - 2 * picture[1:-1] + picture[2:]).mean()

    assert combing(sequential(path)[3].transpose(1, 2, 0).astype(int)) > 4 * combing(fields[6])
    cover = cover_of(path, 3)
    assert combing(cover) < 1.5 * combing(fields[6])
    assert min(abs(cover - field).mean() for field in fields[6:8]) < 6


def test_a_still_interlaced_picture_keeps_all_its_lines(tmp_path):
    path = encode(tmp_path / "a.ts", [scene(0)] * 5, **x264("tff=1"))
    assert np.array_equal(cover_of(path, 3), sequential(path)[3].transpose(1, 2, 0))


def test_a_turned_video_loses_its_bars_too(tmp_path):
    shots = [boxed(scene(0), 20, 20)] * 9
    path = encode(tmp_path / "a.mp4", shots, setup=lambda stream: stream.set_display_rotation(90), **LOSSLESS)
    assert abs(cover_of(path, 3) - np.rot90(scene(0))).mean() < 6


def test_the_transparent_part_of_an_image_is_not_shown(tmp_path):
    Image.fromarray(np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], np.uint8)).save(tmp_path / "a.png")
    assert np.array(Cover(tmp_path / "a.png", 0, None, None).image()).tolist() == [[[255, 0, 0], [0, 0, 0]]]
