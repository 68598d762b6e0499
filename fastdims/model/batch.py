"""What the model reads."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """B articles with their videos. A row whose `source_length` is 0 is padding and counts for nothing.

    Args:
        source: int64 [B, S], padded with PAD. An article's n-th distinct unknown word has the id
            vocab_size + n.
        source_length: int64 [B].
        target: int64 [B, T]: the summary in the source's ids (UNK where it has none), then EOS, then PAD.
        frames: Floating [B, N, F]: backbone features of the candidate frames, zero on padding.
        frame_count: int64 [B]; 0 for an article with no video.
        cover: int64 [B]: which frame is the cover, or -1 where that is not known.
        similarity: Floating [B, N]: the cosine of each frame and the article under an image-text model.

    Example:
        >>> batch = Batch(source=torch.randint(4, 100, (2, 9)), source_length=torch.tensor([9, 5]))
    """

    source: Tensor
    source_length: Tensor
    target: Tensor | None = None
    frames: Tensor | None = None
    frame_count: Tensor | None = None
    cover: Tensor | None = None
    similarity: Tensor | None = None

    def to(self, device: torch.device | str) -> "Batch":
        return Batch._make(None if field is None else field.to(device) for field in self)

    def rows(self, index: Tensor | slice) -> "Batch":
        return Batch._make(None if field is None else field[index] for field in self)
