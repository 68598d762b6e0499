"""Packs the speech of a sound track into Whisper's 30-second windows, and leaves the rest out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fastdims.speech.audio import RATE
from fastdims.speech.voice import FRAME, VoiceDetector

FRAME_SECONDS = FRAME / RATE
WINDOW_FRAMES = 30 * RATE // FRAME

_SPEECH = 0.35  # the probability from which a frame is speech; Silero's usual 0.5 loses words under music
_SHORTEST_SPEECH = 4  # frames in a row
_LOUD_ENOUGH = 0.15  # root mean square of the loudest frame
_MOST_GAIN = 30
_MARGIN = 10  # frames kept on each side of speech
_EARLIEST_END = WINDOW_FRAMES * 3 // 4  # a window ends at the clearest pause after this frame
_PAUSE = 9  # frames over which a pause is judged

_RECORD = np.dtype([("index", int), ("voice", np.float32), ("samples", np.float32, FRAME)])


@dataclass(frozen=True)
class Window:
    """Up to 30 seconds of speech, which need not have been continuous in the track."""

    frames: np.ndarray
    """A record for each frame: its `index` in the track, its probability of `voice`, and its `samples`."""

    @property
    def samples(self) -> np.ndarray:
        """[frames * FRAME]."""
        return _amplified(self.frames["samples"]).reshape(-1)

    @property
    def seconds(self) -> float:
        """Its length."""
        return len(self.frames) * FRAME_SECONDS

    def speech_seconds(self, start: float = 0, end: float = 30) -> float:
        """How much of a stretch of the window is speech."""
        voice = self.frames["voice"][round(start / FRAME_SECONDS) : round(end / FRAME_SECONDS)]
        return np.count_nonzero(voice >= _SPEECH) * FRAME_SECONDS

    def halves(self) -> tuple["Window", "Window"]:
        """Cuts it at the clearest pause of its middle third."""
        third = len(self.frames) // 3
        cut = third + _clearest_pause(self.frames["voice"][third:-third])
        return Window(self.frames[:cut]), Window(self.frames[cut:])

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
            cut = _EARLIEST_END + _clearest_pause(held["voice"][_EARLIEST_END:WINDOW_FRAMES])
            yield Window(held[:cut])
            held = held[cut:]
    if len(_sustained_speech(held)):
        yield Window(held)


def _amplified(frames: np.ndarray) -> np.ndarray:
    """Both models miss words in a quiet recording."""
    loudest = float(np.sqrt(np.square(frames, dtype=np.float64).mean(axis=1).max()))
    return frames * max(_LOUD_ENOUGH / max(loudest, _LOUD_ENOUGH / _MOST_GAIN), 1)


def _judged(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    detector, count = None, 0
    for block in blocks:
        samples = np.pad(block, (0, -len(block) % FRAME)).reshape(-1, FRAME)
        frames = np.zeros(len(samples), _RECORD)
        frames["index"], frames["samples"] = count + np.arange(len(samples)), samples
        if block.any():
            detector = detector or VoiceDetector()
            frames["voice"] = detector(_amplified(samples))
        count += len(samples)
        yield frames


def _near_speech(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The frames within `_MARGIN` of speech. The end of each block is looked at again with the next."""
    frames, given = np.empty(0, _RECORD), -1
    for block in blocks:
        frames = np.concatenate([frames[-_MARGIN - _SHORTEST_SPEECH :], block])
        indexes = frames["index"]
        speech = np.r_[-np.inf, _sustained_speech(frames), np.inf]
        following = np.searchsorted(speech, indexes)
        distance = np.minimum(speech[following] - indexes, indexes - speech[following - 1])
        if len(near := frames[(distance <= _MARGIN) & (indexes > given)]):
            given = near["index"][-1]
            yield near


def _sustained_speech(frames: np.ndarray) -> np.ndarray:
    """The indexes of the frames of speech, but for clicks too short to be a word."""
    is_speech = frames["voice"] >= _SPEECH
    runs = np.cumsum(~is_speech)  # the same number for all of a run
    return frames["index"][is_speech & (np.bincount(runs, weights=is_speech)[runs] >= _SHORTEST_SPEECH)]


def _clearest_pause(voice: np.ndarray) -> int:
    """The index to cut before. Of pauses that are about as clear, it is in the last."""
    mean_voice = np.convolve(voice, np.ones(_PAUSE) / _PAUSE, "valid")
    return int(np.argmin(mean_voice + np.linspace(0.1, 0, len(mean_voice)))) + _PAUSE // 2
