"""Phase II: the concepts seen in a video go before its transcript, and both go through the one pipeline."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastdims.concepts.dataset import as_prose
from fastdims.concepts.incremental import IncrementalSummary
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.segments import middle_frames, single_frames, with_short_shots_joined
from fastdims.covers.matching import ImageTextChooser
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.io.segments import Segment, segment_of
from fastdims.io.transcripts import Cue, by_segment, plain_cues
from fastdims.settings import DEFAULT_SUMMARIZER, Decoding
from fastdims.speech import Transcriber
from fastdims.store.hub import at_revision, model_folder
from fastdims.store.layout import SUMMARIZER_FOLDER
from fastdims.summarizer import Result, Summarizer
from fastdims.summarizer.result import Seen
from fastdims.video import probe
from fastdims.video.shots import detect_shots
from fastdims.writers.auto import AutoWriter
from fastdims.writers.pretrained import TextSummarizer
from fastdims.writers.writer import Draft, Writer

_WANTED_CONCEPTS = 9  # about the steps of a recipe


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


class Writers(NamedTuple):
    """The writer to try first, and the one for a transcript that it cannot read."""

    first: Writer
    fallback: Writer | None = None


def load_writers(
    device: torch.device,
    *,
    named: str | None = None,
    default: str = DEFAULT_SUMMARIZER,
    decoding: Decoding | None = None,
    headline: bool = False,
) -> Writers:
    """A model that the user `named` writes everything. Otherwise `default` writes the summaries it can."""
    search = {key: value for key, value in asdict(decoding or Decoding()).items() if value is not None}
    automatic = AutoWriter.load(Options(device, summarizer=named, search=search, headline=headline))
    if named or headline:
        return Writers(automatic)
    return Writers(TextSummarizer(default, device, decoding), fallback=automatic)


class _Inputs(NamedTuple):
    story: Story
    writer: Writer
    segments: list[Segment]
    frames: Iterator[Tensor]  # of each segment


class ConceptSummarizer:
    """Summarises a video from its transcript and the concepts seen in it. Several threads may share one.

    Args:
        model: Names what each segment shows. Its image-text model also chooses the covers.
        summarizer: Any writer. By default BART, and for other languages what `Summarizer.untrained` takes.
        top: The most concepts to take from a segment. None means `per_segment`, or one in a stream.
        headline: Have the default writer give a headline in place of a summary.
        fallback: Writes where `summarizer` cannot read the transcript, which is otherwise refused.
        transcriber: Finds what is said where no transcript is given. By default, with Whisper.

    Example:
        >>> summarizer = ConceptSummarizer(ConceptModel.untrained(["a rocket lifts off", "a crowd cheers"]))
        >>> summarizer("launch.mp4", "The rocket left at dawn.").summary
    """

    def __init__(
        self,
        model: ConceptModel,
        summarizer: Writer | None = None,
        top: int | None = None,
        *,
        headline: bool = False,
        fallback: Writer | None = None,
        transcriber: Transcriber | None = None,
    ) -> None:
        if top is not None and top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if summarizer and headline:
            raise InputError("headline is for the default writer: leave it out, or the summarizer")
        device = model.encoder.device
        writers = Writers(summarizer) if summarizer else load_writers(device, headline=headline)
        self.model, self.top = model, top
        self.summarizer, self.fallback = writers.first, fallback or writers.fallback
        self.transcriber = transcriber or Transcriber(device=device)

    @property
    def encoder_decoder(self) -> TextSummarizer:
        """`summarizer`, for a live feed or an evaluation, which take no other kind of writer."""
        if not isinstance(self.summarizer, TextSummarizer):
            raise InputError(f"this needs an encoder-decoder summariser, such as {DEFAULT_SUMMARIZER}")
        return self.summarizer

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
        headline: bool = False,
        transcriber: Transcriber | None = None,
    ) -> Self:
        """Loads what `fastdims concepts train` wrote.

        Args:
            folder_or_hub_id: The concept model.
            summarizer: A folder or Hub name. By default the model's own summariser, or else BART.
            device: By default a GPU, if there is one.
            decoding: Changes to the summariser's search.
            top: The most concepts to take from a segment.
            revision: A branch, tag or commit of a concept model on the Hub.
            headline: Write a headline in place of a summary.
            transcriber: Finds what is said where no transcript is given.

        Returns:
            The summarizer.

        Example:
            >>> ConceptSummarizer.from_pretrained("model", decoding=Decoding(beams=2))
        """
        folder_or_hub_id = at_revision(folder_or_hub_id, revision)
        model = ConceptModel.from_pretrained(folder_or_hub_id, device)
        writers = load_writers(
            model.encoder.device,
            named=summarizer,
            default=summarizer_of(folder_or_hub_id),
            decoding=decoding,
            headline=headline,
        )
        return cls(model, writers.first, top, fallback=writers.fallback, transcriber=transcriber)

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
            transcript: Text, or cues. By default the video's subtitles, or else its recognised speech.
            segments: Their starts and ends, in seconds. By default the video's shots.
            covers: The most covers to give. They are matched with the summary.

        Returns:
            The result, with `segments`. If nothing was said and no concept was seen, its summary is empty.

        Example:
            >>> summarizer("dinner.mp4", read_transcript("dinner.vtt"), segments=[(0, 40), (40, 95)])
        """
        story, writer, segments, frames = self._inputs(video, transcript, segments)
        embeddings = self.model.embed_segments(frames, len(segments))
        concepts = self.model.nearest(embeddings, self.top or per_segment(self.model, len(segments)))
        return self._result(writer, story, segments, concepts, covers)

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
        story, writer, segments, frames = self._inputs(video, transcript, segments)
        is_encoder_decoder = writer is self.summarizer and isinstance(writer, TextSummarizer)
        so_far = self.incremental() if is_encoder_decoder else _Rewritten(self, writer, story)
        for shown, said in zip(frames, by_segment(story.transcript or (), segments), strict=True):
            summary = so_far.add(shown, said)
            seen = list(map(Seen, segments, so_far.concepts))
            if len(seen) < len(segments):
                yield Result(summary, segments=seen, finished=False)
            else:
                yield self._result(_AlreadyWritten(summary), story, segments, so_far.concepts, covers)

    def incremental(self) -> IncrementalSummary:
        """Starts a summary of a live feed.

        Returns:
            An empty summary, to `add` segments to.

        Example:
            >>> so_far = summarizer.incremental()
        """
        return IncrementalSummary(self)

    def _inputs(
        self, video: Path | str, transcript: str | Sequence[Cue] | None, segments: Sequence[Segment] | None
    ) -> _Inputs:
        """Bad input is refused before the slow work that would follow it."""
        if segments is not None and not segments:
            raise InputError("there are no segments: pass None to split the video at its cuts")
        given = sorted(segment_of(times, f"segment {n}") for n, times in enumerate(segments or (), 1))
        story = Story(Row(number=0, id="0", content="", video=os.fspath(video)))
        story.note(*probe(video).notes)
        if transcript is None:
            heard = self.transcriber(video)
            transcript = heard.cues
            story.note(*heard.notes)
        story.transcript = plain_cues(transcript) if isinstance(transcript, str) else transcript
        writer = self._writer_for(story)

        # A trained model has learned from three middle frames. To any other they are nearly one picture.
        if given or self.model.trained_on:
            chosen, read = given or detect_shots(video), middle_frames
        else:
            chosen, read = with_short_shots_joined(detect_shots(video)), single_frames
        return _Inputs(story, writer, chosen, read(video, chosen, self.model.encoder.image_side))

    def _writer_for(self, story: Story) -> Writer:
        if story.text:
            try:
                self.summarizer.check(story)
            except InputError:
                if not self.fallback:
                    raise
                self.fallback.check(story)
                return self.fallback
        return self.summarizer

    def _result(
        self,
        writer: Writer,
        story: Story,
        segments: list[Segment],
        concepts: list[list[Concept]],
        covers: int,
    ) -> Result:
        story.seen = prompt_of(concepts)
        if not story.seen:
            story.note("The video shows none of the concepts.")
        elif not story.text:
            story.note("There is no transcript, so the summary rests on the concepts alone.")
        pipeline = Summarizer(writer, ImageTextChooser(self.model.encoder), self.transcriber)
        return replace(pipeline.one(story, covers), segments=list(map(Seen, segments, concepts)))


class _Rewritten:
    """As `IncrementalSummary`, for a writer that keeps no states: it writes afresh when there is news."""

    def __init__(self, parent: ConceptSummarizer, writer: Writer, whole: Story) -> None:
        self._parent, self._writer, self._whole = parent, writer, whole
        self._cues: list[Cue] = []
        self._seen = self._summary = ""
        self.concepts: list[list[Concept]] = []

    def add(self, frames: Tensor, transcript: str) -> str:
        self.concepts += self._parent.model.predict([frames], self._parent.top or 1)
        seen = prompt_of(self.concepts)
        if transcript or seen != self._seen:
            self._cues, self._seen = [*self._cues, *plain_cues(transcript)], seen
            # With the choice of writer that the whole transcript led to: a few words tell no language.
            story = replace(self._whole, transcript=self._cues, seen=seen, shared=dict(self._whole.shared))
            [draft] = self._writer.write([story])
            if isinstance(draft, InputError):
                raise draft
            self._summary = draft.summary
        return self._summary


@dataclass
class _AlreadyWritten(Writer):
    """Hands the pipeline the summary that a stream has come to."""

    summary: str

    @property
    def identity(self) -> str:
        return self.summary

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        return [Draft(self.summary)] * len(stories)
