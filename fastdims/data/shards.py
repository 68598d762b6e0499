"""The files of prepared data. Each is named by a hash of all that went into it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from fastdims.data.manifest import Row
from fastdims.data.vocabulary import Texts
from fastdims.errors import InputError
from fastdims.io.files import PARTIAL_NAME, reading, write_bytes
from fastdims.io.keys import digest
from fastdims.io.migrations import read_migrated, stamped
from fastdims.settings import FrameSettings
from fastdims.text.words import TOKENIZER, split_title, split_words

INDEX, SKIPPED, SHARDS = "prepared.json", "skipped.jsonl", "shards"
_SHARD_NAME = re.compile(r"(text|frames)-[0-9a-f]{24}\.safetensors")


@dataclass(frozen=True)
class Shard:
    """A few hundred consecutive rows."""

    text: str
    frames: str | None
    rows: int
    failed: list[int]
    """The indices of the rows whose media could not be used."""
    sources: list[str | None]
    """Name the rows, the media and the settings behind the two files, but not the code that read them."""

    @property
    def usable(self) -> np.ndarray:
        """The indices of the other rows."""
        return np.delete(np.arange(self.rows), self.failed)


@dataclass(frozen=True)
class Prepared:
    """A prepared folder. Its length is the number of usable rows.

    Example:
        >>> prepared = Prepared.open(Path("prepared"))
        >>> [row.title for row in prepared.rows()]
    """

    folder: Path
    manifest: str
    shards: list[Shard]
    frames: FrameSettings | None
    """None if no row has frames."""
    backbone: dict[str, Any] | None
    """The stored form of the `BackboneDescription` that made the features."""
    feature_size: int
    titled: bool
    """Whether every row has a title."""
    with_frames: int
    labelled: int
    unmatched: int
    """Rows that have no label because their cover image is like none of their candidates."""
    cover_similarity: float | None
    """The mean cosine between the cover images and the candidates that became their labels."""
    skipped: int

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the index of a folder of any released format."""
        if not (folder / INDEX).exists():
            raise InputError(f"{folder}: not a manifest, nor a folder that `fastdims prepare` has finished")
        index = read_migrated("prepared", folder / INDEX)
        with reading(folder / INDEX):
            if index.pop("tokenizer") != TOKENIZER:
                raise InputError(f"{folder}: prepared with another tokenizer; prepare it again")
            index["shards"] = [Shard(**shard) for shard in index["shards"]]
            index["frames"] = index["frames"] and FrameSettings(**index["frames"])
            return cls(folder, **index)

    def stored(self) -> dict[str, Any]:
        """The content of its index."""
        index = {key: value for key, value in asdict(self).items() if key != "folder"}
        return stamped("prepared", {"tokenizer": TOKENIZER} | index)

    def __len__(self) -> int:
        return sum(shard.rows - len(shard.failed) for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """A hash of what it was made from, by which a run knows its data again."""
        return digest([shard.sources for shard in self.shards])

    def path(self, name: str) -> Path:
        """Of one of its shards' files."""
        return self.folder / SHARDS / Path(name).name

    def texts(self) -> Iterator[Texts]:
        """The words of each shard, with those of its failed rows."""
        return (_read_texts(self.path(shard.text)) for shard in self.shards)

    def article_embeddings(self, most: int) -> np.ndarray | None:
        """[about `most`, F] of rows from all over the corpus, if an image-text backbone left any."""
        parts, step = [], math.ceil(self.with_frames / most)
        for path in (self.path(shard.frames) for shard in self.shards if shard.frames):
            with reading(path), safetensors.safe_open(path, "np") as file:
                if "articles" in file.keys():  # noqa: SIM118
                    parts.append(file.get_tensor("articles")[::step].astype(np.float32))
        return np.vstack(parts) if parts else None

    def rows(self) -> Iterator[Row]:
        """The usable rows, in order."""
        for shard in self.shards:
            rows = read_rows(self.path(shard.text))
            yield from (rows[index] for index in shard.usable)


def shard_name(kind: str, *inputs: Any) -> str:
    """The name of the `text` or `frames` file that is made from these inputs."""
    return f"{kind}-{digest(1, inputs)}.safetensors"


def text_shard_name(rows: Sequence[Row]) -> str:
    """The name of the file that `write_text_shard` makes of these rows."""
    return shard_name("text", TOKENIZER, [list(_stored(row).values()) for row in rows])


def shard_files(folder: Path) -> set[Path]:
    """The shards in a prepared folder, whole or half written. Their names show them to be ours."""
    files = (folder / SHARDS).glob("*.safetensors")
    return {
        file for file in files if _SHARD_NAME.fullmatch(file.name) or re.fullmatch(PARTIAL_NAME, file.name)
    }


def is_whole(path: Path) -> bool:
    """Whether a shard's file exists and has not been cut short."""
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False


def write_text_shard(path: Path, rows: Sequence[Row]) -> None:
    """Splits the rows into words, and stores both."""
    texts = Texts.of([split_words(row.content) for row in rows], [split_title(row.title) for row in rows])
    arrays = texts._asdict() | {"words": _packed(texts.words), "rows": _packed(list(map(_stored, rows)))}
    write_bytes(path, safetensors.numpy.save(arrays))


def read_rows(path: Path) -> list[Row]:
    """The rows of a text shard, as they were read from the manifest."""
    with reading(path), safetensors.safe_open(path, "np") as file:
        return [Row(**row) for row in json.loads(file.get_tensor("rows").tobytes())]


def read_frame_summary(path: Path) -> dict[str, Any]:
    """A frame shard's `feature_size`, `failed` rows with their causes, `notes` and `counts`."""
    with reading(path), safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["summary"])


def _stored(row: Row) -> dict[str, Any]:
    """A prepared row always has its article, and so no transcript."""
    return {field: value for field, value in row._asdict().items() if field != "transcript"}


def _read_texts(path: Path) -> Texts:
    with reading(path), safetensors.safe_open(path, "np") as file:
        words, *arrays = (file.get_tensor(name) for name in Texts._fields)
        return Texts(json.loads(words.tobytes()), *arrays)


def _packed(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, ensure_ascii=False).encode(), np.uint8)
