"""The arguments of a call in Python, as rows like those of a manifest."""

import os
from collections.abc import Sequence
from typing import Any

from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.io.articles import check_article

Video = str | os.PathLike | Sequence[str | os.PathLike] | None
"""A video file, a list of image files, a .npy file of features, or nothing."""


def row_of(article: str | None, video: Video, number: int = 0) -> Row:
    """One article, or none, with its video."""
    if article is None and not video:
        raise InputError("there is neither an article nor a video")
    if not isinstance(article, str | None):
        raise InputError("the article must be its text, as a str")
    row = Row(number, id=str(number), content="" if article is None else check_article(article))
    if not isinstance(video, str | os.PathLike):
        return row._replace(frames=[os.fspath(image) for image in video or ()])
    file = os.fspath(video)
    return row._replace(features=file) if file.lower().endswith(".npy") else row._replace(video=file)


def rows_of(articles: Any, videos: Any) -> list[Row]:
    """A list of articles, with as many videos or with None."""
    articles = list(articles)
    videos = [None] * len(articles) if videos is None else videos
    if isinstance(videos, str | os.PathLike) or len(videos := list(videos)) != len(articles):
        raise InputError(f"{len(articles)} articles need a list of as many videos, or None")
    rows = []
    for number, (article, video) in enumerate(zip(articles, videos, strict=True)):
        try:
            rows.append(row_of(article, video, number))
        except InputError as error:
            raise InputError(f"article {number}: {error}") from None
    return rows
