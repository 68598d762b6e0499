"""From windows of speech to cues: batching, the language, and what to do when Whisper goes wrong."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean

import numpy as np
import torch

from fastdims.backbones.loading import load_part, load_tokenizer, load_whole, loading
from fastdims.errors import InputError
from fastdims.io.transcripts import Cue
from fastdims.runtime.device import fastest_dtype
from fastdims.settings import DEFAULT_SPEECH_MODEL
from fastdims.speech.audio import RATE
from fastdims.speech.cues import Piece, cues_of
from fastdims.speech.languages import LanguageVote
from fastdims.speech.search import Hypothesis, greedy_search
from fastdims.speech.whisper import Decoder, Memory, Whisper
from fastdims.speech.windows import Window

_BATCH_BYTES = 2**30  # of cross-attention keys and values
_BATCH_WINDOWS = 32

# Whisper continues in the style of the text that it is told came before. Without any, it writes Mandarin
# in either script, and often with no punctuation.
STYLES = {"zh": "以下是普通话的句子，使用简体中文。"}

# A window is not speech if Whisper thinks so, and is also unsure of what it wrote. The values are OpenAI's.
_NO_SPEECH = 0.6
_UNSURE = -1.0  # mean log-probability
_BRIEF = 2.0  # seconds of speech; for a noise this short, Whisper writes "you" and is sure of it

_SKIPPED_SECONDS = 2.0  # of speech under one token, from which Whisper must have passed over words
_SHORTEST_HALVED = 4.0  # seconds


@dataclass
class _Heard:
    window: Window
    language: str
    no_speech: float
    hypothesis: Hypothesis
    boundaries: np.ndarray

    @property
    def is_speech(self) -> bool:
        is_doubtful = self.is_unsure or self.window.speech_seconds() < _BRIEF
        return not (self.no_speech > _NO_SPEECH and is_doubtful)

    @property
    def is_unsure(self) -> bool:
        return fmean(self.hypothesis.log_probabilities) < _UNSURE

    @property
    def is_whole(self) -> bool:
        spans = pairwise([*self.boundaries, self.window.seconds])
        skips = any(self.window.speech_seconds(start, end) > _SKIPPED_SECONDS for start, end in spans)
        return self.hypothesis.finished and not skips


class Recognizer:
    """A loaded Whisper model. Several threads may call one.

    Args:
        name: Its folder or Hub name.
        device: Where it runs.

    Example:
        >>> recognizer = Recognizer("openai/whisper-tiny", torch.device("cpu"))  # doctest: +SKIP
        >>> cues = list(recognizer(speech_windows(blocks), language=None))  # doctest: +SKIP
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        with loading(name, "a speech recogniser") as transformers:
            if load_part(transformers.AutoConfig, name).model_type != "whisper":
                raise InputError(f"{name} is not a Whisper model such as {DEFAULT_SPEECH_MODEL}")
            self.spectrogram = load_part(transformers.WhisperFeatureExtractor, name)
            self.tokenizer = load_tokenizer(name)
            model = load_whole(transformers.WhisperForConditionalGeneration, name, fastest_dtype(device))
        self.whisper = Whisper(model.to(device).eval())
        self.marks: dict[str, int] = self.tokenizer.get_added_vocab()
        self.end = self.tokenizer.eos_token_id
        settings = model.generation_config
        banned = [token for token in settings.suppress_tokens or () if token < self.end]
        self.banned = torch.tensor(banned, dtype=torch.long, device=device)
        self.languages: dict[str, int] = {}
        """The mark of each language, by its code. A model for English alone has none."""
        if getattr(settings, "is_multilingual", True):
            marks = range(self.marks["<|startoftranscript|>"] + 1, self.marks["<|translate|>"])
            self.languages = {self.tokenizer.convert_ids_to_tokens(mark).strip("<|>"): mark for mark in marks}
        self.batch_size = int(np.clip(_BATCH_BYTES // self.whisper.window_bytes, 1, _BATCH_WINDOWS))

    def __call__(self, windows: Iterable[Window], language: str | None) -> Iterator[Cue]:
        """Transcribes the speech of one file.

        Args:
            windows: In order. Only a batch of them is held at a time.
            language: A code such as "zh", or None to detect it.

        Yields:
            The cues, in order.
        """
        codes = list(self.languages) or ["en"]
        if language and language not in codes:
            raise InputError(f"{self.name} knows no language {language!r}, only {', '.join(sorted(codes))}")
        vote = LanguageVote([language] if language else codes)
        for heard in self._mended(iter(windows), vote):
            yield from cues_of(list(self._pieces(heard)), heard.window, heard.language)

    def _mended(self, windows: Iterator[Window], vote: LanguageVote) -> Iterator[_Heard]:
        """Where Whisper loops, stops early or passes over words, it hears each half of the window again."""
        while batch := self._hear(islice(windows, self.batch_size), vote):
            for heard in batch:
                if not heard.is_speech:
                    continue
                if heard.is_whole:
                    yield heard
                elif heard.window.seconds >= _SHORTEST_HALVED:
                    halves_vote = LanguageVote(vote.codes, main=heard.language)
                    yield from self._mended(iter(heard.window.halves()), halves_vote)
                elif not heard.is_unsure:
                    yield heard

    @torch.inference_mode()
    def _hear(self, windows: Iterable[Window], vote: LanguageVote) -> list[_Heard]:
        memory = Memory(self.whisper.config, self.batch_size, like=self.whisper.embeddings)
        batch = []
        for window in windows:  # each is encoded as it is read, so that the progress bar moves evenly
            features = self.spectrogram(window.samples, sampling_rate=RATE, return_tensors="pt")
            self.whisper.encode(features.input_features, memory)
            batch.append(window)
        if not batch:
            return []
        rows = list(range(len(batch)))
        start = torch.full((len(batch), 1), self.marks["<|startoftranscript|>"], device=self.device)
        logits = Decoder(self.whisper, memory, rows)(start).logits.cpu()
        no_speech = logits.softmax(-1)[:, self.marks["<|notimestamps|>"] - 1].numpy()  # its name varies
        chances = logits[:, [self.languages.get(code, self.end) for code in vote.codes]].softmax(-1).numpy()
        languages = vote(chances, np.array([window.speech_seconds() for window in batch]) * (1 - no_speech))
        heard = {}
        for language in set(languages):
            group = [row for row in rows if languages[row] == language]
            decoder = Decoder(self.whisper, memory, group)
            hypotheses = greedy_search(decoder, self._prompt(language), self.end, self.banned)
            for row, hypothesis in zip(group, hypotheses, strict=True):
                boundaries = hypothesis.boundaries(batch[row].seconds)
                heard[row] = _Heard(batch[row], language, no_speech[row], hypothesis, boundaries)
        return [heard[row] for row in rows]

    def _prompt(self, language: str) -> list[int]:
        prompt = [self.marks["<|startoftranscript|>"]]
        if self.languages:
            prompt += [self.languages[language], self.marks["<|transcribe|>"]]
        if language in STYLES:
            style = self.tokenizer.encode(" " + STYLES[language], add_special_tokens=False)
            prompt = [self.marks["<|startofprev|>"], *style, *prompt]
        return [*prompt, self.marks["<|notimestamps|>"]]

    def _pieces(self, heard: _Heard) -> Iterator[Piece]:
        """The tokens' text, with those that hold parts of one character put together."""
        tokens, first = heard.hypothesis.tokens, 0
        for stop in range(1, len(tokens) + 1):
            text = self.tokenizer.decode(tokens[first:stop], clean_up_tokenization_spaces=False)
            if not text.endswith("\ufffd"):
                yield Piece(text.replace("\ufffd", ""), heard.boundaries[first], heard.boundaries[stop])
                first = stop
