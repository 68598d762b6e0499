"""Whisper, from windows of speech to cues."""

import threading
from collections.abc import Iterable, Iterator

import torch

from fastdims.backbones.loading import load_part, load_whole, loading
from fastdims.io.transcripts import Cue
from fastdims.runtime.device import fastest_dtype
from fastdims.speech.audio import RATE
from fastdims.speech.windows import Window


class Recognizer:
    """A loaded Whisper model."""

    def __init__(self, name: str, device: torch.device) -> None:
        with loading(name, "a speech recogniser") as transformers:
            self.processor = load_part(transformers.WhisperProcessor, name)
            model = load_whole(transformers.WhisperForConditionalGeneration, name, fastest_dtype(device))
        self.model = model.to(device).eval()
        self._running = threading.Lock()

    def __call__(self, windows: Iterable[Window], language: str | None) -> Iterator[Cue]:
        """The cues of each window in turn."""
        for window in windows:
            features = self.processor(window.samples, sampling_rate=RATE, return_tensors="pt").input_features
            with self._running:
                [tokens] = self.model.generate(
                    features.to(self.model.device, self.model.dtype), language=language, task="transcribe"
                )
            if text := self.processor.decode(tokens, skip_special_tokens=True).strip():
                yield Cue(text, *window.span(0, window.seconds))
