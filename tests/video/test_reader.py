"""Files and calls as users bring them, good and bad."""

import os
import shutil
import socket
from itertools import repeat

import av
import numpy as np
import pytest
import torch

from fastdims.errors import InputError
from fastdims.video import (
    AtTimes,
    Evenly,
    VideoInfo,
    container,
    decoder,
    index,
    probe,
    read_frames,
    read_many,
)
from tests.video.files import FRAMES, GOP, RATE, encode, pictures, remux, sequential, with_bytes


def refused(path, reason, indices=(0,), **options):
    with pytest.raises(InputError, match=reason) as caught:
        read_frames(path, indices, **options)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


def write_streams(path, sizes=(), cover=False):
    """A second of sound, a video stream of each size, and perhaps cover art."""
    with av.open(path, "w") as file:
        sound = file.add_stream("aac", 8000, layout="mono")
        videos = [file.add_stream("libx264", RATE, height=height, width=width) for height, width in sizes]
        if cover:
            art = file.add_stream("mjpeg", RATE, height=256, width=256, pix_fmt="yuvj420p")
            art.disposition = av.stream.Disposition.attached_pic
            file.mux(art.encode(av.VideoFrame.from_ndarray(next(pictures()), "rgb24")) + art.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux(sound.encode(silence) + sound.encode())
        for video in videos:
            for image in pictures(10):
                file.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            file.mux(video.encode())
    return path


def test_probe(plain):
    assert probe(plain) == VideoInfo(frames=FRAMES, duration=FRAMES / RATE, height=64, width=96, codec="h264")


@pytest.mark.parametrize(
    "indices", [(5, 2), np.array([5, 2]), torch.tensor([5, 2]), range(5, 0, -3), lambda _: [5, 2]]
)
def test_indices_of_any_kind(plain, indices):
    frames = read_frames(str(plain), indices, size=[10, 20])
    assert frames.indices == [5, 2]
    assert (frames.data.shape, frames.data.dtype, frames.data.is_contiguous()) == (
        (2, 3, 10, 20),
        torch.uint8,
        True,
    )


def test_no_indices(plain):
    assert read_frames(plain, []).data.shape == (0, 3, 64, 96)


def test_a_clip_shorter_than_the_frames_asked_for(awkward):
    assert read_frames(awkward("one_frame.mp4"), Evenly(10)).indices == [0]


@pytest.mark.parametrize("name", ["新闻 视频 🎬.mp4", "12:30 %d [a]?.MP4", "pipe:0", "wrong_suffix.txt"])
def test_any_file_name(plain, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(plain, name)
    assert np.array_equal(read_frames(name, [30]).data[0], sequential(plain)[30])


def test_a_title_that_is_not_utf8(tmp_path):
    path = encode(tmp_path / "a.mkv", pictures(3), setup=lambda s: s.container.metadata.update(title="abcd"))
    path.write_bytes(path.read_bytes().replace(b"abcd", "新闻".encode("gbk")))
    assert probe(path).frames == 3


def test_a_file_that_was_replaced_is_read_anew(tmp_path):
    assert probe(encode(tmp_path / "a.mp4", pictures(3))).frames == 3
    assert probe(encode(tmp_path / "a.mp4", pictures(4))).frames == 4


def test_the_main_stream_is_read_and_never_the_cover_art(tmp_path):
    path = write_streams(tmp_path / "a.mp4", [(32, 48), (64, 96)], cover=True)
    assert np.array_equal(read_frames(path, [7]).data[0], sequential(path, 0)[7])  # the default stream
    assert np.array_equal(read_frames(path, [7], stream=1).data[0], sequential(path, 1)[7])
    refused(path, "no video stream 2: the file has 2", stream=2)


def test_the_largest_of_equal_streams_is_read(tmp_path):
    assert probe(write_streams(tmp_path / "a.ts", [(32, 48), (64, 96), (48, 48)])).height == 64


@pytest.mark.parametrize("cover", [False, True])
def test_audio_only(tmp_path, cover):
    refused(write_streams(tmp_path / "a.mp4", cover=cover), "no video stream")


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("a.mp4", b"", "empty"),
        ("a.mp4", np.random.default_rng(0).bytes(50_000), "not a video"),
        ("a.txt", b"Some news.\n" * 500, "not a video"),
        ("a.mp4", b"<html><body>404</body></html>", "not a video"),
        ("a.h264", b"Some news.\n" * 500, "not a video"),
    ],
    ids=["empty", "noise", "text", "error page", "text named as a raw stream"],
)
def test_not_a_video(tmp_path, name, contents, reason):
    (tmp_path / name).write_bytes(contents)
    refused(tmp_path / name, reason)


