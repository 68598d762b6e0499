"""Batches from prepared data: a few gathers from memory-mapped arrays, on the device if they fit."""

import tempfile
from collections.abc import Iterable

import numpy as np
import safetensors
import torch
from torch import Tensor

from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.io.files import reading
from fastdims.model.batch import Batch
from fastdims.runtime.progress import log
from fastdims.settings import Settings

SORTED_BATCHES = 50
"""Rows are sorted by length within this many batches: little padding, and still a new mix every epoch."""
FEW_FRAMES = 64
"""Rows with up to this many frames may always share a batch."""


class Dataset:
    """The usable rows of prepared data, numbered from 0.

    Args:
        prepared: The data.
        vocabulary: The model's.
        settings: The model's, which say how many words it reads and whether it sees video.
        device: Where the batches are to be.

    Example:
        >>> dataset = Dataset(prepared, vocabulary, settings, torch.device("cpu"))
        >>> batches = map(dataset.batch, dataset.by_length(np.arange(len(dataset)), 64))
    """

    source_length: np.ndarray
    frame_count: np.ndarray
    cover: np.ndarray
    """Each row's label, or -1."""
    frame_group: np.ndarray
    """Only rows of one group share a batch, so that no row is padded to many times its frames."""
    _fields: dict[str, Tensor]

    def __init__(self, prepared: Prepared, vocabulary: Vocabulary, settings: Settings, device: torch.device):
        self.prepared, self.device = prepared, device
        self._read_text(vocabulary, settings)
        self._fields["source_length"] = torch.from_numpy(self.source_length)
        self._frames = _Frames(prepared, device) if prepared.frames and settings.model.sees_video else None
        self.frame_count, self.cover = np.zeros(len(self), np.int64), np.full(len(self), -1)
        if self._frames:
            self.frame_count, self.cover = self._frames.count, self._frames.cover
            self._fields["frame_count"] = torch.from_numpy(self.frame_count)
            self._fields["cover"] = torch.from_numpy(self.cover)
        usual = max(FEW_FRAMES, 2 * np.median(self.frame_count))
        self.frame_group = np.ceil(np.log2(np.maximum(self.frame_count / usual, 1))).astype(np.int64)
        size = sum(field.nbytes for field in self._fields.values())
        self._home = device if _fits(size, device) else torch.device("cpu")
        self._fields = {name: field.to(self._home) for name, field in self._fields.items()}

    def __len__(self) -> int:
        return len(self.prepared)

    def warn_of_long_articles(self) -> None:
        """Says how many articles are cut, if any are."""
        if self.long_articles:
            log.warning(
                f"{self.prepared.manifest}: {self.long_articles:,} of {len(self):,} articles are longer than "
                f"the {self._fields['source'].shape[1]} words that the model reads (text.source_length)"
            )

    def batch(self, rows: np.ndarray) -> Batch:
        """The rows with these numbers, padded to the longest. No rows give one row of padding."""
        if not len(rows):
            like = self.batch(np.array([self.frame_count.argmin()]))._asdict()
            fields = {name: torch.zeros_like(field) for name, field in like.items() if field is not None}
            if "cover" in fields:
                fields["cover"].fill_(-1)
            return Batch(**fields)
        widths = {"source": self.source_length[rows].max(), "target": self.target_length[rows].max()}
        index = torch.from_numpy(rows).to(self._home, non_blocking=True)
        fields = self._frames.take(rows) if self._frames else {}
        for name, field in self._fields.items():
            fields[name] = (
                (field[:, : widths[name]] if name in widths else field).index_select(0, index).long()
            )
        return Batch(**{name: field.to(self.device, non_blocking=True) for name, field in fields.items()})

    def shuffled(self, rows: np.ndarray, batch_size: int, seed: Iterable[int]) -> list[np.ndarray]:
        """The rows of each batch of one epoch. There are as many batches as `by_length` gives."""
        random = np.random.default_rng(list(seed))
        span, batches = SORTED_BATCHES * batch_size, []
        for group in self._groups(random.permutation(rows)):
            for start in range(0, len(group), span):
                batches += self.by_length(group[start : start + span], batch_size)
        return [batches[number] for number in random.permutation(len(batches))]

    def by_length(self, rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
        """Splits rows into batches of articles of like length."""
        groups = self._groups(rows[np.argsort(self.source_length[rows], kind="stable")])
        return [
            group[start : start + batch_size]
            for group in groups
            for start in range(0, len(group), batch_size)
        ]

    def _groups(self, rows: np.ndarray) -> list[np.ndarray]:
        groups = self.frame_group[rows]
        return [rows[groups == group] for group in np.unique(groups)]

    def _read_text(self, vocabulary: Vocabulary, settings: Settings) -> None:
        source, target = settings.text.source_length, settings.text.target_length
        lengths = []
        with tempfile.TemporaryFile() as file:
            for shard, texts in zip(self.prepared.shards, self.prepared.texts(), strict=True):
                file.write(np.hstack(vocabulary.encode(texts, source, target))[shard.usable].tobytes())
                lengths.append(np.stack([texts.content_length, texts.title_length])[:, shard.usable])
            file.flush()
            ids = torch.from_numpy(np.memmap(file, np.int32, shape=(len(self), source + target + 1)))
        self._fields = {"source": ids[:, :source], "target": ids[:, source:]}
        content, title = np.hstack(lengths).astype(np.int64)
        self.source_length, self.target_length = content.clip(max=source), title.clip(max=target) + 1
        self.long_articles, self.long_titles = int((content > source).sum()), int((title > target).sum())


class _Frames:
    """The frames of all shards, numbered in order, and which of them are each row's candidates."""

    def __init__(self, prepared: Prepared, device: torch.device):
        self._shards: list[Tensor] = []
        counts, covers, numbers, similarities, total = [], [], [], [], 0
        for shard in prepared.shards:
            path = prepared.path(shard.frames or "")
            with reading(path), safetensors.safe_open(path, "pt") as file:
                # Copies, since reading through the map would page in the features beside them.
                small = {
                    name: file.get_tensor(name).numpy()[shard.usable]
                    for name in {"index", "cover", "similarity"}.intersection(file.keys())
                }
                frames, real = file.get_tensor("frames"), small["index"] >= 0
                counts.append(real.sum(axis=1))
                covers.append(small["cover"])
                numbers.append(small["index"][real].astype(np.int64) + total)
            if "similarity" in small:
                similarities.append(small["similarity"][real])
            if len(frames):
                self._shards.append(frames)
            total += len(frames)
        self.count, self.cover = np.hstack(counts).astype(np.int64), np.hstack(covers).astype(np.int64)
        # All rows' candidates end to end, and then one entry for padding.
        self._offsets = self.count.cumsum() - self.count
        self._numbers = np.hstack([*numbers, -1])
        self._similarities = np.hstack([*similarities, np.float32(0)]) if similarities else None
        self._starts = np.cumsum([0, *map(len, self._shards)])
        self._whole = None
        if _fits(sum(shard.nbytes for shard in self._shards), device):
            like = self._shards[0]
            self._whole = like.new_zeros((total + 1, *like.shape[1:]), device=device)  # frame -1 is zero
            for start, frames in zip(self._starts, self._shards, strict=False):
                self._whole[start : start + len(frames)] = frames

    def take(self, rows: np.ndarray) -> dict[str, Tensor]:
        """The `frames` of a batch, and any `similarity`."""
        counts = self.count[rows, None]
        column = np.arange(max(1, counts.max()))
        entries = np.where(column < counts, self._offsets[rows, None] + column, -1)
        fields = {"frames": self._gather(self._numbers[entries])}
        if self._similarities is not None:
            fields["similarity"] = torch.from_numpy(self._similarities[entries])
        return fields

    def _gather(self, numbers: np.ndarray) -> Tensor:
        if self._whole is not None:
            return self._whole[torch.from_numpy(numbers).to(self._whole.device, non_blocking=True)]
        like = self._shards[0].numpy()
        frames = np.zeros((*numbers.shape, *like.shape[1:]), like.dtype)
        shard_of = np.searchsorted(self._starts, numbers, side="right") - 1
        for shard in np.unique(shard_of[shard_of >= 0]):
            here = shard_of == shard
            frames[here] = self._shards[shard].numpy()[numbers[here] - self._starts[shard]]
        return torch.from_numpy(frames)


def _fits(size: int, device: torch.device) -> bool:
    """Leaves most of a GPU to the model."""
    return device.type == "cuda" and size < 0.4 * torch.cuda.mem_get_info(device)[0]
