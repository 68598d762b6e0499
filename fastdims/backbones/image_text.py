"""CLIP, SigLIP and their relatives: frames and text in one space."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.backbones.towers import load_towers
from fastdims.errors import InputError
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL
from fastdims.text.passages import passages

GRID = 7
"""Finer patch grids are averaged down to this side, CLIP ResNet-50's, to keep cached features small."""


class Encoded(NamedTuple):
    """What an encoder makes of N pictures or texts."""

    pooled: Tensor
    """[N, D]: the pretrained embedding, not normalised."""
    tokens: Tensor
    """[N, L, C]: what it was pooled from."""
    lengths: Tensor
    """int64 [N]: how many of the tokens are real."""


class ImageTextModel(nn.Module):
    """Embeds frames and text in one space. Several threads may share one.

    Frames are uint8 RGB [3, H, W] of any size, in a list or stacked. The model's preprocessing is applied.

    Args:
        name: A transformers model by Hub name or folder, or an open_clip one as `hf-hub:NAME` or
            `local-dir:PATH`.
        device: By default a GPU, if there is one.
        dtype: By default the fastest on the device.

    Example:
        >>> model = ImageTextModel("google/siglip2-base-patch16-224")
        >>> cosines = model.embed_images(frames) @ model.embed_texts(["a rocket lifts off"]).T
    """

    def __init__(
        self,
        name: str = DEFAULT_IMAGE_TEXT_MODEL,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.name, self.device = name, pick_device(device)
        self.towers = load_towers(name, dtype or fastest_dtype(self.device), self.device)
        self.reader = self.towers.reader
        self.to(self.device).eval().requires_grad_(False)
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_stored_by_position)
        self.batch_size = 8 if self.device.type == "cpu" else 128

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights."""
        return self.towers.model.logit_scale.dtype

    @cached_property
    def size(self) -> int:
        """The width D of an embedding."""
        return self.embed_texts([""]).shape[1]

    @property
    def logit_scale(self) -> float:
        """What the model multiplied cosines by in its own training."""
        return self.towers.model.logit_scale.float().exp().item()

    @property
    def image_side(self) -> int:
        """Frames with a longer short side are scaled down, so there is no need to decode them larger."""
        return self.towers.image_side

    def encode_images(self, frames: Sequence[Tensor] | Tensor) -> Encoded:
        """Runs the image encoder on one batch, with gradients if the weights want them.

        Args:
            frames: N of uint8 [3, H, W].

        Returns:
            The embeddings, and at most `GRID` squared tokens a frame.

        Example:
            >>> model.encode_images(frames).tokens
        """
        # With channels first, a ViT's tokens come out transposed, and every layer copies them.
        pixels = self.towers.pixels(list(frames)).to(self.device, self.dtype)
        pooled, grid = self.towers.images(pixels.contiguous(memory_format=torch.channels_last))
        if grid.shape[-1] > GRID:
            grid = F.adaptive_avg_pool2d(grid, GRID)
        tokens = grid.flatten(2).mT
        return Encoded(pooled, tokens, torch.full((len(tokens),), tokens.shape[1], device=self.device))

    def encode_texts(self, texts: Sequence[str]) -> Encoded:
        """Runs the text encoder on one batch, with gradients if the weights want them.

        Args:
            texts: N sentences. One that does not fit the encoder raises InputError.

        Returns:
            The embeddings and their tokens.

        Example:
            >>> model.encode_texts(["chop the onions"]).pooled
        """
        lengths = [self.reader.count(text) for text in texts]
        if (longest := max(lengths)) > (limit := self.towers.text_limit):
            start = texts[lengths.index(longest)][:40]
            raise InputError(f"{self.name} reads {limit} tokens at once, and {start!r}... has {longest}")
        pooled, tokens = self.towers.texts(list(texts), self.device)
        with_marks = (torch.tensor(lengths, device=self.device) + 2).clamp(max=tokens.shape[1])
        return Encoded(pooled, tokens[:, : longest + 2], with_marks)

    @torch.no_grad()
    def embed_images(self, frames: Sequence[Tensor] | Tensor) -> Tensor:
        """Embeds any number of frames, a batch at a time.

        Args:
            frames: N of uint8 [3, H, W].

        Returns:
            Unit vectors, float32 [N, D], on the model's device.

        Example:
            >>> model.embed_images(read_frames("clip.mp4", [0, 100]).data)
        """
        starts = range(0, len(frames), self.batch_size)
        pooled = [self.encode_images(frames[start : start + self.batch_size]).pooled for start in starts]
        return F.normalize(torch.cat(pooled).float(), dim=-1)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Embeds texts of any length. One too long for the encoder is the mean of all its passages.

        Args:
            texts: N of them.

        Returns:
            Unit vectors, float32 [N, D], on the model's device.

        Example:
            >>> [embedding] = model.embed_texts([article])
        """
        split = [passages(text, self.reader.count, self.towers.text_limit) or [""] for text in texts]
        parts = iter([part for text in split for part in text])
        pooled = []
        while batch := list(islice(parts, 4 * self.batch_size)):
            pooled.append(self.encode_texts(batch).pooled)
        by_text = F.normalize(torch.cat(pooled).float(), dim=-1).split([len(text) for text in split])
        return F.normalize(torch.stack([vectors.sum(0) for vectors in by_text]), dim=-1)


def _stored_by_position(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The module transposes its inputs, and torch then copies a frozen weight once for every position."""
    same = {x: x.transpose(0, 1).contiguous().transpose(0, 1) for x in set(inputs)}
    return tuple(same[x] for x in inputs)
