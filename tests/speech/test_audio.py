import av
import numpy as np
import pytest
from av.stream import Disposition

from fastdims.errors import InputError
from fastdims.speech import audio
from fastdims.speech.audio import MediaFile
from tests.speech.sounds import RATE, Track, silence, tone, write


def read(path):
    track = MediaFile(path).audio_tracks()[0]
    *blocks, last = track.blocks(5000)
    assert all(len(block) == 5000 for block in blocks)
    return np.concatenate([*blocks, last])


def beep(rate=RATE):
    """It sounds from 1 s to 2 s."""
    return np.concatenate([silence(1, rate), tone(1, rate), silence(1, rate)])


def sounding(samples):
    """The start and end of each sound, in seconds."""
    loud = np.flatnonzero(abs(samples) > abs(samples).max() / 2) / RATE
    return [time for run in np.split(loud, np.flatnonzero(np.diff(loud) > 0.05) + 1) for time in run[[0, -1]]]


def pitch(samples):
    return abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout", "gains"),
    [
        ("a.mp4", "aac", 44_100, "stereo", [1, 1]),
        ("a.mp4", "aac", 8_000, "stereo", [0, 1]),
        ("a.mkv", "flac", 11_025, "stereo", [1, -1]),
        ("a.mkv", "libopus", 48_000, "mono", [1]),
        ("a.ts", "ac3", 48_000, "5.1(side)", [0, 0, 1, 0, 0, 0]),
        ("a.mov", "pcm_s24le", 96_000, "7.1", [0, 0, 1, 0, 0, 0, 0, 0]),
        ("a.mkv", "pcm_s16le", 48_000, "hexadecagonal", [1] + 15 * [0]),
        ("a.avi", "pcm_u8", 22_050, "mono", [1]),
    ],
)
def test_any_rate_and_channels_give_the_same_sound(tmp_path, name, codec, rate, layout, gains):
    channels = np.outer(np.float32(gains), beep(rate))
    samples = read(write(tmp_path / name, Track(channels, rate, codec, layout)))
    assert sounding(samples) == pytest.approx([1, 2], abs=0.05)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert abs(samples).max() > 0.05


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "flac"), ("a.mp4", "aac"), ("a.ts", "mp2")])
@pytest.mark.parametrize(("pictures", "sound"), [(0, 12), (0.6, 0), (100, 100.4)])
def test_times_count_from_the_first_picture(tmp_path, name, codec, pictures, sound):
    video = write(tmp_path / name, Track(beep(), codec=codec, start=sound), pictures_start=pictures)
    assert sounding(read(video)) == pytest.approx(np.array([1, 2]) + sound - pictures, abs=0.05)


def test_joined_broadcasts_run_on_though_their_clock_and_rate_change(tmp_path):
    first = write(tmp_path / "a.ts", Track(beep(48_000), 48_000, "mp2"))
    second = write(tmp_path / "b.ts", Track(np.stack([beep(32_000)] * 2), 32_000, "mp2", "stereo"))
    first.write_bytes(first.read_bytes() + second.read_bytes())
    samples = read(first)
    assert sounding(samples) == pytest.approx([1, 2, 4, 5], abs=0.1)
    assert pitch(samples) == pytest.approx(440, abs=1)


def test_damaged_packets_become_silence_and_what_follows_keeps_its_time(tmp_path):
    def damage(packets):
        for packet in packets[4:12]:
            packet.update(b"\xff" * packet.size)
        return packets

    video = write(tmp_path / "a.mp4", Track(beep(), codec="aac"), edit=damage)
    [track] = MediaFile(video).audio_tracks()
    assert sounding(np.concatenate(list(track.blocks(RATE)))) == pytest.approx([1, 2], abs=0.05)
    assert track.damaged


def test_a_recording_that_stops_within_a_fragments_header(tmp_path):
    options = {"movflags": "empty_moov+delay_moov", "frag_duration": "500000"}
    video = write(tmp_path / "a.mp4", Track(beep(), codec="aac"), options=options)
    data = video.read_bytes()
    video.write_bytes(data[: data.rindex(b"tfhd") + 6])
    with pytest.raises(av.FFmpegError):
        av.open(str(video))
    assert sounding(read(video)) == pytest.approx([1, 2], abs=0.1)


def test_the_default_track_comes_first_and_a_commentary_last(tmp_path):
    flags = [Disposition.comment, Disposition.dub, Disposition.default]
    video = write(tmp_path / "a.mkv", *(Track(beep(), disposition=flag) for flag in flags))
    assert [track.index for track in MediaFile(video).audio_tracks()] == [3, 2, 1]


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_sound_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(audio, "MAX_HOURS", 2 / 3600)
    with pytest.raises(InputError, match="longer than the limit"):
        read(write(tmp_path / name, Track(beep(), codec="mp2")))
