"""Phase II: the concepts seen in a video go before its transcript, and both go through the one pipeline."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fastdims.concepts.dataset import as_prose
from fastdims.concepts.features import middle_frames
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.covers.matching import ImageTextChooser
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.inference.story import Story
from fastdims.io.segments import Segment, segment_of
from fastdims.io.transcripts import Cue, by_segment, joined, plain_cues, read_subtitle_stream
from fastdims.settings import DEFAULT_SUMMARIZER, Decoding
from fastdims.settings.concepts import FRAMES_PER_SEGMENT
from fastdims.store.hub import at_revision, model_folder
from fastdims.store.layout import SUMMARIZER_FOLDER
from fastdims.summarizer import Result, Summarizer
from fastdims.summarizer.result import Seen
from fastdims.video import probe
from fastdims.video.shots import detect_shots
from fastdims.writers.pretrained import ALREADY_SHORT, SPAN, Encoded, TextSummarizer
from fastdims.writers.writer import Draft, Writer

_WANTED_CONCEPTS = 9  # about the steps of a recipe
_RECENT_CHARACTERS = 2000


def prompt_of(concepts: Iterable[Sequence[Concept]]) -> str:
    """Segments' concepts as sentences. They go before the transcript, where news summarisers look hardest."""
    return as_prose(concept.text for segment in concepts for concept in segment)


