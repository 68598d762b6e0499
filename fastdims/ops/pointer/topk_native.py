"""The pointer-generator's top k by the CPU kernels."""

import torch
from torch import Tensor

from fastdims import native


def topk(*, hidden: Tensor, k: int, **arguments: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `pointer_generator_topk`."""
    log_probs = hidden.new_empty(*hidden.shape[:2], k)
    ids = torch.empty_like(log_probs, dtype=torch.int64)
    native.call("pointer_topk", hidden=hidden, **arguments, log_probs=log_probs, ids=ids)
    return log_probs, ids
