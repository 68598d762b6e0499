"""Every read gives the frames of a sequential decode, and decodes no more than it must."""

import random
from dataclasses import replace

import av
import numpy as np
import pytest

from fastdims.video import probe, read_frames, reader
from fastdims.video.container import Source
from fastdims.video.decoder import Decoder
from fastdims.video.index import index_frames
from fastdims.video.packets import _read_mp4_table, _scan
from tests.video.files import (
    AWKWARD,
    FRAMES,
    GOP,
    RATE,
    VARIABLE_TIMES,
    encode,
    other,
    pictures,
    remux,
    sequential,
)


def assert_exact(path, truth, indices, **options):
    frames = read_frames(path, indices, **options)
    assert frames.indices == indices
    wrong = [
        i for i, data in zip(indices, frames.data.numpy(), strict=True) if not np.array_equal(data, truth[i])
    ]
    assert wrong == []


@pytest.fixture
def decoded(monkeypatch):
    """The packets whose frames a decoder has made."""
    numbers, receive = [], Decoder._receive

    def spy(self, packet):
        frames = receive(self, packet)
        numbers.extend(frame.pts for frame in frames)
        return frames

    monkeypatch.setattr(Decoder, "_receive", spy)
    return numbers


@pytest.mark.parametrize("name", AWKWARD)
def test_frames_are_those_of_a_sequential_decode(awkward, name):
    path, rng = awkward(name), random.Random(name)
    truth = sequential(path)
    assert probe(path).frames == len(truth)
    for index in range(len(truth)):
        assert_exact(path, truth, [index], threads=1)
    for count, threads in [(1, 4), (5, 1), (12, 3), (200, 2)]:
        assert_exact(path, truth, rng.choices(range(len(truth)), k=count), threads=threads)


def test_real_videos(real_data):
    for path in sorted((real_data / "videos").iterdir()):
        with av.open(path) as container:
            count = probe(path, stream=0).frames
            indices = random.Random(0).choices(range(count), k=12)
            truth = {
                i: frame
                for i, frame in enumerate(container.decode(video=0))
                if i in (*indices, count - 1, count)
            }
        assert max(truth) == count - 1
        found = {i: one.frame for i, one in zip(truth, reader.read_decoded(path, list(truth)), strict=True)}
        for i, frame in truth.items():
            assert np.array_equal(found[i].to_ndarray(format="rgb24"), frame.to_ndarray(format="rgb24")), (
                path,
                i,
            )


@pytest.mark.parametrize(
    "name", ["plain.mp4", "h264.mkv", "h264.ts", "h264.flv", "hevc.mp4", "hevc.ts", "mpeg4_b_frames.mp4"]
)
def test_frames_that_nothing_refers_to_are_not_decoded(awkward, decoded, name):
    path = awkward(name)
    index = index_frames(Source.of(path, None))
    frame = int(index.timeline.costs.argmax())
    decoded.clear()
    read_frames(path, [frame], size=(8, 8), threads=1)
    assert len(decoded) <= 0.7 * index.timeline.costs[frame]


def test_higher_temporal_layers_are_not_decoded(awkward, decoded):
    read_frames(awkward("hevc_4_layers.mp4"), [16], size=(8, 8), threads=1)
    assert len(decoded) == 3  # frames 0, 8 and 16


@pytest.mark.parametrize("name", ["h264.avi", "open_gop.avi", "mpeg4_b_frames.avi", "h264.h264", "joined.ts"])
def test_a_file_without_display_times_is_still_read_from_a_near_keyframe(awkward, decoded, name):
    probe(awkward(name))
    decoded.clear()
    read_frames(awkward(name), [FRAMES - 8], threads=1)
    assert min(decoded) >= FRAMES - 8 - GOP - 2


def test_a_wrong_index_is_noticed_and_rebuilt(plain, monkeypatch):
    index = index_frames(Source.of(plain, None))
    order = index.order.copy()
    order[[24, 28]] = order[[28, 24]]
    monkeypatch.setattr(reader, "index_frames", lambda source: replace(index, order=order))
    assert_exact(plain, sequential(plain), [24, 28, 3])


@pytest.mark.parametrize(
    "name", ["plain.mp4", "no_b_frames.mp4", "edit_list.mp4", "variable_rate.mp4", "hevc.mp4"]
)
def test_the_mp4_header_gives_what_a_scan_does(awkward, name):
    source = Source.of(awkward(name), None)
    np.testing.assert_array_equal(_read_mp4_table(source, *source.open()).rows, _scan(*source.open()).rows)


@pytest.mark.parametrize(
    "name",
    ["plain.mp4", "h264.ts", "h264.mkv", "h264.avi", "h264.h264", "joined.ts", "edit_list.mp4", "mpeg2.mpg"],
)
def test_seconds_count_from_the_first_frame(awkward, name):
    info = probe(awkward(name))
    frames = read_frames(awkward(name), range(info.frames), size=(8, 8))
    assert frames.seconds == pytest.approx([index / RATE for index in range(info.frames)])
    assert info.duration == pytest.approx(info.frames / RATE)


@pytest.mark.parametrize("name", ["vp9_hidden_frames.webm", "av1_hidden_frames.mkv"])
def test_hidden_frames_are_not_counted(awkward, name):
    assert len(index_frames(Source.of(awkward(name), None)).packets) > FRAMES
    assert probe(awkward(name)).frames == FRAMES


@pytest.mark.parametrize(
    "name", ["new_parameters.mp4", "new_parameters.h264", "new_hevc_parameters.ts", "new_parameters.flv"]
)
def test_a_stream_whose_parameters_change_is_still_read_from_a_near_keyframe(awkward, decoded, name):
    last = probe(awkward(name)).frames - 1
    decoded.clear()
    read_frames(awkward(name), [last], threads=1)
    assert min(decoded) >= last - GOP


@pytest.mark.parametrize(("sharing", "duration"), [(2, 1.56), (40, 1.6)])
def test_frames_that_share_a_time_do_not_lengthen_the_video(tmp_path, sharing, duration):
    def share(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = 40 * (number - number % sharing)
        return packets

    source = encode(tmp_path / "source.webm", pictures(40), **other("libvpx", deadline="realtime"))
    path = remux(source, tmp_path / "a.webm", share)
    assert probe(path).duration == pytest.approx(duration)
    assert_exact(path, sequential(source), [39, 20, 21, 1])


def test_seconds_follow_a_variable_rate(awkward):
    frames = read_frames(awkward("variable_rate.mp4"), range(FRAMES), size=(8, 8))
    assert frames.seconds == pytest.approx([time / RATE for time in VARIABLE_TIMES])
