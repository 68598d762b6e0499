"""Writes a shard's frame features and cover labels."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch

from fastdims.data.candidates import CandidateReader, Found, candidates_of, cosine, require, similarities
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.io.files import write_bytes


def write_frame_shard(
    path: Path, rows: Sequence[Row], reader: CandidateReader, advance: Callable[[float], None]
) -> None:
    failed, readable = [], {}
    for place, row in enumerate(rows):
        try:
            if row.files:
                reader.check(row.content)
                readable[place] = row
        except InputError as error:
            failed.append((place, str(error)))
    found = reader.read(list(readable.values()), lambda share: advance(share * len(rows)))
    stored: list[torch.Tensor] = []
    places: dict[str, range] = {}
    index: list[list[int]] = [[] for _ in rows]
    covers, features, cover_cosines = [-1] * len(rows), {}, []
    total = size = 0
    for place, row in readable.items():
        try:
            own = candidates_of(row, found).features
            covers[place], cover_cosine = _label(row, own, found)
        except InputError as error:
            failed.append((place, str(error)))
            continue
        if (size := size or own.shape[1]) != own.shape[1]:
            raise InputError(f"{row.files[0]}: {own.shape[1]} features a frame, where others have {size}")
        features[place] = own
        cover_cosines += [] if cover_cosine is None else [cover_cosine]
        for file in row.files:
            if file not in places:
                candidates = require(found[file])
                stored.append(candidates.features if candidates.pixels is None else candidates.pixels)
                places[file] = range(total, total := total + len(stored[-1]))
            index[place] += places[file]

    width = max(map(len, index))
    tensors = {
        "frames": torch.cat(stored).contiguous() if stored else torch.zeros(0),
        "index": torch.tensor([own + [-1] * (width - len(own)) for own in index], dtype=torch.int32),
        "cover": torch.tensor(covers, dtype=torch.int32),
    }
    if (articles := reader.embed([rows[place].content for place in features])) is not None:
        tensors["articles"] = articles.half()
        tensors["similarity"] = torch.zeros(len(rows), width)
        tensors["similarity"][list(features)] = similarities(features.values(), articles)
    summary = {
        "feature_size": size,
        "failed": failed,
        "with_frames": len(features),
        "labelled": sum(cover >= 0 for cover in covers),
        "cover_images": len(cover_cosines),
        "cover_cosine_sum": sum(cover_cosines),
    }
    write_bytes(path, safetensors.torch.save(tensors, {"summary": json.dumps(summary)}))


def _label(row: Row, features: torch.Tensor, found: Found) -> tuple[int, float | None]:
    """The candidate that is the cover: the one named, or the one most like the cover image."""
    if row.cover_index >= len(features):
        raise InputError(f"cover_index is {row.cover_index}, but its {len(features)} candidates count from 0")
    if row.cover_index >= 0 or not row.cover:
        return row.cover_index, None
    best = cosine(features, require(found[row.cover]).features).max(dim=0)
    return int(best.indices), float(best.values)
