"""A folder of videos, each with the text and subtitle files that are named after it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastdims.errors import InputError
from fastdims.io.articles import PAGE_SUFFIXES, READ_SUFFIXES, REFUSED_SUFFIXES
from fastdims.io.tables import JSON_SUFFIXES, TABLE_SUFFIXES

VIDEO_SUFFIXES = (
    *(".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".flv", ".wmv", ".ogv", ".3gp", ".mxf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob"),
)
SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa", ".sbv", ".ttml", ".dfxp", ".smi", ".sami", ".lrc")
"""Best first, for one track that was saved in several formats."""
_TRANSCRIPT_SUFFIXES = (*SUBTITLE_SUFFIXES, *JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt", ".xml", ".sub")

# As players and downloaders write it: talk.en.srt, talk.zh-Hans.vtt, talk.eng.sdh.srt.
_LANGUAGE = re.compile(r"\.[a-z]{2,3}(?:[-_][a-z0-9]{2,8}){0,2}(?:\.(?:sdh|cc|hi|auto|default))?$")


@dataclass
class Bundle:
    """The files of one story. At least one is there."""

    name: str
    """The path from the folder of its video, or else of its first file."""
    video: Path | None = None
    articles: list[Path] = field(default_factory=list)
    subtitles: list[Path] = field(default_factory=list)

    def article(self) -> Path | None:
        """Raises InputError if there are several. A PDF or the like counts only where there is no other."""
        return _only([file for file in self.articles if _suffix(file) in READ_SUFFIXES] or self.articles)

    def transcript(self) -> Path | None:
        """Raises InputError if there are several languages, and no file without one in its name."""
        best_first = sorted(self.subtitles, key=lambda file: SUBTITLE_SUFFIXES.index(_suffix(file)))
        tracks = {_stem(file): file for file in reversed(best_first)}
        if self.video and _stem(self.video) in tracks:
            return tracks[_stem(self.video)]
        return _only(sorted(tracks.values()))


def names_a_transcript(text: str) -> bool:
    """Whether a cell holds the path of a transcript, in place of its words."""
    return "\n" not in text and text[-9:].lower().endswith(_TRANSCRIPT_SUFFIXES)


def bundles(folder: Path) -> Iterator[Bundle]:
    """Groups the files of a folder and its subfolders by their names, in any letter case.

    Args:
        folder: Hidden files, and the `NAME_files` folder of a saved web page, are passed over.

    Yields:
        In order of name, a bundle for each video, and one for text or subtitles that belong to no video.

    Example:
        >>> [bundle.name for bundle in bundles(Path("clips"))]  # doctest: +SKIP
        ['flood.mp4', 'vote.mov']
    """

    def fail(error: OSError) -> None:
        raise error

    for parent, subfolders, names in os.walk(folder, onerror=fail):
        files = [Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$"))]
        of_pages = {f"{file.stem}_files" for file in files if _suffix(file) in PAGE_SUFFIXES}
        subfolders[:] = sorted(name for name in subfolders if not (name.startswith(".") or name in of_pages))
        yield from _grouped(files, folder)


def _grouped(files: list[Path], folder: Path) -> list[Bundle]:
    def new(file: Path) -> Bundle:
        found.append(Bundle(file.relative_to(folder).as_posix()))
        by_name[_stem(file)].append(found[-1])
        return found[-1]

    def owners(file: Path) -> list[Bundle]:
        return by_name[_stem(file)] or by_name[_LANGUAGE.sub("", _stem(file))] or [new(file)]

    found: list[Bundle] = []
    by_name: dict[str, list[Bundle]] = defaultdict(list)
    for file in files:
        if _suffix(file) in VIDEO_SUFFIXES:
            bundle = new(file)
            bundle.video = file
            by_name[file.name.casefold()].append(bundle)  # as in talk.mp4.txt
    for file in files:
        if _suffix(file) in (*READ_SUFFIXES, *REFUSED_SUFFIXES):
            for bundle in owners(file):
                bundle.articles.append(file)
    for file in files:
        if _suffix(file) in SUBTITLE_SUFFIXES:
            for bundle in owners(file):
                bundle.subtitles.append(file)
    return sorted(found, key=lambda bundle: bundle.name)


def _only(files: list[Path]) -> Path | None:
    if len(files) > 1:
        raise InputError(f"it could be read from {' or '.join(file.name for file in files)}; keep one")
    return files[0] if files else None


def _stem(file: Path) -> str:
    return file.stem.casefold()


def _suffix(file: Path) -> str:
    return file.suffix.lower()