def test_not_a_file(tmp_path):
    refused(tmp_path / "a.mp4", "no such file")
    refused(tmp_path, "not a regular file")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")


@pytest.mark.parametrize("name", ["plain.mp4", "no_b_frames.mp4", "hevc.mp4"])
@pytest.mark.parametrize(("threads", "number"), [(1, GOP + 1), (4, GOP + 6)])
def test_damage_refuses_the_frames_that_it_touches_and_no_others(awkward, tmp_path, name, threads, number):
    def spoil(packets):
        packets[number] = with_bytes(packets[number], bytes(packets[number])[:-9])
        return packets

    path, truth = remux(awkward(name), tmp_path / name, spoil), sequential(awkward(name))
    refused(path, "frame 35 .* damaged", [35], threads=threads)
    assert np.array_equal(read_frames(path, [10, 60], threads=threads).data, [truth[10], truth[60]])


def test_out_of_range(plain):
    refused(plain, "no frame 75: the video has frames 0 to 74", [0, FRAMES])
    refused(plain, "no frame -1", [-1])
    refused(plain, "9 s is outside the video", AtTimes([9]))


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
def test_a_picture_past_the_limit(tmp_path, monkeypatch, name):
    path = encode(tmp_path / name, pictures(2))
    for module in (container, decoder, index):
        monkeypatch.setattr(module, "MAX_PIXELS", 5000)
    refused(path, "past the limit of 5,000 pixels", size=(8, 8))


def test_an_output_past_the_limit(plain):
    refused(plain, "past the limit", size=(10_000, 10_000))
    refused(plain, "past the limit of 16 GiB", [0] * 1000, size=(4000, 4000))


@pytest.mark.parametrize(
    "options",
    [
        {"size": 224},
        {"size": (0, 5)},
        {"size": (2.5, 5)},
        {"dtype": torch.int32},
        {"normalize": ([0.5], [0.5])},
        {"normalize": ([0] * 3, [1] * 3), "dtype": torch.uint8},
        {"decoder": "nvdec"},
        {"decoder": "fast"},
        {"threads": 0},
    ],
    ids=str,
)
def test_bad_options(plain, options):
    with pytest.raises(InputError):
        read_frames(plain, [0], **options)
    with pytest.raises(InputError):
        next(read_many([(plain, [0])], **options))


def test_no_path_or_playlist_opens_a_network_address(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlists = {
            "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
            "a.mp4": f"ffconcat version 1.0\nfile '{address}'\n",
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            refused(tmp_path / name, "not a video")
        with pytest.raises(InputError, match="no such file"):
            read_frames(address, [0])
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_many_videos_come_in_order_with_their_errors(awkward, tmp_path, threads):
    paths = [awkward("plain.mp4"), tmp_path / "missing.mp4", awkward("hevc.mp4"), awkward("h264.ts")] * 2
    results = list(read_many(((path, [i, 60]) for i, path in enumerate(paths)), threads=threads))
    for i, (path, result) in enumerate(zip(paths, results, strict=True)):
        if path.exists():
            assert np.array_equal(result.data, np.stack(sequential(path))[[i, 60]])
        else:
            assert isinstance(result, InputError)
            assert "missing.mp4" in str(result)


def test_many_videos_are_read_only_a_little_ahead(plain):
    videos = repeat((plain, [0]), 100)
    results = read_many(videos, threads=2)
    next(results)
    results.close()
    assert len(list(videos)) == 95
