"""The files of prepared data. Each is named by a hash of all that went into it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from fastdims.data.manifest import BadRow, Row
from fastdims.data.vocabulary import Texts
from fastdims.errors import InputError
from fastdims.io.files import read_versioned, reading, write_bytes
from fastdims.io.keys import digest
from fastdims.io.keys import file_state as file_state
from fastdims.settings import FrameSettings
from fastdims.text.words import TOKENIZER, split_title, split_words

FORMAT_VERSION = 1
INDEX = "prepared.json"


def is_whole(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False


def write_text_shard(path: Path, rows: Sequence[Row]) -> None:
    texts = Texts.of([split_words(row.content) for row in rows], [split_title(row.title) for row in rows])
    arrays = texts._asdict() | {"words": _packed(texts.words), "rows": _packed([r._asdict() for r in rows])}
    write_bytes(path, safetensors.numpy.save(arrays))


def read_rows(path: Path) -> list[Row]:
    with reading(path), safetensors.safe_open(path, "np") as file:
        return [Row(**row) for row in json.loads(file.get_tensor("rows").tobytes())]


def read_texts(path: Path) -> Texts:
    with reading(path), safetensors.safe_open(path, "np") as file:
        words, *arrays = (file.get_tensor(name) for name in Texts._fields)
        return Texts(json.loads(words.tobytes()), *arrays)


def read_frame_summary(path: Path) -> dict[str, Any]:
    with reading(path), safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["summary"])


def _packed(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, ensure_ascii=False).encode(), np.uint8)


@dataclass(frozen=True)
class Shard:
    text: str
    frames: str | None
    rows: int
    failed: list[int]
    """The places of the rows whose media could not be used."""

    @property
    def usable(self) -> np.ndarray:
        return np.delete(np.arange(self.rows), self.failed)


@dataclass(frozen=True)
class Prepared:
    """A prepared folder."""

    folder: Path
    manifest: str
    shards: list[Shard]
    frames: FrameSettings | None
    """None if no row has frames."""
    feature_size: int
    titled: bool
    """Whether every row has a title."""
    with_frames: int
    labelled: int
    cover_similarity: float | None
    """The mean cosine between the cover images and the candidates that became their labels."""
    skipped: int

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / INDEX).exists():
            raise InputError(f"{folder}: not a manifest, nor a folder that `fastdims prepare` has finished")
        index = read_versioned(folder / INDEX, FORMAT_VERSION)
        with reading(folder / INDEX):
            del index["format_version"]
            if index.pop("tokenizer") != TOKENIZER:
                raise InputError(f"{folder}: prepared with another tokenizer; prepare it again")
            index["shards"] = [Shard(**shard) for shard in index["shards"]]
            index["frames"] = index["frames"] and FrameSettings(**index["frames"])
            return cls(folder, **index)

    def __len__(self) -> int:
        return sum(shard.rows - len(shard.failed) for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return digest([(shard.text, shard.frames) for shard in self.shards])

    def path(self, name: str) -> Path:
        return self.folder / "shards" / Path(name).name

    def texts(self) -> Iterator[Texts]:
        return (read_texts(self.path(shard.text)) for shard in self.shards)

    def article_embeddings(self, most: int) -> np.ndarray | None:
        """Of rows from all over the corpus, if an image-text backbone left any."""
        parts, step = [], -(-self.with_frames // most)
        for path in (self.path(shard.frames) for shard in self.shards if shard.frames):
            with reading(path), safetensors.safe_open(path, "np") as file:
                if "articles" in file.keys():  # noqa: SIM118
                    parts.append(file.get_tensor("articles")[::step].astype(np.float32))
        return np.vstack(parts) if parts else None

    def rows(self) -> Iterator[Row]:
        for shard in self.shards:
            rows = read_rows(self.path(shard.text))
            yield from (rows[place] for place in shard.usable)


def failures(rows: Sequence[Row], summary: dict[str, Any]) -> list[BadRow]:
    return [BadRow(rows[place].number, rows[place].id, cause) for place, cause in summary["failed"]]
