"""Orientation, shape and colour, against the pictures that went into the encoder."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastdims.errors import InputError
from fastdims.video import probe, read_frames
from tests.video.files import (
    FRAMES,
    LOSSLESS,
    encode,
    filtered,
    other,
    pictures,
    resolution_change,
    sequential,
    with_box,
    with_crop,
    x264,
    x265,
)

WEIGHTS = {5: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}  # of red and blue, by H.273 code
PQ, HLG, BT2020 = 16, 18, 9
COLORS = np.array([[0, 0, 0], [255, 255, 255], [118, 118, 118], [200, 40, 40], [40, 190, 70], [50, 80, 210]])


def error(actual, expected):
    return float((torch.as_tensor(actual).double() - torch.as_tensor(expected.copy())).abs().mean())


def patches(signal, matrix, bits=8, full_range=False):
    """A 4:2:0 frame with a patch for each R'G'B' in 0..1, by the equations of H.273."""
    red, blue = WEIGHTS[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    u, v = (signal[:, 2] - luma) / (2 - 2 * blue), (signal[:, 0] - luma) / (2 - 2 * red)
    unit, peak = 2 ** (bits - 8), 2**bits - 1
    luma = luma * peak if full_range else (16 + 219 * luma) * unit
    u, v = (128 * unit + chroma * (peak if full_range else 224 * unit) for chroma in (u, v))
    frame = av.VideoFrame(16 * len(signal), 16, "yuv420p" if bits == 8 else f"yuv420p{bits}le")
    for plane, values in zip(frame.planes, (luma, u, v), strict=True):
        lines = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16).reshape(plane.height, -1)
        lines[:, : plane.width] = values.round().repeat(plane.height)
    frame.colorspace, frame.color_range = matrix, 2 if full_range else 1
    return frame