def per_segment(model: ConceptModel, segments: int) -> int:
    """One, or up to three where segments are too few to tell the story and the list has near-synonyms."""
    return max(1, min(3, _WANTED_CONCEPTS // max(segments, 1), len(model.concepts) // 100))


def summarizer_of(folder_or_hub_id: Path | str) -> str:
    """The name of a concept model's own summariser, or else of the default one."""
    own = model_folder(folder_or_hub_id) / SUMMARIZER_FOLDER
    return str(own) if (own / "config.json").is_file() else DEFAULT_SUMMARIZER


class ConceptSummarizer:
    """Summarises a video from its transcript and the concepts seen in it. Several threads may share one.

    Args:
        model: Names what each segment shows. Its image-text model also chooses the covers.
        summarizer: By default BART, on the model's device.
        top: The most concepts to take from a segment. None means `per_segment`, or one in a stream.

    Example:
        >>> summarizer = ConceptSummarizer(ConceptModel.untrained(["a rocket lifts off", "a crowd cheers"]))
        >>> summarizer("launch.mp4", "The rocket left at dawn.").summary
    """

    def __init__(
        self, model: ConceptModel, summarizer: TextSummarizer | None = None, top: int | None = None
    ) -> None:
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
        revision: str | None = None,
    ) -> Self:
        """Loads what `fastdims concepts train` wrote.

        Args:
            folder_or_hub_id: The concept model.
            summarizer: A folder or Hub name. By default the model's own summariser, or else BART.
            device: By default a GPU, if there is one.
            decoding: Changes to the summariser's search.
            top: The most concepts to take from a segment.
            revision: A branch, tag or commit of a concept model on the Hub.

        Returns:
            The summarizer.

        Example:
            >>> ConceptSummarizer.from_pretrained("model", decoding=Decoding(beams=2))
        """
        folder_or_hub_id = at_revision(folder_or_hub_id, revision)
        model = ConceptModel.from_pretrained(folder_or_hub_id, device)
        writer = TextSummarizer(summarizer or summarizer_of(folder_or_hub_id), device, decoding)
        return cls(model, writer, top)

    def __call__(
        self,
        video: Path | str,
        transcript: str | Sequence[Cue] | None = None,
        segments: Sequence[Segment] | None = None,
        covers: int = 0,
    ) -> Result:
        """Summarises a whole video.

        Args:
            video: Its file.
            transcript: Text, or cues. By default the video's own subtitles.
            segments: Their starts and ends, in seconds. By default the video's shots.
            covers: The most covers to give. They are matched with the summary.

        Returns:
            The result, with `segments`. If nothing was said and no concept was seen, its summary is empty.

        Example:
            >>> summarizer("dinner.mp4", read_transcript("dinner.vtt"), segments=[(0, 40), (40, 95)])
        """
        cues, segments = self._inputs(video, transcript, segments)
        frames = middle_frames(video, segments, self.model.encoder.image_side)
        embeddings = self.model.embed_segments(frames, len(segments))
        concepts = self.model.nearest(embeddings, self.top or per_segment(self.model, len(segments)))
        return self._result(self.summarizer, video, cues, segments, concepts, covers)

    def stream(
        self,
        video: Path | str,
        transcript: str | Sequence[Cue] | None = None,
        segments: Sequence[Segment] | None = None,
        covers: int = 0,
    ) -> Iterator[Result]:
        """Summarises a video file a segment at a time.

        Args:
            video: As in a call, and so are the others.
            transcript: Each sentence goes to the segment that it ends in.
            segments: By default the video's shots.
            covers: Only the last result has them.

        Yields:
            The result so far, after each segment. The last is `finished`.

        Example:
            >>> for result in summarizer.stream("dinner.mp4"):
            ...     print(result.summary)
        """
        cues, segments = self._inputs(video, transcript, segments)
        so_far = self.incremental()
        frames = middle_frames(video, segments, self.model.encoder.image_side)
        for shown, said in zip(frames, by_segment(cues, segments), strict=True):
            summary = so_far.add(shown, said)
            seen = list(map(Seen, segments, so_far.concepts))
            if len(seen) < len(segments):
                yield Result(summary, segments=seen, finished=False)
            else:
                yield self._result(_AlreadyWritten(summary), video, cues, segments, so_far.concepts, covers)

    def incremental(self) -> "IncrementalSummary":
        """Starts a summary of a live feed.

        Returns:
            An empty summary, to `add` segments to.

        Example:
            >>> so_far = summarizer.incremental()
        """
        return IncrementalSummary(self)

    def _inputs(
        self, video: Path | str, transcript: str | Sequence[Cue] | None, segments: Sequence[Segment] | None
    ) -> tuple[Sequence[Cue], list[Segment]]:
        if transcript is None:
            transcript = read_subtitle_stream(video)
        cues = plain_cues(transcript) if isinstance(transcript, str) else transcript
        self.summarizer.checked(joined(cues), "the transcript")  # refused before the frames are read
        if segments is None:
            return cues, detect_shots(video)
        if not segments:
            raise InputError("there are no segments: pass None to split the video at its cuts")
        return cues, sorted(segment_of(times, f"segment {n}") for n, times in enumerate(segments, 1))

    def _result(
        self,
        writer: Writer,
        video: Path | str,
        cues: Sequence[Cue],
        segments: list[Segment],
        concepts: list[list[Concept]],
        covers: int,
    ) -> Result:
        row = Row(number=0, id="0", content="", video=os.fspath(video))
        story = Story(row, transcript=cues, seen=prompt_of(concepts))
        story.note(*probe(video).notes)
        if not story.seen:
            story.note("The video shows none of the concepts.")
        elif not story.transcript:
            story.note("There is no transcript, so the summary rests on the concepts alone.")
        pipeline = Summarizer(writer, ImageTextChooser(self.model.encoder))
        return replace(pipeline.one(story, covers), segments=list(map(Seen, segments, concepts)))


@dataclass
class _AlreadyWritten(Writer):
    """Hands the pipeline the summary that a stream has come to."""

    summary: str

    @property
    def identity(self) -> str:
        return self.summary

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        return [Draft(self.summary)] * len(stories)


class IncrementalSummary:
    """The summary of one feed. Each segment is encoded once; only the decoder runs over all that came before.

    Args:
        parent: Has the models. Many feeds may share one.

    Example:
        >>> so_far = summarizer.incremental()
        >>> for frames, said in live_feed:
        ...     print(so_far.add(frames, said))
    """

    def __init__(self, parent: ConceptSummarizer) -> None:
        self._model, self._summarizer, self._top = parent.model, parent.summarizer, parent.top or 1
        self.summary = ""
        self.concepts: list[list[Concept]] = []
        """Of each segment so far."""
        self._named: set[str] = set()
        self._encoded: list[Encoded] = []
        self._recent = ""

    @torch.no_grad()
    def add(self, frames: Tensor | None = None, transcript: str = "") -> str:
        """Takes in the next segment. One that is refused leaves the summary as it was.

        Args:
            frames: uint8 RGB [N, 3, H, W], of which the middle three are looked at.
            transcript: What is said in it, in whole sentences.

        Returns:
            The summary so far, which is empty until something has been said or seen.

        Example:
            >>> so_far.add(frames, "Now chop the onions.")
        """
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
        encoded = summarizer.encode(transcript, prompt)
        if self._encoded and sum(map(len, self._encoded)) + len(encoded) > SPAN * summarizer.limit:
            self._encoded = [summarizer.encode(self.summary)]  # bounds a step's cost in an endless stream
        self._encoded.append(encoded)
        self._recent = f"{self._recent} {text}"[-_RECENT_CHARACTERS:].strip()
        if summarizer.reader.count(self._recent) < ALREADY_SHORT:
            self.summary = self._recent
        else:
            self.summary = summarizer.decode(self._encoded)
        return self.summary
