"""From an article and its video to a summary and a cover."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self, overload

import torch

from fastdims.data.manifest import Row, check_article
from fastdims.errors import InputError
from fastdims.runtime.device import pick_device
from fastdims.summarizer.result import Result

Video = str | os.PathLike | Sequence[str | os.PathLike] | None
"""A video file, a list of image files, a .npy file of features, or nothing."""


class Route(Protocol):
    """A way to summarise."""

    window: int
    """How many rows it likes at once."""
    identity: Any
    """JSON that changes when its results would."""

    def __call__(self, rows: Sequence[Row], covers: int, explain: bool) -> list[Result | InputError]: ...


class Summarizer:
    """
    >>> summarizer = Summarizer.from_pretrained("model")
    >>> result = summarizer("The article's text", "video.mp4")
    >>> result.summary, result.covers[0].seconds, result.covers[0].image()
    """

    def __init__(self, route: Route):
        self.route = route

    @classmethod
    def from_pretrained(
        cls, folder_or_hub_id: Path | str, device: torch.device | str | None = None, **settings: Any
    ) -> Self:
        """A trained DIMS model. `settings` may change the search, as in `beams=8`, and what it reads."""
        from fastdims.store.folder import ModelFolder
        from fastdims.summarizer.trained import TrainedRoute

        return cls(
            TrainedRoute(ModelFolder.open(folder_or_hub_id).for_inference(settings), pick_device(device))
        )

    @classmethod
    def untrained(
        cls,
        summarizer: str | None = None,
        image_text_model: str | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Needs no model of yours: a pretrained summariser, and an image-text model for the covers."""
        from fastdims.summarizer.untrained import UntrainedRoute

        return cls(UntrainedRoute(summarizer, image_text_model, pick_device(device)))

    @overload
    def __call__(
        self, article: str, video: Video = None, *, covers: int = 1, explain: bool = False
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
        """Takes one article's text and its video, or lists of both. `explain` adds what the page shows."""
        if isinstance(article, os.PathLike | bytes):
            raise InputError("the article must be its text, as a str")
        if single := isinstance(article, str):
            articles, videos = [article], [video]
        else:
            articles = list(article)
            videos = [None] * len(articles) if video is None else video
            if isinstance(videos, str | os.PathLike) or len(videos := list(videos)) != len(articles):
                raise InputError(f"{len(articles)} articles need a list of as many videos, or None")
        results = []
        rows = [_row(n, *pair, single) for n, pair in enumerate(zip(articles, videos, strict=True))]
        for number, result in enumerate(self.each(rows, covers=covers, explain=explain)):
            if isinstance(result, InputError):
                raise result if single else InputError(f"article {number}: {result}")
            results.append(result)
        return results[0] if single else results

    def each(
        self, rows: Iterable[Row], *, covers: int = 1, explain: bool = False
    ) -> Iterator[Result | InputError]:
        """Streams the results in order. A row that fails yields its error, and the rest go on."""
        if not 0 <= covers <= 100:
            raise InputError(f"covers must be from 0 to 100, not {covers}")
        rows = iter(rows)
        while window := list(islice(rows, self.route.window)):
            yield from self.route(window, covers, explain)


def _row(number: int, article: str, video: Video, single: bool) -> Row:
    try:
        if not isinstance(article, str):
            raise InputError("the article must be its text, as a str")
        row = Row(number, str(number), check_article(article))
    except InputError as error:
        raise error if single else InputError(f"article {number}: {error}") from None
    if not isinstance(video, str | os.PathLike):
        return row._replace(frames=[os.fspath(image) for image in video or ()])
    file = os.fspath(video)
    return row._replace(features=file) if file.lower().endswith(".npy") else row._replace(video=file)