def read_patches(path, frame, size=None, **tags):
    tags = {"colorspace": frame.colorspace, "color_range": frame.color_range} | tags
    encode(path, [frame], pix_fmt=frame.format.name, **LOSSLESS, **tags)
    data = read_frames(path, [0], size=size).data[0].numpy()
    side = data.shape[1]
    return data[:, side // 2, side // 2 :: side].T.astype(int)


def hdr_signal(luminance, transfer):
    """BT.2100's encoding of BT.709 colours given in cd/m2."""
    light = (
        luminance @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    )
    if transfer == PQ:
        power = (light / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    display = np.maximum(light @ [0.2627, 0.6780, 0.0593], 1e-9)[:, None] / 1000
    scene = light / 1000 * display ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize("size", [None, (8, 48)])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", WEIGHTS)
def test_colours_follow_the_matrix_and_range(tmp_path, matrix, full_range, bits, size):
    frame = patches(COLORS / 255, matrix, bits, full_range)
    assert abs(read_patches(tmp_path / "a.mp4", frame, size) - COLORS).max() <= 3


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_shows_ordinary_light_as_sdr_does(tmp_path, transfer):
    colors = COLORS * 0.7  # below the knee of the tone curve
    frame = patches(hdr_signal(203 * (colors / 255) ** 2.4, transfer), BT2020, bits=10)
    shown = read_patches(tmp_path / "a.mp4", frame, color_trc=transfer, color_primaries=BT2020)
    assert abs(shown - colors).max() <= 4
    assert abs(read_patches(tmp_path / "untagged.mp4", frame) - colors).max() > 30


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_are_bright_and_stay_apart(tmp_path, transfer):
    frame = patches(hdr_signal(np.outer([203, 400, 1000], [1, 1, 1]), transfer), BT2020, bits=10)
    greys = read_patches(tmp_path / "a.mp4", frame, color_trc=transfer, color_primaries=BT2020)[:, 1]
    assert 220 < greys[0] < greys[1] < greys[2] < 255


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    path = encode(
        tmp_path / "a.mp4", pictures(2), setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    upright = np.rot90(sequential(path)[1], degrees // 90, axes=(1, 2))[..., :: -1 if mirrored else 1]
    info = probe(path)
    assert (3, info.height, info.width) == upright.shape
    assert np.array_equal(read_frames(path, [1]).data[0], upright)
    small = F.interpolate(
        torch.tensor(upright.copy()).float()[None], (20, 30), mode="bilinear", antialias=True
    )
    assert error(read_frames(path, [1], size=(20, 30)).data, small.numpy()) < 3


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(
    "turn", ["rotate=90", "rotate=180", "rotate=270", "flip=horizontal", "rotate=90:flip=vertical"]
)
def test_an_orientation_stated_once_in_the_stream_holds_for_every_frame(tmp_path, name, turn):
    source = encode(tmp_path / f"source_{name}", [next(pictures())] * 45, **x264("qp=0"))
    path = filtered(source, tmp_path / name, f"h264_metadata=display_orientation=insert:{turn}")
    first = read_frames(path, [0]).data[0]  # FFmpeg itself reads this one's message
    assert not np.array_equal(first, sequential(source)[0])
    for index in (1, 20, 44):
        assert torch.equal(read_frames(path, [index]).data[0], first)


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
@pytest.mark.parametrize("edges", [(10, 10, 0, 0), (2, 12, 20, 4)])
def test_a_container_crop_is_applied(tmp_path, name, edges):
    top, bottom, left, right = edges
    path = with_crop(tmp_path / name, top, bottom, left, right, **x264())
    expected = sequential(path)[30][:, top : 64 - bottom, left : 96 - right]
    assert (3, probe(path).height, probe(path).width) == expected.shape
    assert error(read_frames(path, [30]).data[0], expected) < 1.5  # FFmpeg's scaler rounds by alignment


TRANSPARENT = {
    "vp9.webm": other("libvpx-vp9", auto_alt_ref=0, crf=10) | {"pix_fmt": "yuva420p"},
    "vp8.webm": other("libvpx", auto_alt_ref=0, crf=10) | {"pix_fmt": "yuva420p"},
    "prores.mov": {"codec": "prores_ks", "pix_fmt": "yuva444p10le"},
    "png.mov": {"codec": "png", "pix_fmt": "rgba"},
}


@pytest.mark.parametrize("name", TRANSPARENT)
@pytest.mark.parametrize(("subject", "ground"), [((220, 30, 30), 0), ((0, 0, 0), 255)])
def test_transparent_parts_give_way_to_a_ground_that_shows_the_subject(tmp_path, name, subject, ground):
    picture = np.full((64, 96, 4), (0, 255, 0, 0), np.uint8)
    picture[16:48, 32:64] = (*subject, 255)
    path = encode(tmp_path / name, [picture] * 25, **TRANSPARENT[name])
    for frame in read_frames(path, [0, 23]).data.numpy().astype(int):
        assert abs(frame[:, 4, 4] - ground).max() <= 4
        assert abs(frame[:, 32, 48] - subject).max() <= 8


@pytest.mark.parametrize(
    ("profile", "compatibility", "readable"), [(5, 0, False), (10, 0, False), (8, 1, True), (8, 4, True)]
)
def test_dolby_vision_needs_a_compatible_base_layer(tmp_path, profile, compatibility, readable):
    record = bytes([1, 0, profile << 1, 0b1101, compatibility << 4]).ljust(24, b"\0")
    path = with_box(tmp_path / "a.mp4", b"dvcC", record, images=pictures(2), **x265())
    if readable:
        assert np.array_equal(read_frames(path, [1]).data[0], sequential(path)[1])
    else:
        with pytest.raises(InputError, match="Dolby Vision with no compatible base layer"):
            read_frames(path, [1], size=(8, 8))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_pixels_are_made_square(tmp_path, name):
    path = encode(tmp_path / name, pictures(5), sample_aspect_ratio=Fraction(4, 3))
    assert read_frames(path, [3]).data.shape == (1, 3, 64, 128)
    assert probe(path).width == 128


def test_crop_keeps_the_shape_and_the_centre(plain):
    assert np.array_equal(
        read_frames(plain, [9], size=(64, 64), crop=True).data[0], sequential(plain)[9][..., 16:80]
    )
    half = read_frames(plain, [9], size=(32, 48)).data
    assert torch.equal(read_frames(plain, [9], size=(10, 48), crop=True).data, half[:, :, 11:21])


@pytest.mark.parametrize(("side", "size"), [(32, (32, 48)), (360, (64, 96))])
def test_a_preview_shows_the_same_frames_in_their_own_shape(plain, side, size):
    frames = read_frames(plain, [50, 9], size=(8, 8), dtype=torch.float32, preview=side)
    assert torch.equal(frames.preview, read_frames(plain, [50, 9], size=size).data)
    assert torch.equal(frames.data, read_frames(plain, [50, 9], size=(8, 8), dtype=torch.float32).data)


def test_frames_after_a_change_of_resolution_take_the_first_size(tmp_path):
    path = resolution_change(tmp_path / "a.ts")
    truth, frames = sequential(path), read_frames(path, [FRAMES - 1, 3, 45]).data
    assert truth[45].shape == (3, 96, 96)
    assert np.array_equal(frames, [truth[FRAMES - 1][:, 16:80], truth[3], truth[45][:, 16:80]])
    assert torch.equal(read_frames(path, [45]).data[0], frames[2])


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_normalisation(plain, dtype):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    data = read_frames(plain, [4], dtype=dtype, normalize=(mean.tolist(), std.tolist())).data
    expected = (torch.tensor(sequential(plain)[4]) / 255 - mean[:, None, None]) / std[:, None, None]
    torch.testing.assert_close(data[0], expected.to(dtype or torch.float32))
