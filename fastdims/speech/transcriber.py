"""From a video to its transcript."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastdims.backbones.loading import loaded_once, state_before_use
from fastdims.io.transcripts import Cue, read_subtitle_stream
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.runtime.progress import progress
from fastdims.settings import DEFAULT_SPEECH_MODEL
from fastdims.speech.audio import RATE, AudioTrack, MediaFile
from fastdims.speech.recognizer import Recognizer
from fastdims.speech.voice import FRAME
from fastdims.speech.windows import speech_windows

_BLOCK = 512 * FRAME  # samples read at a time: 16 s


@dataclass(frozen=True)
class Transcript:
    """What is said in a video.

    Attributes:
        cues: In order, with times in seconds from the video's first picture.
        notes: What a user should know, such as why there are no cues.

    Example:
        >>> transcript = Transcriber()("talk.mp4")  # doctest: +SKIP
        >>> print(*transcript.notes, *(cue.text for cue in transcript.cues))  # doctest: +SKIP
    """

    cues: list[Cue]
    notes: list[str] = field(default_factory=list)


class Transcriber:
    """Reads a video's subtitles, or else recognises its speech. Several threads may call one.

    The model loads when speech is first heard, so a video without any downloads nothing.

    Args:
        model: A Whisper model's folder or Hub name.
        device: By default a GPU, if there is one.
        language: What is spoken, as a code such as "zh". By default it is detected.

    Example:
        >>> Transcriber()("talk.mp4").cues  # doctest: +SKIP
        [Cue(text='The ferry leaves at noon.', start=1.0, end=3.0)]
    """

    def __init__(
        self,
        model: str = DEFAULT_SPEECH_MODEL,
        device: torch.device | str | None = None,
        language: str | None = None,
    ) -> None:
        self.model, self.device, self.language = str(model), pick_device(device), language

    @property
    def identity(self) -> Any:
        """JSON that changes whenever its results would."""
        precision = self.device.type, str(fastest_dtype(self.device))
        return self.model, state_before_use(self.model), self.language, precision

    def __call__(self, video: Path | str) -> Transcript:
        """Transcribes a video.

        Args:
            video: A video or audio file.

        Returns:
            Its own subtitles if it has any as text, and else what `recognize` gives.
        """
        cues = read_subtitle_stream(video, MediaFile(video).length)
        return Transcript(cues) if cues else self.recognize(video)

    def recognize(self, video: Path | str) -> Transcript:
        """Recognises a video's speech, whether or not it has subtitles.

        Args:
            video: A video or audio file. Of several audio tracks, the first that holds speech is used.

        Returns:
            The transcript. With no speech it has no cues, and one note that says so.
        """
        if not (tracks := MediaFile(video).audio_tracks()):
            return Transcript([], [f"{video} has no audio track, so there is no speech to transcribe."])
        for track in tracks:
            if cues := self._cues(track):
                damage = f"Parts of the sound of {video} are damaged, so its transcript may lack words."
                return Transcript(cues, [damage] if track.damaged else [])
        if any(track.damaged for track in tracks):
            return Transcript(
                [], [f"No speech was heard in {video}, but not all of its sound could be decoded."]
            )
        return Transcript([], [f"No speech was heard in {video}."])

    @loaded_once
    def _recognizer(self) -> Recognizer:
        return Recognizer(self.model, self.device)

    def _cues(self, track: AudioTrack) -> list[Cue]:
        with progress("Recognising speech (seconds)", round(track.seconds) or None) as advance:

            def blocks() -> Iterator[np.ndarray]:
                for block in track.blocks(_BLOCK):
                    yield block
                    advance(len(block) / RATE)

            windows = speech_windows(blocks())
            if (first := next(windows, None)) is None:
                return []
            return list(self._recognizer(chain([first], windows), self.language))
