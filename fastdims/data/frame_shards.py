"""Writes the frame features and cover labels of prepared data."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from fastdims.backbones.description import BackboneDescription
from fastdims.data import shards
from fastdims.data.candidates import CandidateReader, Found, candidates_of, cosine, require, similarities
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.io.files import write_bytes
from fastdims.io.keys import file_state
from fastdims.settings import FrameSettings

REVISION = 2
"""Raise it when the same files and settings would give other features or labels."""

Advance = Callable[[float], None]


class _Usable(NamedTuple):
    features: Tensor
    cover: int
    """The label, or -1."""
    cover_cosine: float | None
    """Of its cover image and the closest candidate, if that is what the label came from."""


class FrameEncoder:
    """Makes the frame shards of one corpus. The backbone loads when a picture first needs it.

    Args:
        frames: Which frames are the candidates.
        backbone: What turns them into features.
        device: Where it runs.

    Example:
        >>> encoder = FrameEncoder(FrameSettings("pixels"), BackboneDescription.of("pixels"), device)
        >>> encoder.write(folder / encoder.file_name(encoder.sources(rows)), rows, advance)
    """

    def __init__(self, frames: FrameSettings, backbone: BackboneDescription, device: torch.device):
        self._network = backbone.network
        self._reader = CandidateReader(
            frames, device, lambda: backbone.load(frames, device), frames.train_backbone
        )
        self._settings = frames.as_key(), _local_files(backbone)
        self._method = REVISION, backbone.as_key(), self._network.least_match

    def sources(self, rows: Sequence[Row]) -> str:
        """Names the media and the settings that the rows' frames come from."""
        media = [([(file, file_state(file)) for file in _media(row)], row.cover_index) for row in rows]
        articles = {"articles": [row.content for row in rows]} if self._network.reads_text else []
        return shards.shard_name("frames", self._settings, media, articles)

    def file_name(self, sources: str) -> str:
        """The name of the shard that this code and this backbone make of those sources."""
        return shards.shard_name("frames", sources, self._method)

    def is_current(self, path: Path, rows: Sequence[Row]) -> bool:
        """Whether the shard is whole, and its failed rows still fail. Their cause may have passed."""
        if not shards.is_whole(path):
            return False
        failed = [rows[index] for index, _ in shards.read_frame_summary(path)["failed"]]
        # A file that appears changes the shard's name.
        again = [row for row in failed if all(map(file_state, _media(row)))]
        if not again:
            return True
        _, usable, _ = self._read(again, lambda share: None)
        return not usable

    def write(self, path: Path, rows: Sequence[Row], advance: Advance) -> None:
        """Encodes the rows' frames into `path`, and tells `advance` each number of rows that is done."""
        found, usable, failed = self._read(rows, lambda share: advance(share * len(rows)))
        sizes = [own.features.shape[1] for own in usable.values()]
        for index, size in zip(usable, sizes, strict=True):
            if size != sizes[0]:
                raise InputError(
                    f"{rows[index].files[0]}: {size} features a frame, where others have {sizes[0]}"
                )
        files_of_rows = [row.files if index in usable else [] for index, row in enumerate(rows)]
        tensors = _distinct_frames(files_of_rows, found)
        covers = [usable[index].cover if index in usable else -1 for index in range(len(rows))]
        tensors["cover"] = torch.tensor(covers, dtype=torch.int32)
        if (articles := self._reader.embed([rows[index].content for index in usable])) is not None:
            tensors["articles"] = articles.half()
            tensors["similarity"] = torch.zeros(tensors["index"].shape)
            tensors["similarity"][list(usable)] = similarities(
                (own.features for own in usable.values()), articles
            )
        videos = dict.fromkeys(rows[index].video for index in usable if rows[index].video)
        summary = {
            "feature_size": max(sizes, default=0),
            "failed": sorted(failed.items()),
            "notes": [note for video in videos for note in require(found[video]).notes],
            "counts": _counts(list(usable.values())),
        }
        write_bytes(path, safetensors.torch.save(tensors, {"summary": json.dumps(summary)}))

    def label(self, row: Row) -> int:
        """The index of a row's cover among its candidates, or -1 if its cover image is like none of them."""
        return self._labelled(row, self._reader.read([row])).cover

    def _read(
        self, rows: Sequence[Row], advance: Advance
    ) -> tuple[Found, dict[int, _Usable], dict[int, str]]:
        """What each file gave, and by their indices the rows that can be used and why the others cannot."""
        readable, usable, failed = {}, {}, {}
        if self._network.reads_text and any(row.files for row in rows):
            self._reader.embed([""])  # a backbone that cannot load is no row's fault
        for index, row in enumerate(rows):
            try:
                if row.files and self._network.reads_text:
                    self._reader.check(row.content)
                if row.files:
                    readable[index] = row
            except InputError as error:
                failed[index] = str(error)
        found = self._reader.read(list(readable.values()), advance)
        for index, row in readable.items():
            try:
                usable[index] = self._labelled(row, found)
            except InputError as error:
                failed[index] = str(error)
        return found, usable, failed

    def _labelled(self, row: Row, found: Found) -> _Usable:
        """The cover is the candidate that the row names, or else the one most like its cover image."""
        features = candidates_of(row, found).features
        if row.cover_index >= len(features):
            raise InputError(
                f"cover_index is {row.cover_index}, but its {len(features)} candidates count from 0"
            )
        if row.cover_index >= 0 or not row.cover:
            return _Usable(features, row.cover_index, None)
        best = cosine(features, require(found[row.cover]).features).max(dim=0)
        matches = best.values >= self._network.least_match
        return _Usable(features, int(best.indices) if matches else -1, float(best.values))


def _media(row: Row) -> list[str]:
    return [file for file in (*row.files, row.cover) if file]


def _local_files(backbone: BackboneDescription) -> list[tuple[str, tuple[int, int] | None]]:
    if not (folder := backbone.folder):
        return []
    return [(file.name, file_state(file)) for file in sorted(folder.glob("*.*"))]


def _distinct_frames(files_of_rows: list[list[str]], found: Found) -> dict[str, Tensor]:
    """`frames` holds each file's once, and `index` [R, N] each row's positions in it, then -1."""
    frames: list[Tensor] = []
    positions: dict[str, range] = {}
    total = 0
    for file in dict.fromkeys(file for files in files_of_rows for file in files):
        candidates = require(found[file])
        frames.append(candidates.features if candidates.pixels is None else candidates.pixels)
        positions[file] = range(total, total + len(frames[-1]))
        total += len(frames[-1])
    index = [[position for file in files for position in positions[file]] for files in files_of_rows]
    width = max(map(len, index))
    return {
        "frames": torch.cat(frames).contiguous() if frames else torch.zeros(0),
        "index": torch.tensor([own + [-1] * (width - len(own)) for own in index], dtype=torch.int32),
    }


def _counts(rows: list[_Usable]) -> dict[str, float]:
    cosines = [row.cover_cosine for row in rows if row.cover_cosine is not None and row.cover >= 0]
    return {
        "with_frames": len(rows),
        "labelled": sum(row.cover >= 0 for row in rows),
        "unmatched": sum(row.cover_cosine is not None and row.cover < 0 for row in rows),
        "matched": len(cosines),
        "cosine_sum": sum(cosines),
    }
