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


class Dataset:
    source_length: np.ndarray
    _fields: dict[str, Tensor]

    def __init__(self, prepared: Prepared, vocabulary: Vocabulary, settings: Settings, device: torch.device):
        self.prepared, self.device = prepared, device
        self._read_text(vocabulary, settings)
        self.frame_count = np.zeros(len(self), np.int64)
        self.cover = np.full(len(self), -1)
        self._frames: _Frames | None = None
        if prepared.frames and settings.model.sees_video:
            self._read_frames()
        self._fields["source_length"] = torch.from_numpy(self.source_length)
        size = sum(field.nbytes for field in self._fields.values())
        self._home = device if _fits(size, device) else torch.device("cpu")
        self._fields = {name: field.to(self._home) for name, field in self._fields.items()}

    def __len__(self) -> int:
        return len(self.prepared)

    def batch(self, rows: np.ndarray) -> Batch:
        """Cut to its longest row. No rows give one row of padding."""
        if not len(rows):
            like = self.batch(np.zeros(1, np.int64))._asdict().items()
            return Batch(
                **{n: torch.full_like(f, -1 if n == "cover" else 0) for n, f in like if f is not None}
            )
        frames = max(1, self.frame_count[rows].max())
        widths = {"source": self.source_length[rows].max(), "target": self.target_length[rows].max()}
        widths |= {"similarity": frames, "index": frames}
        index = torch.from_numpy(rows).to(self._home, non_blocking=True)
        fields = {}
        for name, field in self._fields.items():
            taken = (field[:, : widths[name]] if name in widths else field).index_select(0, index)
            fields[name] = taken if taken.is_floating_point() else taken.long()
        if self._frames:
            where = fields.pop("index")
            fields["frames"] = self._frames.take(
                where if self._frames.whole is not None else self._index[rows, :frames]
            )
        return Batch(**{name: field.to(self.device, non_blocking=True) for name, field in fields.items()})

    def shuffled(self, rows: np.ndarray, batch_size: int, seed: Iterable[int]) -> list[np.ndarray]:
        """The rows of each batch of one epoch."""
        random = np.random.default_rng(list(seed))
        rows, span = random.permutation(rows), SORTED_BATCHES * batch_size
        batches = [
            b for at in range(0, len(rows), span) for b in self.by_length(rows[at : at + span], batch_size)
        ]
        return [batches[number] for number in random.permutation(len(batches))]

    def by_length(self, rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
        rows = rows[np.argsort(self.source_length[rows], kind="stable")]
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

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
        if self.long_articles:
            log.warning(
                f"{self.prepared.manifest}: {self.long_articles:,} of {len(self):,} articles are longer than "
                f"the {source} words that the model reads (text.source_length)"
            )

    def _read_frames(self) -> None:
        shards, first = [], 0
        for shard in self.prepared.shards:
            path = self.prepared.path(shard.frames or "")
            with reading(path), safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                frames, _ = tensors.pop("frames"), tensors.pop("articles", None)
                # Copies, since reading through the map would page in the features beside them.
                small = {name: tensor.numpy()[shard.usable] for name, tensor in tensors.items()}
                small["index"] = np.where(small["index"] < 0, -1, small["index"] + first)
            shards.append((frames, small))
            first += len(frames)
        width = max(small["index"].shape[1] for _, small in shards)

        def joined(name: str, fill: float) -> np.ndarray:
            parts = (small.get(name, np.zeros((len(small["cover"]), 0), np.float32)) for _, small in shards)
            return np.vstack(
                [np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=fill) for p in parts]
            )

        self._index = joined("index", -1)
        self.frame_count = (self._index >= 0).sum(axis=1)
        self.cover = np.hstack([small["cover"] for _, small in shards]).astype(np.int64)
        fields = {"index": self._index, "frame_count": self.frame_count, "cover": self.cover}
        if any("similarity" in small for _, small in shards):
            fields["similarity"] = joined("similarity", 0)
        self._fields |= {name: torch.from_numpy(array) for name, array in fields.items()}
        self._frames = _Frames([frames for frames, _ in shards if len(frames)], self.device)


class _Frames:
    """The frames of all shards, numbered in order. Frame -1 is zero."""

    def __init__(self, shards: list[Tensor], device: torch.device):
        self.shards, self.whole = shards, None
        self.starts = np.cumsum([0, *map(len, shards)])
        if _fits(sum(shard.nbytes for shard in shards), device):
            self.whole = shards[0].new_zeros((self.starts[-1] + 1, *shards[0].shape[1:]), device=device)
            for start, shard in zip(self.starts, shards, strict=False):
                self.whole[start : start + len(shard)] = shard

    def take(self, index: Tensor | np.ndarray) -> Tensor:
        if self.whole is not None:
            return self.whole[index]
        like = self.shards[0].numpy()
        frames = np.zeros((*index.shape, *like.shape[1:]), like.dtype)
        shard_of = np.searchsorted(self.starts, index, side="right") - 1
        for number in np.unique(shard_of[shard_of >= 0]):
            here = shard_of == number
            frames[here] = self.shards[number].numpy()[index[here] - self.starts[number]]
        return torch.from_numpy(frames)


def _fits(size: int, device: torch.device) -> bool:
    """Leaves most of a GPU to the model."""
    return device.type == "cuda" and size < 0.4 * torch.cuda.mem_get_info(device)[0]
