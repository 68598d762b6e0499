from itertools import pairwise

import av
import numpy as np
import pytest

from fastdims.errors import InputError
from fastdims.video import read_frames
from fastdims.video.decoder import Decoder
from fastdims.video.shots import detect_shots, scan_shots
from tests.video.files import RATE, encode, scene, x264

CUTS = [0, 65, 110, 215, 260]  # the first frame of each shot
FRAMES, PIXELS = 330, 72 * 128
ENCODINGS = {
    "scenecut.mp4": x264(gop=250),
    "fixed-2s.mp4": x264("scenecut=0", gop=50),
    "fixed-10s.ts": x264("scenecut=0", gop=250),
    "intra.mkv": x264(gop=1),
    "no-display-times.avi": x264("scenecut=0", gop=50),
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "100", "keyint_min": "100", "deadline": "realtime"}},
}


def pan(seed, length):
    textured = scene(seed) + np.random.default_rng(seed).uniform(-15, 15, (72, 128, 1))
    return [np.roll(textured, step, axis=1) for step in range(length)]


@pytest.fixture(scope="module", params=ENCODINGS)
def edited(request, tmp_path_factory):
    pictures = [
        picture for seed, length in enumerate(np.diff([*CUTS, FRAMES])) for picture in pan(seed, length)
    ]
    return encode(tmp_path_factory.mktemp("shots") / request.param, pictures, **ENCODINGS[request.param])


def starts_of(video, share):
    return [shot.frames.start for shot in scan_shots(video, max_pixels=share * FRAMES * PIXELS)]


def test_cuts_are_found_by_decoding(edited):
    assert starts_of(edited, share=2) == pytest.approx(CUTS, abs=3)


@pytest.mark.parametrize("edited", ["scenecut.mp4", "fixed-2s.mp4", "fixed-10s.ts"], indirect=True)
def test_cuts_are_found_from_the_keyframes_and_the_index(edited):
    assert starts_of(edited, share=0.03) == pytest.approx(CUTS, abs=3)


@pytest.mark.parametrize("share", [0.5, 0.06, 0.01])
def test_no_more_is_decoded_than_the_bound_allows(edited, share, monkeypatch):
    starts_of(edited, share=0)  # the index is made once, and is no part of the scan
    decoded, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *args: decoded.append(1) or decode(*args))
    starts_of(edited, share)
    reordering = 3 if edited.suffix == ".avi" else 1  # with no display times, it reads until a frame appears
    assert 0 < len(decoded) <= reordering * share * FRAMES


@pytest.mark.parametrize("max_pixels", [None, 0])
def test_shots_cover_the_video_and_name_their_cheap_frames(edited, max_pixels):
    shots = scan_shots(edited, max_pixels=max_pixels)
    assert [frame for shot in shots for frame in shot.frames] == list(range(FRAMES))
    assert all(shot.end == following.start for shot, following in pairwise(shots))
    assert (shots[0].start, shots[-1].end) == pytest.approx((0, FRAMES / RATE))
    assert bool(shots[0].thumbnails) == (max_pixels is None)
    for shot in shots:
        assert shot.cheap and set(shot.thumbnails) <= set(shot.cheap) <= set(shot.frames)
        for frame, thumbnail in shot.thumbnails.items():
            assert np.array_equal(thumbnail, read_frames(edited, [frame], size=(18, 32)).data[0])


@pytest.mark.parametrize("gop", [250, 20, 1])
def test_a_dissolve_is_found_across_keyframes(tmp_path, gop):
    dissolve = [scene(1) + (scene(2) - scene(1)) * step / RATE for step in range(RATE)]
    pictures = [scene(0)] * 2 * RATE + [scene(1)] * 4 * RATE + dissolve + [scene(2)] * 4 * RATE
    starts, ends = zip(*detect_shots(encode(tmp_path / "a.mp4", pictures, **x264(gop=gop))), strict=True)
    assert starts == pytest.approx([0, 2, 6.5], abs=0.15)
    assert ends == (*starts[1:], 11)


@pytest.mark.parametrize("max_pixels", [None, 2 * PIXELS])
def test_a_cutaway_between_two_like_keyframes_is_found(tmp_path, max_pixels):
    pictures = [scene(0)] * 50 + [scene(1)] * 50 + [scene(0)] * 100
    video = encode(tmp_path / "a.mp4", pictures, **x264("scenecut=0", gop=150))
    starts = [shot.frames.start for shot in scan_shots(video, max_pixels=max_pixels)]
    assert starts == pytest.approx([0, 50, 100], abs=4)


def test_a_damaged_keyframe_costs_no_other_shot(tmp_path):
    video = encode(tmp_path / "a.mp4", pan(0, 150) + pan(1, 50), **x264(gop=50))
    with av.open(video) as container:
        packet = [packet for packet in container.demux(video=0) if packet.is_keyframe][1]
        position, size = packet.pos, packet.size
    with video.open("r+b") as file:
        file.seek(position + 20)
        file.write(bytes(size - 20))
    with pytest.raises(InputError, match="damaged"):
        read_frames(video, [50])
    assert [shot.start for shot in scan_shots(video)] == pytest.approx([0, 6], abs=0.15)


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_moment_is_one_shot(tmp_path, frames):
    [shot] = scan_shots(encode(tmp_path / "a.mp4", [scene(0)] * frames))
    assert (shot.frames, shot.cheap) == (range(frames), [0])


def test_a_negative_bound_is_refused():
    with pytest.raises(InputError, match="at least 0"):
        scan_shots("a.mp4", max_pixels=-1)
