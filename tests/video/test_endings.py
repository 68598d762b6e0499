"""A file that ends early gives its good frames and a note, in every container."""

from functools import cache

import av
import numpy as np
import pytest

from fastdims.errors import InputError
from fastdims.video import probe, read_frames
from tests.video.files import FRAMES, GOP, RATE, encode, other, sequential, x264, x265

CONTAINERS = {
    "header_first.mp4": x264() | {"muxing": {"movflags": "faststart"}},
    "fragmented.mp4": x264() | {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": x264(),
    "live.mkv": x264() | {"muxing": {"live": "1"}},
    "a.avi": x264(),
    "a.ts": x264(),
    "hevc.ts": x265(),
    "a.m2ts": x264(),
    "a.flv": x264(),
    "live.flv": x264() | {"muxing": {"flvflags": "no_duration_filesize"}},
    "a.wmv": other("wmv2"),
    "a.mpg": other("mpeg2video", bf=2),
    "a.mxf": other("mpeg2video"),
    "a.ogv": other("libvpx", deadline="realtime") | {"muxing": {"page_duration": "200000"}},
    "a.ivf": other("libvpx", deadline="realtime"),
    "a.nut": x264(),
    "a.y4m": {"codec": "rawvideo"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return cache(lambda name: encode(tmp_path_factory.mktemp("whole") / name, **CONTAINERS[name]))


def cut(source, path, share):
    data = source.read_bytes()
    path.write_bytes(data[: int(len(data) * share) | 1])
    return path


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_whole_file_has_no_note(whole, name):
    assert (probe(whole(name)).frames, probe(whole(name)).notes) == (FRAMES, [])


@pytest.mark.parametrize("share", [0.6, 0.71, 0.83])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_cut_file_gives_the_first_frames_of_the_whole_one(whole, tmp_path, name, share):
    path = cut(whole(name), tmp_path / name, share)
    info = probe(path)
    frames = read_frames(path, range(info.frames))
    assert np.array_equal(frames.data, sequential(whole(name))[: info.frames])
    if name == "fragmented.mp4":  # FFmpeg alone may not open it
        assert info.frames >= 2 * GOP
    else:  # less the cut packet, and the frames shown after a lost one
        assert info.frames >= len(sequential(path)) - 5
    assert info.duration == pytest.approx(info.frames / RATE)
    (note,) = frames.notes
    assert note.startswith(f"{path} ends early") and f"({info.frames} frames)" in note
    assert info.notes == [note]


def test_a_raw_stream_cut_within_a_picture(tmp_path):
    """It has no container, so only the decoder can notice."""
    source = encode(tmp_path / "whole.h264", **x264())
    with av.open(source) as container:
        keyframe = list(container.demux())[2 * GOP]
    (path := tmp_path / "cut.h264").write_bytes(source.read_bytes()[: keyframe.pos + keyframe.size // 2])
    frames = read_frames(path, range(probe(path).frames))
    assert len(frames.data) >= 2 * GOP - 2
    assert np.array_equal(frames.data, sequential(source)[: len(frames.data)])
    assert frames.notes and not probe(source).notes


def test_a_transport_stream_cut_between_its_packets(whole, tmp_path):
    data, truth = whole("a.ts").read_bytes(), sequential(whole("a.ts"))
    for packets in range(60, 80):
        (path := tmp_path / f"{packets}.ts").write_bytes(data[: 188 * packets])
        frames = read_frames(path, range(probe(path).frames)).data
        assert np.array_equal(frames[:-2], truth[: len(frames) - 2])
        assert all(any(np.array_equal(frame, good) for good in truth) for frame in frames[-2:])


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_file_cut_before_its_first_frame_ends_is_refused(whole, tmp_path, name):
    (tmp_path / name).write_bytes(whole(name).read_bytes()[:101])
    with pytest.raises(InputError, match=r"truncated|no video stream"):
        probe(tmp_path / name)


def test_an_mp4_that_lost_its_header_is_refused(plain, tmp_path):
    with pytest.raises(InputError, match=r"truncated"):
        probe(cut(plain, tmp_path / "a.mp4", 0.6))
