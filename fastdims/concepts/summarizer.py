"""Phase II: the concepts seen in a video go before its transcript, into a pretrained summariser."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastdims.concepts.config import FRAMES_PER_SEGMENT
from fastdims.concepts.dataset import as_prose
from fastdims.concepts.features import middle_frames
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.covers.matching import match_covers
from fastdims.errors import InputError
from fastdims.io.segments import Segment, segment_of
from fastdims.io.transcripts import Cue, by_segment, joined, plain_cues, read_subtitle_stream
from fastdims.settings import DEFAULT_SUMMARIZER
from fastdims.store.hub import model_folder
from fastdims.summarizer.result import Result
from fastdims.video.shots import detect_shots
from fastdims.writers.pretrained import ALREADY_SHORT, SPAN, Decoding, TextSummarizer

_WANTED_CONCEPTS = 9  # about the steps of a recipe
SUMMARIZER_FOLDER = "summarizer"
"""Where a model's folder holds its fine-tuned summariser, if it has one."""


class Seen(NamedTuple):
    segment: Segment
    concepts: list[Concept]


@dataclass
class ConceptResult(Result):
    segments: list[Seen] = field(default_factory=list)
    finished: bool = True
    """False while more segments are to come."""

    def to_dict(self, relative_to: Path | None = None) -> dict[str, Any]:
        segments = [
            {"start": start, "end": end, "concepts": [concept._asdict() for concept in concepts]}
            for (start, end), concepts in self.segments
        ]
        return super().to_dict(relative_to) | {"segments": segments, "finished": self.finished}


def prompt_of(concepts: Iterable[Sequence[Concept]]) -> str:
    """It goes before the transcript, where news summarisers look hardest."""
    return as_prose(concept.text for segment in concepts for concept in segment)


def per_segment(model: ConceptModel, segments: int) -> int:
    """One, or up to three where segments are too few to tell the story and the list has near-synonyms."""
    return max(1, min(3, _WANTED_CONCEPTS // max(segments, 1), len(model.concepts) // 100))


def summarizer_of(folder_or_hub_id: Path | str) -> str:
    own = model_folder(folder_or_hub_id) / SUMMARIZER_FOLDER
    return str(own) if own.is_dir() else DEFAULT_SUMMARIZER


class ConceptSummarizer:
    def __init__(
        self, model: ConceptModel, summarizer: TextSummarizer | None = None, top: int | None = None
    ) -> None:
        """`top` concepts are taken from each segment. None means `per_segment`, or one in a stream."""
        if top is not None and top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        self.model, self.top = model, top
        self.summarizer = summarizer or TextSummarizer(device=model.encoder.device)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: Path | str,
        summarizer: str | None = None,
        *,
        device: torch.device | str | None = None,
        decoding: Decoding | None = None,
        top: int | None = None,
    ) -> Self:
        """The summariser is the one named, else the model's own, else the default."""
        model = ConceptModel.from_pretrained(folder_or_hub_id, device)
        return cls(
            model, TextSummarizer(summarizer or summarizer_of(folder_or_hub_id), device, decoding), top
        )

    def __call__(
        self,
        video: Path | str,
        transcript: str | Sequence[Cue] | None = None,
        segments: Sequence[Segment] | None = None,
        covers: int = 0,
    ) -> ConceptResult:
        """With no `transcript` the video's subtitles are read; with no `segments` its shots are found."""
        cues, segments = self._inputs(video, transcript, segments)
        frames = middle_frames(video, segments, self.model.encoder.image_side)
        embeddings = self.model.embed_segments(frames, len(segments))
        concepts = self.model.nearest(embeddings, self.top or per_segment(self.model, len(segments)))
        summary = self.summarizer([joined(cues)], [prompt_of(concepts)])[0]
        return self._result(summary, video, cues, list(map(Seen, segments, concepts)), covers)

    def stream(
        self,
        video: Path | str,
        transcript: str | Sequence[Cue] | None = None,
        segments: Sequence[Segment] | None = None,
        covers: int = 0,
    ) -> Iterator[ConceptResult]:
        """The summary so far after each segment of a file. The last has the covers."""
        cues, segments = self._inputs(video, transcript, segments)
        so_far = self.incremental()
        frames = middle_frames(video, segments, self.model.encoder.image_side)
        for done, (shown, said) in enumerate(zip(frames, by_segment(cues, segments), strict=True), 1):
            summary = so_far.add(shown, said)
            seen = list(map(Seen, segments, so_far.concepts))
            if done < len(segments):
                yield ConceptResult(summary, segments=seen, finished=False)
            else:
                yield self._result(summary, video, cues, seen, covers)

    def incremental(self) -> "IncrementalSummary":
        return IncrementalSummary(self)

    def _inputs(
        self, video: Path | str, transcript: str | Sequence[Cue] | None, segments: Sequence[Segment] | None
    ) -> tuple[Sequence[Cue], list[Segment]]:
        if transcript is None:
            transcript = read_subtitle_stream(video)
        cues = plain_cues(transcript) if isinstance(transcript, str) else transcript
        self.summarizer.checked(joined(cues), "the transcript")
        if segments is None:
            return cues, detect_shots(video)
        if not segments:
            raise InputError("there are no segments: pass None to split the video at its cuts")
        return cues, sorted(segment_of(times, f"segment {n}") for n, times in enumerate(segments, 1))

    def _result(
        self, summary: str, video: Path | str, cues: Sequence[Cue], seen: list[Seen], covers: int
    ) -> ConceptResult:
        chosen = match_covers(self.model.encoder, summary, video, covers) if covers else []
        notes = [] if cues else ["There is no transcript, so the summary rests on the concepts alone."]
        return ConceptResult(summary, chosen, notes, article=joined(cues), segments=seen)


class IncrementalSummary:
    """Encodes each segment once, as it comes. Only the decoder runs over all that came before."""

    def __init__(self, parent: ConceptSummarizer) -> None:
        self._model, self._summarizer, self._top = parent.model, parent.summarizer, parent.top or 1
        self.summary = ""
        self.concepts: list[list[Concept]] = []
        """Of each segment so far."""
        self._named: set[str] = set()
        self._states: list[Tensor] = []
        self._recent = ""

    @torch.no_grad()
    def add(self, frames: Tensor | None = None, transcript: str = "") -> str:
        """The summary so far, given a segment's frames, uint8 RGB [N, 3, H, W], and what is said in it."""
        summarizer = self._summarizer
        summarizer.checked(f"{self._recent} {transcript}", "the transcript")  # a few words tell no language
        concepts = []
        if frames is not None:
            first = max(0, (len(frames) - FRAMES_PER_SEGMENT + 1) // 2)
            [concepts] = self._model.predict([frames[first : first + FRAMES_PER_SEGMENT]], self._top)
        self.concepts.append(concepts)
        prompt = prompt_of([[concept for concept in concepts if concept.text not in self._named]])
        self._named.update(concept.text for concept in concepts)
        if not (text := f"{prompt} {transcript}".strip()):
            return self.summary
        states = summarizer.encode(transcript, prompt)
        if self._states and sum(map(len, self._states)) + len(states) > SPAN * summarizer.limit:
            self._states = [summarizer.encode(self.summary)]  # bounds a step's cost in an endless stream
        self._states.append(states)
        self._recent = f"{self._recent} {text}"[-2000:].strip()
        if summarizer.reader.count(self._recent) < ALREADY_SHORT:
            self.summary = self._recent
        else:
            self.summary = summarizer.decode(torch.cat(self._states))
        return self.summary
