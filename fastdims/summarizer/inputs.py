"""The arguments of a call in Python, as stories."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.inference.story import Story
from fastdims.io.articles import check_article
from fastdims.io.folders import names_a_transcript
from fastdims.io.spool import Spool
from fastdims.io.transcripts import Cue, plain_cues
from fastdims.text.words import clean

Video = str | os.PathLike | bytes | BinaryIO | Sequence[str | os.PathLike] | None
"""A video's path, bytes or open file; a list of image files; a .npy file of features; or nothing."""

Said = str | os.PathLike | Sequence[Cue] | None
"""A transcript: its text, the `Path` of its file, or its cues. None leaves it to the video."""


def story_of(article: str | None, video: Video, transcript: Said, explain: bool, number: int = 0) -> Story:
    """One article, or none, with its video."""
    if not isinstance(article, str | None):
        raise InputError("the article must be its text, as a str")
    row = Row(number, id=str(number), content="" if article is None else check_article(article))
    story = Story(row, explain=explain)

    if _is_in_memory(video):
        story.spool = Spool(video, "video")  # type: ignore[arg-type]
        story.row = row._replace(video=str(story.spool.path))
    elif not isinstance(video, str | os.PathLike):
        story.row = row._replace(frames=_image_files(video))
    elif (file := os.fspath(video)).lower().endswith(".npy"):
        story.row = row._replace(features=file)
    else:
        story.row = row._replace(video=file)

    if isinstance(transcript, os.PathLike):
        story.row = story.row._replace(transcript=os.fspath(transcript))
    elif transcript is not None:
        story.transcript = _cues(transcript)
    if article is None and transcript is None and not story.row.files:
        raise InputError("there is neither an article nor a video")
    return story


def stories_of(articles: Any, videos: Any, transcripts: Any, explain: bool) -> list[Story]:
    """A list of articles, with as many videos and transcripts or with None for either."""
    articles, stories = list(articles), []
    videos = _one_each(videos, len(articles), "videos")
    transcripts = _one_each(transcripts, len(articles), "transcripts")
    for number, (article, video, transcript) in enumerate(zip(articles, videos, transcripts, strict=True)):
        try:
            stories.append(story_of(article, video, transcript, explain, number))
        except InputError as error:
            raise InputError(f"article {number}: {error}") from None
    return stories


def _is_in_memory(video: Any) -> bool:
    return isinstance(video, bytes | bytearray | memoryview) or hasattr(video, "read")


def _image_files(images: Any) -> list[str]:
    files = list(images or ())
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError("one article takes one video, or a list of the paths of images")
    return [os.fspath(file) for file in files]


def _cues(transcript: Any) -> list[Cue]:
    if isinstance(transcript, str):
        if names_a_transcript(name := transcript.strip()) and len(name) < 256:
            raise InputError(f"the transcript is only the name of a file, {name}; give it as a Path")
        return plain_cues(clean(transcript))
    cues = list(transcript)
    if not all(isinstance(cue, Cue) for cue in cues):
        raise InputError("the transcript must be its text, the Path of its file, or a list of Cue")
    return cues


def _one_each(values: Any, count: int, name: str) -> list[Any]:
    if values is None:
        return [None] * count
    if isinstance(values, str | os.PathLike) or _is_in_memory(values) or len(values := list(values)) != count:
        raise InputError(f"{count} articles need a list of as many {name}, or None")
    return values
