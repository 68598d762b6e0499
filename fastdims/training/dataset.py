"""A manifest as a `torch.utils.data.Dataset`, for a training loop of one's own."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.data.dataset import Dataset
from fastdims.data.prepare import Recipe
from fastdims.errors import InputError
from fastdims.model.batch import Batch
from fastdims.settings import Settings
from fastdims.store.pretrained import DIMS
from fastdims.training.plan import make_plan, prepared_for


class ManifestDataset(torch.utils.data.Dataset[Batch]):
    """The usable rows of a manifest. Each item is a `Batch` of one row, and `collate` joins them.

    Words are split and frames encoded once, into the cache that `fastdims train` uses. Workers share its
    memory-mapped files.

    Args:
        data: A manifest or a prepared folder.
        model: Read the rows with this model's vocabulary and settings. With None, the rows give a new
            vocabulary, and `DIMS.from_dataset` makes the model that fits them.
        settings: Changes by the keys of `--set`. With a `model`, only those that `evaluate` takes.
        preset: `default` or `paper`, for a new vocabulary.
        columns: The manifest's names for fields, as in `{"content": "story"}`.
        device: Where the backbone encodes the frames. The items are on the CPU.

    Example:
        >>> train = ManifestDataset("train.jsonl")
        >>> model = DIMS.from_dataset(train)
        >>> valid = ManifestDataset("valid.jsonl", model)
        >>> loader = DataLoader(train, batch_size=48, shuffle=True, collate_fn=collate, num_workers=2)
    """

    def __init__(
        self,
        data: Path | str,
        model: DIMS | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        preset: str | None = None,
        columns: Mapping[str, str] | None = None,
        device: str | None = None,
    ) -> None:
        if model is None:
            base = Settings.preset(preset)
            _refuse_pixels(base.change(settings or {}))
            plan = make_plan(
                data=Path(data),
                valid=None,
                out=Path(),
                base=base,
                changes=settings or {},
                start=None,
                recipe=Recipe(None, columns=columns or {}, device=device),
            )
            self.folder, self.prepared = plan.model, plan.train
        else:
            if preset:
                raise InputError("a model brings its own settings, and takes no preset")
            if not model.vocabulary:
                raise InputError("the model has no vocabulary: make it with from_dataset or from_pretrained")
            _refuse_pixels(model.settings)
            self.folder = model.folder.for_inference(settings or {})
            self.prepared = prepared_for(
                self.folder, Path(data), trained=model.settings.frames, columns=columns, device=device
            )
        _refuse_pixels(self.folder.settings)  # prepared data brings its own frame settings
        self._rows.warn_of_long_articles()

    def __len__(self) -> int:
        return len(self.prepared)

    def __getitem__(self, index: int) -> Batch:
        return self._rows.batch(np.array([range(len(self))[index]]))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files again. Pickling the tensors would copy the whole corpus."""
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    @cached_property
    def _rows(self) -> Dataset:
        return Dataset(self.prepared, self.folder.vocabulary, self.folder.settings, torch.device("cpu"))


def collate(rows: Sequence[Batch]) -> Batch:
    """The `collate_fn` of a `DataLoader` over a `ManifestDataset`.

    Args:
        rows: Its items.

    Returns:
        One batch, padded to the longest article, summary and video.

    Example:
        >>> losses = model(collate([dataset[0], dataset[1]]))
    """
    return Batch._make(None if field[0] is None else _joined(field) for field in zip(*rows, strict=True))


def collate_for_trainer(rows: Sequence[Batch]) -> dict[str, Any]:
    """The `data_collator` of a `transformers.Trainer` over a `ManifestDataset`.

    Args:
        rows: Its items.

    Returns:
        The fields of `collate`'s batch by name, and the `return_loss` that has the trainer evaluate the loss.

    Example:
        >>> Trainer(model, arguments, data_collator=collate_for_trainer, train_dataset=dataset).train()
    """
    fields = {name: field for name, field in collate(rows)._asdict().items() if field is not None}
    return fields | {"return_loss": True}


def _joined(rows: Sequence[Tensor]) -> Tensor:
    if rows[0].dim() == 1:
        return torch.cat(list(rows))
    return pad_sequence([row.squeeze(0) for row in rows], batch_first=True)  # PAD is 0


def _refuse_pixels(settings: Settings) -> None:
    if settings.model.sees_video and settings.frames.train_backbone:
        raise InputError("a ManifestDataset gives a frozen backbone's features: train_backbone needs `train`")
