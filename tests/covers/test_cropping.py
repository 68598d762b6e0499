import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastdims import InputError
from fastdims.covers import faces
from fastdims.covers.cover import Cover
from fastdims.covers.cropping import Aspect, crop_boxes
from tests.covers.faces import SKIN, with_face
from tests.pretrained.tiny import scene

STORY, SQUARE, WIDE = Aspect(9, 16), Aspect(1, 1), Aspect(16, 9)
needs_opencv = pytest.mark.skipif(not faces.can_find_faces(), reason="needs OpenCV's cascades")


def wall(height=180, width=320):
    return np.full((height, width, 3), (120, 140, 160), np.uint8)


def box_of(picture, aspect):
    return crop_boxes(Image.fromarray(picture), [aspect])[aspect]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("9:16", "9:16"),
        (" 4 / 5 ", "4:5"),
        ("1.91:1", "1.91:1"),
        ("1080X1920", "1080:1920"),
        ("9：16", "9:16"),
    ],
)
def test_an_aspect_is_read_as_people_write_it(text, shown):
    assert str(Aspect.parse(text)) == shown


@pytest.mark.parametrize("text", ["", "9", "9:", "9:16:1", "0:1", "0:0", "-1:2", "nan:1", "1:11", "tall"])
def test_what_is_no_aspect_is_refused(text):
    with pytest.raises(InputError, match="aspect"):
        Aspect.parse(text)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(size=st.tuples(st.integers(1, 60), st.integers(1, 60)), shape=st.tuples(*[st.integers(2, 20)] * 2))
def test_a_crop_is_the_largest_of_its_shape_within_the_picture(size, shape):
    (height, width), aspect = size, Aspect(*shape)
    box = box_of(scene(0, height, width).astype(np.uint8), aspect)
    assert 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height
    assert box.width == width or box.height == height
    assert abs(box.width * aspect.height - box.height * aspect.width) <= max(shape)


def test_a_plain_picture_is_cropped_in_the_middle():
    assert box_of(wall(), SQUARE) == (70, 0, 250, 180)


@pytest.mark.parametrize("left", [10, 120, 250])
def test_a_crop_holds_what_stands_out(left, tmp_path):
    picture = wall()
    picture[60:120, left : left + 60] = scene(1, 60, 60)
    box = box_of(picture, STORY)
    assert box.left <= left and left + 60 <= box.right
    Image.fromarray(picture).save(tmp_path / "a.png")
    cropped = Cover(tmp_path / "a.png", 0, None, None).crop("9:16")
    assert np.array_equal(cropped, picture[:, box.left : box.right])


@needs_opencv
@pytest.mark.parametrize("skin", [SKIN, (110, 70, 50)], ids=["light", "dark"])
def test_a_face_comes_before_a_louder_subject(skin):
    picture = wall()
    picture[30:150, 60:160] = scene(1, 120, 100)
    box = box_of(with_face(picture, left=235, top=30, side=70, skin=skin), STORY)
    assert box.left <= 243 and box.right >= 297


@needs_opencv
def test_two_faces_are_both_held_or_else_the_larger_is_whole():
    picture = with_face(with_face(wall(), left=150, top=40, side=50), left=235, top=30, side=70)
    square, story = box_of(picture, SQUARE), box_of(picture, STORY)
    assert square.left <= 155 and square.right >= 297
    assert 195 <= story.left <= 243 and story.right >= 297


@needs_opencv
def test_a_wide_crop_of_an_upright_picture_keeps_the_head():
    box = box_of(with_face(wall(320, 180), left=55, top=25, side=70), WIDE)
    assert box.top <= 28 and box.bottom >= 95


def test_without_opencv_a_crop_still_holds_what_stands_out(monkeypatch):
    monkeypatch.setattr(faces, "_cascade", lambda name: None)
    box = box_of(with_face(wall(), left=235, top=30, side=70), STORY)
    assert box.left <= 250 and box.right >= 290
