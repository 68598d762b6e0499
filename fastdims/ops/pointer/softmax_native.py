"""The pointer loss's passes over the vocabulary by the CPU kernels, with the functions of `softmax_tiles`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdims import native


class Sums(NamedTuple):
    """Asks for the sums of `sum_softmax` with scale = d_lse + d_generated * sigmoid(log_odds - lse)."""

    d_lse: Tensor  # [N]
    d_generated: Tensor  # [N]
    log_odds: Tensor  # [N]
    weight_sums: Tensor  # [V, D]
    bias_sums: Tensor  # [V]


def log_sum_exp(*, rows: Tensor, sums: Sums | None = None, **arguments: Tensor | None) -> None:
    """Can fill `sums` in the same pass, which saves computing the logits again."""
    wanted = {"weight_sums": None} if sums is None else sums._asdict()
    native.call("softmax_pass", hidden=rows, **arguments, **wanted)


def sum_softmax(
    *, lse: Tensor, scale: Tensor, weight_sums: Tensor, bias_sums: Tensor, **arguments: Tensor
) -> None:
    """Finds the logsumexp again, at almost no cost."""
    zeros = torch.zeros_like(scale)
    sums = Sums(d_lse=scale, d_generated=zeros, log_odds=zeros, weight_sums=weight_sums, bias_sums=bias_sums)
    log_sum_exp(**arguments, lse=torch.empty_like(lse), mean_weight=None, sums=sums)  # type: ignore[arg-type]
