"""The one pipeline: any writer with any cover chooser."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import torch

# Loaded now, though used later: threads that first enter a package by different modules break its import.
import fastdims.copy_head
import fastdims.nn
import fastdims.video  # noqa: F401
from fastdims.covers import CHOOSERS
from fastdims.covers.chooser import CoverChooser
from fastdims.covers.shortlist import Shortlist
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.inference.parts import Options, part_class
from fastdims.inference.story import Story, each_or_error
from fastdims.io.transcripts import read_transcript
from fastdims.runtime.device import pick_device
from fastdims.settings import DEFAULT_SPEECH_MODEL, Settings
from fastdims.speech import Transcriber
from fastdims.store.hub import at_revision
from fastdims.summarizer.inputs import Said, Video, stories_of, story_of
from fastdims.summarizer.result import Result
from fastdims.writers import WRITERS
from fastdims.writers.writer import Draft, Writer

T = TypeVar("T")

MAX_COVERS = 100


class Summarizer:
    """Writes an article's summary and chooses its video's covers. Several threads may share one.

    `from_pretrained` and `untrained` make one from names.

    Args:
        writer: Writes the summaries. None gives covers alone.
        chooser: Chooses the covers.
        transcriber: Finds what is said in a video that has no article. By default, with Whisper.

    Example:
        >>> summarizer = Summarizer.from_pretrained("model")
        >>> result = summarizer("The article's text", "video.mp4")
        >>> result.summary, result.covers[0].seconds, result.covers[0].image()
    """

    def __init__(
        self, writer: Writer | None, chooser: CoverChooser, transcriber: Transcriber | None = None
    ) -> None:
        self.writer, self.chooser, self.transcriber = writer, chooser, transcriber or Transcriber()

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: Path | str,
        device: torch.device | str | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """A summarizer whose DIMS model does both jobs, unless `options` give one to something else.

        Args:
            folder_or_hub_id: What `fastdims train` wrote, or its name on the Hugging Face Hub.
            device: By default a GPU, if there is one.
            revision: A branch, tag or commit of a model on the Hub.
            **options: The other arguments of `load`, and settings such as `beams=8`.

        Returns:
            The summarizer.

        Example:
            >>> Summarizer.from_pretrained("model", chooser="image-text", beams=8)
        """
        return cls.load(model=at_revision(folder_or_hub_id, revision), device=device, **options)

    @classmethod
    def untrained(
        cls,
        summarizer: str | None = None,
        image_text_model: str | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> Self:
        """A summarizer that needs no model of yours.

        Args:
            summarizer: An encoder-decoder or an instruction model of transformers, by folder or Hub name.
            image_text_model: A CLIP or SigLIP, which chooses the covers.
            device: By default a GPU, if there is one.
            **options: The other arguments of `load`, such as `headline=True`, and settings.

        Returns:
            The summarizer.

        Example:
            >>> Summarizer.untrained(max_length=60)(article, "video.mp4", covers=3)
            >>> Summarizer.untrained(headline=True)(None, "talk.mp4")
        """
        return cls.load(summarizer=summarizer, image_text_model=image_text_model, device=device, **options)

    @classmethod
    def load(
        cls,
        *,
        writer: str | None = None,
        chooser: str | None = None,
        model: Path | str | None = None,
        summarizer: str | None = None,
        image_text_model: str | None = None,
        headline: bool = False,
        speech_model: str | None = None,
        speech_language: str | None = None,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> Self:
        """A summarizer from the options of `fastdims summarize`. One that nothing would use is refused.

        Args:
            writer: `auto`, `dims`, `pretrained`, `headline`, `lead` or `none`. By default `dims` if there is
                a `model` and no `summarizer`, and otherwise `auto`.
            chooser: `dims`, `image-text` or `clearest`. By default `dims` if there is a `model` and no
                `image_text_model`, and otherwise `image-text`.
            model: The folder or Hub name of a DIMS model.
            summarizer: That of the model of the writer `auto`, `pretrained` or `headline`.
            image_text_model: That of the `image-text` chooser's model.
            headline: Whether to write a headline in place of a summary.
            speech_model: The folder or Hub name of the Whisper model that hears a video with no text.
            speech_language: The language that it hears, such as `zh`. By default it finds that out.
            device: By default a GPU, if there is one.
            **settings: Those of the search go to the writer. The others change what a DIMS model reads.

        Returns:
            The summarizer.

        Example:
            >>> Summarizer.load(writer="lead", chooser="dims", model="model")
        """
        writer = writer or ("dims" if model and not summarizer else "auto")
        chooser = chooser or ("dims" if model and not image_text_model else "image-text")
        writer_class = part_class("writer", writer, WRITERS)
        chooser_class = part_class("chooser", chooser, CHOOSERS)
        writer_uses = writer_class.uses if writer_class else frozenset()
        used = writer_uses | chooser_class.uses

        changes = Settings.flatten(settings)
        search = {key.removeprefix("search."): changes[key] for key in changes if key.startswith("search.")}
        reading = {key: changes[key] for key in changes if not key.startswith("search.")}
        names = {"model": model, "summarizer": summarizer, "image_text_model": image_text_model}
        unused = [f"--{option.replace('_', '-')}" for option in names if names[option] and option not in used]
        if "model" not in used:
            unused += reading
        if not writer_class:
            unused += search
            for_writing = {
                "headline": headline,
                "speech-model": speech_model,
                "speech-language": speech_language,
            }
            unused += [f"--{option}" for option, value in for_writing.items() if value]
        if unused:
            raise InputError(f"neither the writer {writer} nor the chooser {chooser} takes {unused[0]}")

        options = Options(
            device=pick_device(device),
            model=model,
            summarizer=summarizer,
            image_text_model=image_text_model,
            headline=headline,
            search=search,
            reading=reading,
            model_writes="model" in writer_uses,
        )
        return cls(
            writer=writer_class.load(options) if writer_class else None,
            chooser=chooser_class.load(options),
            transcriber=Transcriber(speech_model or DEFAULT_SPEECH_MODEL, options.device, speech_language),
        )

    @overload
    def __call__(
        self,
        article: str | None,
        video: Video = None,
        *,
        transcript: Said = None,
        covers: int = 1,
        explain: bool = False,
    ) -> Result: ...

    @overload
    def __call__(
        self,
        article: list[str] | list[str | None],
        video: Sequence[Video] | None = None,
        *,
        transcript: Sequence[Said] | None = None,
        covers: int = 1,
        explain: bool = False,
    ) -> list[Result]: ...

    def __call__(
        self,
        article: Any,
        video: Any = None,
        *,
        transcript: Any = None,
        covers: int = 1,
        explain: bool = False,
    ) -> Any:
        """Summarises one article, or a list of them in batches. Bad input raises `InputError`.

        Args:
            article: Its text, or a list of texts. For None, what is said in the video is summarised.
            video: A video's path, bytes or open file; a list of image files; a `.npy` file of features; or
                None. For a list of articles, a list of as many of those.
            transcript: What is said: its text, the `Path` of its file, or its cues. By default the video's
                subtitles, or else its recognised speech. For a list of articles, a list.
            covers: The most covers to give, from 0 to 100.
            explain: Whether a DIMS model adds what the page shows: its copied words and its attention.

        Returns:
            A `Result`, or a list of them.

        Example:
            >>> first, second = summarizer([article, other], ["video.mp4", None])
        """
        if isinstance(article, str | bytes | os.PathLike | None):
            return self.one(story_of(article, video, transcript, explain), covers)  # type: ignore[arg-type]
        results, stories = [], stories_of(article, video, transcript, explain)
        for number, result in enumerate(self.each(stories, covers=covers)):
            if isinstance(result, InputError):
                raise InputError(f"article {number}: {result}")
            results.append(result)
        return results

    def each(
        self, rows: Iterable[Row | Story], *, covers: int = 1, explain: bool = False
    ) -> Iterator[Result | InputError]:
        """Streams results, holding only a batch of rows at a time.

        Args:
            rows: As `read_manifest` gives them, or stories.
            covers: The most covers to give each row.
            explain: As in a call.

        Yields:
            In order, each row's `Result` or else its error. The other rows go on.

        Example:
            >>> for result in summarizer.each([Row(1, "a", content=article, video="video.mp4")]):
            ...     print(result)
        """
        _check_count(covers)
        stories = (row if isinstance(row, Story) else Story(row, explain=explain) for row in rows)
        window = min(part.window for part in (self.writer, self.chooser) if part)
        while batch := list(islice(stories, window)):
            yield from self._run(batch, covers)

    def one(self, story: Story, covers: int = 1) -> Result:
        """Runs a story that has other sources of text than an article.

        Args:
            story: The inputs.
            covers: The most covers to give.

        Returns:
            Its result.

        Example:
            >>> summarizer.one(Story(Row(0, "a", content="", video="talk.mp4"), transcript=cues))
        """
        _check_count(covers)
        [result] = self._run([story], covers)
        if isinstance(result, InputError):
            raise result
        return result

    def listen(self, story: Story) -> None:
        """Gives a story its transcript: the row's file or, if a writer needs text, what the video says.

        Args:
            story: One that has a transcript already stays as it is.

        Example:
            >>> summarizer.listen(story := Story(Row(0, "a", content="", video="talk.mp4")))
            >>> story.text
        """
        row, notes = story.row, list[str]()
        if story.transcript is None and row.transcript:
            story.transcript = read_transcript(row.transcript)
        elif story.transcript is None and self.writer and row.video and not row.content:
            heard = self.transcriber(row.video)
            story.transcript, notes = heard.cues, heard.notes
        if self.writer and not (story.text or story.seen or notes):
            notes = ["There is nothing to summarise, so the summary is empty."]
        story.note(*notes)

    def _run(self, stories: list[Story], covers: int) -> list[Result | InputError]:
        errors: dict[Story, InputError] = {}

        def step(
            work: Callable[[list[Story]], Sequence[T | InputError]], wanted: list[Story]
        ) -> dict[Story, T]:
            """A story that fails one step is left out of those after it."""
            done: dict[Story, T] = {}
            if batch := [story for story in wanted if story not in errors]:
                for story, outcome in zip(batch, work(batch), strict=True):
                    if isinstance(outcome, InputError):
                        errors[story] = outcome
                    else:
                        done[story] = outcome
            return done

        writer, drafts = self.writer, {}
        step(lambda batch: each_or_error(self.listen, batch), stories)
        with_text = [story for story in stories if story.text or story.seen]
        with_frames = [story for story in stories if covers and story.row.files]
        if writer:
            step(lambda batch: each_or_error(writer.check, batch), with_text)
        shortlists = step(lambda batch: self.chooser.shortlist(batch, covers), with_frames)
        if writer:
            drafts = step(writer.write, with_text)

        def finish(story: Story) -> Result:
            return _result(story, drafts.get(story, Draft("")), shortlists.get(story, Shortlist()), covers)

        results = step(lambda batch: each_or_error(finish, batch), stories)
        return [_as_given(errors.get(story) or results[story], story) for story in stories]


def _result(story: Story, draft: Draft, shortlist: Shortlist, covers: int) -> Result:
    story.shared.clear()  # it points back to the story, which would keep the frames until a collection
    return Result(
        summary=draft.summary,
        # A transcript wanders; its summary says better what a cover should show.
        covers=shortlist.best(story.row.content or draft.summary or story.text, covers),
        notes=story.notes,
        alternatives=list(draft.alternatives),
        article=story.text,
        transcript=list(story.transcript or ()),
        copied=draft.copied,
        attention=story.attention,
        inputs=[*story.row.files, *filter(None, [story.row.transcript])],
    )


def _as_given(outcome: Result | InputError, story: Story) -> Result | InputError:
    """A video that came as bytes lasts as long as its covers, and no message names its temporary file."""
    if not story.spool:
        return outcome
    if isinstance(outcome, InputError):
        return InputError(story.spool.without_path(str(outcome)))
    for cover in outcome.covers:
        story.spool.keep_for(cover)
    outcome.notes = [story.spool.without_path(note) for note in outcome.notes]
    return outcome


def _check_count(covers: int) -> None:
    if not 0 <= covers <= MAX_COVERS:
        raise InputError(f"covers must be from 0 to {MAX_COVERS}, not {covers}")
