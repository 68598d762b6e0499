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
from fastdims.runtime.device import pick_device
from fastdims.settings import Settings
from fastdims.store.hub import at_revision
from fastdims.summarizer.inputs import Video, row_of, rows_of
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

    Example:
        >>> summarizer = Summarizer.from_pretrained("model")
        >>> result = summarizer("The article's text", "video.mp4")
        >>> result.summary, result.covers[0].seconds, result.covers[0].image()
    """

    def __init__(self, writer: Writer | None, chooser: CoverChooser) -> None:
        self.writer, self.chooser = writer, chooser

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
            summarizer: An encoder-decoder model of transformers, by folder or Hub name.
            image_text_model: A CLIP or SigLIP, which chooses the covers.
            device: By default a GPU, if there is one.
            **options: The other arguments of `load`, and settings such as `max_length=60`.

        Returns:
            The summarizer.

        Example:
            >>> Summarizer.untrained(max_length=60)(article, "video.mp4", covers=3)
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
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> Self:
        """A summarizer from the options of `fastdims summarize`. One that nothing would use is refused.

        Args:
            writer: `dims`, `pretrained`, `lead` or `none`. By default `dims` if there is a `model` and no
                `summarizer`, and otherwise `pretrained`.
            chooser: `dims`, `image-text` or `clearest`. By default `dims` if there is a `model` and no
                `image_text_model`, and otherwise `image-text`.
            model: The folder or Hub name of a DIMS model.
            summarizer: That of the `pretrained` writer's model.
            image_text_model: That of the `image-text` chooser's model.
            device: By default a GPU, if there is one.
            **settings: Those of the search go to the writer. The others change what a DIMS model reads.

        Returns:
            The summarizer.

        Example:
            >>> Summarizer.load(writer="lead", chooser="dims", model="model")
        """
        writer = writer or ("dims" if model and not summarizer else "pretrained")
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
        if unused:
            raise InputError(f"neither the writer {writer} nor the chooser {chooser} takes {unused[0]}")

        options = Options(
            device=pick_device(device),
            model=model,
            summarizer=summarizer,
            image_text_model=image_text_model,
            search=search,
            reading=reading,
            model_writes="model" in writer_uses,
        )
        return cls(writer_class.load(options) if writer_class else None, chooser_class.load(options))

    @overload
    def __call__(
        self, article: str | None, video: Video = None, *, covers: int = 1, explain: bool = False
    ) -> Result: ...

    @overload
    def __call__(
        self,
        article: list[str],
        video: Sequence[Video] | None = None,
        *,
        covers: int = 1,
        explain: bool = False,
    ) -> list[Result]: ...

    def __call__(self, article: Any, video: Any = None, *, covers: int = 1, explain: bool = False) -> Any:
        """Summarises one article, or a list of them in batches. Bad input raises `InputError`.

        Args:
            article: Its text, or a list of texts. With None there are only covers.
            video: A video file, a list of image files, a `.npy` file of features, or None. For a list of
                articles, a list of as many of those.
            covers: The most covers to give, from 0 to 100.
            explain: Whether a DIMS model adds what the page shows: its copied words and its attention.

        Returns:
            A `Result`, or a list of them.

        Example:
            >>> first, second = summarizer([article, other], ["video.mp4", None])
        """
        if isinstance(article, str | bytes | os.PathLike | None):
            return self.one(Story(row_of(article, video), explain=explain), covers)  # type: ignore[arg-type]
        results = []
        for number, result in enumerate(self.each(rows_of(article, video), covers=covers, explain=explain)):
            if isinstance(result, InputError):
                raise InputError(f"article {number}: {result}")
            results.append(result)
        return results

    def each(
        self, rows: Iterable[Row], *, covers: int = 1, explain: bool = False
    ) -> Iterator[Result | InputError]:
        """Streams results, holding only a batch of rows at a time.

        Args:
            rows: As `read_manifest` gives them.
            covers: The most covers to give each row.
            explain: As in a call.

        Yields:
            In order, each row's `Result` or else its error. The other rows go on.

        Example:
            >>> for result in summarizer.each([Row(1, "a", content=article, video="video.mp4")]):
            ...     print(result)
        """
        _check_count(covers)
        rows = iter(rows)
        window = min(part.window for part in (self.writer, self.chooser) if part)
        while stories := [Story(row, explain=explain) for row in islice(rows, window)]:
            yield from self._run(stories, covers)

    def one(self, story: Story, covers: int = 1) -> Result:
        """Runs a story that has other sources of text than an article.

        Args:
            story: The inputs.
            covers: The most covers to give.

        Returns:
            Its result.

        Example:
            >>> summarizer.one(Story(Row(0, "a", content="", video="talk.mp4"), transcript=said))
        """
        _check_count(covers)
        [result] = self._run([story], covers)
        if isinstance(result, InputError):
            raise result
        return result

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
        with_text = [story for story in stories if story.text or story.seen]
        with_frames = [story for story in stories if covers and story.row.files]
        if writer:
            step(lambda batch: each_or_error(writer.check, batch), with_text)
        shortlists = step(lambda batch: self.chooser.shortlist(batch, covers), with_frames)
        if writer:
            drafts = step(writer.write, with_text)

        def finish(story: Story) -> Result:
            if writer and not (story.text or story.seen):
                story.note("There is nothing to summarise, so the summary is empty.")
            return _result(story, drafts.get(story, Draft("")), shortlists.get(story, Shortlist()), covers)

        results = step(lambda batch: each_or_error(finish, batch), stories)
        return [errors.get(story) or results[story] for story in stories]


def _result(story: Story, draft: Draft, shortlist: Shortlist, covers: int) -> Result:
    story.shared.clear()  # it points back to the story, which would keep the frames until a collection
    return Result(
        summary=draft.summary,
        # A transcript wanders; its summary says better what a cover should show.
        covers=shortlist.best(story.row.content or draft.summary, covers),
        notes=story.notes,
        alternatives=list(draft.alternatives),
        article=story.text,
        copied=draft.copied,
        attention=story.attention,
        inputs=story.row.files,
    )


def _check_count(covers: int) -> None:
    if not 0 <= covers <= MAX_COVERS:
        raise InputError(f"covers must be from 0 to {MAX_COVERS}, not {covers}")
