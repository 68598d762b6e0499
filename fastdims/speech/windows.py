"""Packs the speech of a sound track into Whisper's 30-second windows, and leaves the rest out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fastdims.speech.audio import RATE
from fastdims.speech.voice import FRAME, VoiceDetector

FRAME_SECONDS = FRAME / RATE
WINDOW_FRAMES = 30 * RATE // FRAME

_SPEECH = 0.5  # the probability from which a frame is speech
_MARGIN = 10  # frames kept on each side of speech
_LAST_PART = WINDOW_FRAMES // 4  # of a window, in which it ends at the clearest pause
_PAUSE = 9  # frames over which a pause is judged

_RECORD = np.dtype([("index", np.int64), ("voice", np.float32), ("samples", np.float32, FRAME)])


@dataclass(frozen=True)
class Window:
    """Up to 30 seconds of speech, which need not have been continuous in the track."""

    frames: np.ndarray
    """A record for each frame: its `index` in the track, its probability of `voice`, and its `samples`."""

    @property
    def samples(self) -> np.ndarray:
        """[frames * FRAME]."""
        return self.frames["samples"].reshape(-1)

    @property
    def seconds(self) -> float:
        """Its length."""
        return len(self.frames) * FRAME_SECONDS

    def span(self, start: float, end: float) -> tuple[float, float]:
        """Turns a stretch of the window into the times of its speech in the track. All are in seconds."""
        first = min(round(start / FRAME_SECONDS), len(self.frames) - 1)
        frames = self.frames[first : max(round(end / FRAME_SECONDS), first + 1)]
        voiced = frames["index"][frames["voice"] >= _SPEECH]
        indexes = voiced if len(voiced) else frames["index"]
        return round(int(indexes[0]) * FRAME_SECONDS, 3), round(int(indexes[-1] + 1) * FRAME_SECONDS, 3)


def speech_windows(blocks: Iterable[np.ndarray]) -> Iterator[Window]:
    """Finds the speech in a stream of sound.

    Args:
        blocks: 16 kHz samples. Each block but the last is a whole number of `FRAME`s.

    Yields:
        Windows, in order. They end in pauses, so that no word is cut in two.

    Example:
        >>> list(speech_windows([np.zeros(RATE, np.float32)]))
        []
    """
    held = np.empty(0, _RECORD)
    for frames in _near_speech(_judged(blocks)):
        held = np.concatenate([held, frames])
        while len(held) > WINDOW_FRAMES:
            cut = _clearest_pause(held["voice"][:WINDOW_FRAMES])
            yield Window(held[:cut])
            held = held[cut:]
    if (held["voice"] >= _SPEECH).any():
        yield Window(held)


def _judged(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    detector, count = None, 0
    for block in blocks:
        samples = np.pad(block, (0, -len(block) % FRAME)).reshape(-1, FRAME)
        frames = np.zeros(len(samples), _RECORD)
        frames["index"], frames["samples"] = count + np.arange(len(samples)), samples
        if block.any():
            detector = detector or VoiceDetector()
            frames["voice"] = detector(samples)
        count += len(samples)
        yield frames


def _near_speech(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The frames within `_MARGIN` of speech. The last of a block wait to see how the next one starts."""
    waiting, last_speech = np.empty(0, _RECORD), -np.inf
    for block in blocks:
        frames = np.concatenate([waiting, block])
        indexes = frames["index"]
        speech = np.r_[last_speech, indexes[frames["voice"] >= _SPEECH], np.inf]
        following = np.searchsorted(speech, indexes)
        is_near = np.minimum(speech[following] - indexes, indexes - speech[following - 1]) <= _MARGIN
        last_speech = speech[-2]
        waiting = frames[indexes > max(last_speech + _MARGIN, indexes[-1] - _MARGIN)]
        yield frames[is_near]


def _clearest_pause(voice: np.ndarray) -> int:
    """The index to cut before. Of pauses that are about as clear, it is in the last."""
    first = len(voice) - _LAST_PART
    mean_voice = np.convolve(voice[first:], np.ones(_PAUSE) / _PAUSE, "valid")
    return first + int(np.argmin(mean_voice + np.linspace(0.1, 0, len(mean_voice)))) + _PAUSE // 2
