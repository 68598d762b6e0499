"""Streams a file's sound as 16 kHz mono, in step with its pictures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition

from fastdims.errors import InputError
from fastdims.io.media import clock_origin, open_container
from fastdims.video.container import Source, format_of
from fastdims.video.packets import BROADCAST_FORMATS, MAX_GAP

RATE = 16_000
"""Samples a second."""
MAX_HOURS = 24
"""The longest sound track that is read."""

_TOLERATED_DRIFT = 0.1  # seconds between a frame's stamp and the count of the samples before it
_SIDE_TRACKS = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions


class MediaFile:
    """A video or audio file. One that cannot be opened raises an InputError.

    Args:
        path: The file.

    Example:
        >>> for samples in MediaFile("talk.mp4").audio_tracks()[0].blocks(RATE):  # doctest: +SKIP
        ...     print(abs(samples).max())
    """

    def __init__(self, path: Path | str) -> None:
        container, length = Source.of(Path(path), stream=None).open_all_streams()
        container.close()
        self.path = path
        self.length = length
        """How many of its bytes FFmpeg can open, if not all."""

    def open(self) -> InputContainer:
        """A new container, at the file's start."""
        return open_container(self.path, length=self.length)

    def audio_tracks(self) -> list["AudioTrack"]:
        """Its audio streams, the likeliest to be the main one first."""

        def preference(stream: av.AudioStream) -> tuple[bool, bool]:
            return not stream.disposition & _SIDE_TRACKS, bool(stream.disposition & Disposition.default)

        with self.open() as container:
            streams = sorted(container.streams.audio, key=preference, reverse=True)
            indexes, seconds = [stream.index for stream in streams], (container.duration or 0) / av.time_base
            if indexes and format_of(container) not in BROADCAST_FORMATS:  # whose clocks jump
                self.check_length(seconds)
            origin = clock_origin(container) if indexes else 0
        return [AudioTrack(self, index, origin, seconds) for index in indexes]

    def check_length(self, seconds: float) -> None:
        """Refuses sound that is too long."""
        if seconds > MAX_HOURS * 3600:
            raise InputError(f"{self.path}: its sound is longer than the limit of {MAX_HOURS} hours")


@dataclass
class AudioTrack:
    """One audio stream of a file. Sample `n` sounds `n / RATE` seconds after the first picture."""

    file: MediaFile
    index: int
    origin: float
    """The stamp of the first picture, in seconds."""
    seconds: float
    """How long the file says that it is, or 0."""
    damaged: bool = False
    """Whether `blocks` met packets that it could not decode. Silence stands in for them."""

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """Yields float32 samples, `size` at a time. The last block may be shorter."""
        pieces: list[np.ndarray] = []
        held = 0
        with self.file.open() as container:
            for piece in self._on_the_clock(container):
                pieces.append(piece)
                held += piece.shape[1]
                if held >= size:
                    whole = np.concatenate(pieces, axis=1)
                    held %= size
                    pieces = [whole[:, whole.shape[1] - held :]]
                    for start in range(0, whole.shape[1] - held, size):
                        yield _mono(whole[:, start : start + size])
        if held:
            yield _mono(np.concatenate(pieces, axis=1))

    def _on_the_clock(self, container: InputContainer) -> Iterator[np.ndarray]:
        """Pieces of [2, samples], with silence in the gaps and nothing from before the first picture."""
        origin, is_broadcast = self.origin, format_of(container) in BROADCAST_FORMATS
        position = 0
        for stamp, samples in _resampled(self._frames(container)):
            gap = 0.0 if stamp is None else stamp - origin - position / RATE
            if position and is_broadcast and not -_TOLERATED_DRIFT <= gap < MAX_GAP:
                origin, gap = origin + gap, 0  # the clock jumped, and the pictures run on regardless
            self.file.check_length(position / RATE + gap)
            if not position and gap < 0:
                samples = samples[:, round(-gap * RATE) :]
            elif gap > (_TOLERATED_DRIFT if position else 0):
                missing = round(gap * RATE)
                for start in range(0, missing, RATE):
                    yield np.zeros((2, min(RATE, missing - start)), np.float32)
                position += missing
            position += samples.shape[1]
            yield samples

    def _frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        for stream in container.streams:
            if stream.index != self.index:
                stream.discard = Discard.all
        stream = next(stream for stream in container.streams.audio if stream.index == self.index)
        if stream.codec_context is None:
            self.damaged = True
            return
        try:
            for packet in container.demux(stream):
                is_last = not packet.size and packet.pos is None and packet.dts is None
                try:
                    if packet.size or is_last:  # a decoder takes any empty packet for the end
                        yield from packet.decode()
                except av.FFmpegError:
                    self.damaged = True
                if is_last:
                    return
        except av.FFmpegError:
            self.damaged = True


def _resampled(frames: Iterable[av.AudioFrame]) -> Iterator[tuple[float | None, np.ndarray]]:
    """Each frame's stamp and its [2, samples]. A broadcast may change its rate and channels midway."""
    resampler, setup = None, None
    for frame in frames:
        if resampler is None or setup != (frame.format.name, frame.layout.name, frame.sample_rate):
            resampler = av.AudioResampler("fltp", "stereo", RATE)
            setup = frame.format.name, frame.layout.name, frame.sample_rate
        stamp = None if frame.pts is None else frame.time
        for converted in resampler.resample(frame):
            yield stamp, converted.to_ndarray()
            stamp = None


def _mono(stereo: np.ndarray) -> np.ndarray:
    """The mean of the channels, unless one is wired in reverse and would cancel the other."""
    left, right = np.nan_to_num(stereo, posinf=0, neginf=0)
    mid, side = (left + right) / 2, (left - right) / 2
    return side if np.square(side).sum() > 10 * np.square(mid).sum() else mid
