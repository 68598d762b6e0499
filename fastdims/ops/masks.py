"""Masks from lengths."""

import torch
from torch import Tensor


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[B, size]: true on each row's first `lengths` positions."""
    return torch.arange(size, device=lengths.device) < lengths.unsqueeze(-1)
