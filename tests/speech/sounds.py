"""Sounds, and videos that hold them."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import pytest

from fastdims.speech import windows
from fastdims.speech.voice import FRAME

RATE = 16_000


def silence(seconds, rate=RATE):
    return np.zeros(round(seconds * rate), np.float32)


def tone(seconds, rate=RATE, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate).astype(np.float32)


def noise(seconds, slope=0):
    """White, or pink with a slope of 1."""
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(seconds * RATE))
    samples = np.fft.irfft(spectrum / np.arange(20, len(spectrum) + 20) ** (slope / 2))
    return (0.1 * samples / samples.std()).astype(np.float32)


def music(seconds):
    """Plucked notes with overtones, four a second."""
    pitches = 220 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 7, 9, 12], 4 * seconds) / 12)
    decay = np.exp(-np.arange(RATE // 4) / 1500, dtype=np.float32)
    notes = [sum(tone(0.25, pitch=pitch * n) / n for n in range(1, 6)) * decay / 2 for pitch in pitches]
    return np.concatenate(notes)


def windows_of(is_speech, block_frames):
    """With a detector for which any sound is speech."""
    samples = np.repeat(np.float32(is_speech), FRAME)
    blocks = np.split(samples, range(block_frames * FRAME, len(samples), block_frames * FRAME))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "VoiceDetector", lambda: lambda frames: frames.any(axis=1))
        return list(windows.speech_windows(blocks))


@dataclass
class Track:
    samples: np.ndarray
    """[samples] or [channels, samples]."""
    rate: int = RATE
    codec: str = "flac"
    layout: str = "mono"
    start: float = 0
    disposition: av.stream.Disposition | None = None


def write(path, *tracks, pictures_start=0, edit=lambda packets: packets, options=None):
    """A second of pictures, and the tracks. `edit` changes the list of each track's packets."""
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream("mpeg2video", 25, width=16, height=16)
        streams = [container.add_stream(track.codec, track.rate, layout=track.layout) for track in tracks]
        for stream, track in zip(streams, tracks, strict=True):
            if track.codec == "aac":  # at its default rate, the encoder can search for ever on a pure tone
                stream.codec_context.bit_rate = 24_000
            if track.disposition is not None:
                stream.disposition = track.disposition
        for index in range(25):
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            picture.pts, picture.time_base = index + round(25 * pictures_start), Fraction(1, 25)
            container.mux(video.encode(picture))
        container.mux(video.encode())
        for stream, track in zip(streams, tracks, strict=True):
            packets = []
            if track.samples.size:
                frame = av.AudioFrame.from_ndarray(np.atleast_2d(track.samples), "fltp", track.layout)
                frame.sample_rate, frame.time_base = track.rate, Fraction(1, track.rate)
                frame.pts = round(track.start * track.rate)
                packets = stream.encode(frame) + stream.encode()
            container.mux(edit(packets))
    return path
