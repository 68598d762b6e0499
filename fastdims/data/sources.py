"""The rows to summarise: from a manifest, from prepared data, or from a folder of videos."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from fastdims.data.manifest import BadRow, Row, read_manifest
from fastdims.data.shards import INDEX, SHARDS, Prepared
from fastdims.errors import InputError
from fastdims.io.articles import read_article_file
from fastdims.io.folders import Bundle, bundles


def read_source(
    path: Path, columns: Mapping[str, str] | None = None, *, need_title: bool = False
) -> Iterator[Row | BadRow]:
    """Streams rows, which need no article if they have a video or a transcript.

    Args:
        path: A manifest, a folder that `fastdims prepare` wrote, or a folder of videos and their texts.
        columns: Other names for a manifest's fields, such as `{"content": "story"}`.
        need_title: Whether a manifest's row with no title is bad.

    Returns:
        A `Row` or a `BadRow` for each, in order. A fault of the whole source raises `InputError`.

    Example:
        >>> [row.id for row in read_source(Path("clips"))]  # doctest: +SKIP
        ['flood.mp4', 'vote.mov']
    """
    if not path.is_dir():
        return read_manifest(path, columns, need_title=need_title, need_article=False)
    if is_prepared(path):
        return Prepared.open(path).rows()
    if columns:
        raise InputError(f"{path}: a folder has no columns to name with --column")
    return _folder_rows(path)


def is_prepared(path: Path) -> bool:
    """Whether `fastdims prepare` has written to a folder, even if it did not finish."""
    return (path / INDEX).exists() or any((path / SHARDS).glob("text-*.safetensors"))


def _folder_rows(folder: Path) -> Iterator[Row | BadRow]:
    number = 0
    for number, bundle in enumerate(bundles(folder.absolute()), 1):
        try:
            yield _row(number, bundle)
        except InputError as error:
            yield BadRow(number, bundle.name, str(error))
    if not number:
        raise InputError(f"{folder}: it holds no videos, articles or subtitles")


def _row(number: int, bundle: Bundle) -> Row:
    row = Row(number, bundle.name, content="", video=str(bundle.video or ""))
    if article := bundle.article():
        return row._replace(content=read_article_file(article))
    return row._replace(transcript=str(bundle.transcript() or ""))
