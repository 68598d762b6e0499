"""The pointer-generator's top k in PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.linear import linear

_GROUP = 64
_LOGITS_ON_CPU, _LOGITS_ON_GPU = 1 << 22, 1 << 26  # at once


def topk(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    banned: Tensor | None,
    k: int,
) -> tuple[Tensor, Tensor]:
    """As `pointer_generator_topk`."""
    articles, steps, _ = hidden.shape
    dtype, vocabulary = accumulator_type(hidden), len(weight)
    mass, first = summed_attention(attention.to(dtype), source_ids)
    source = source_ids.long().where(first, -1)[:, None].expand(-1, steps, -1)
    taken = source
    if banned is not None:
        taken = torch.cat([source, banned], 2)
        source = source.masked_fill((source[..., None] == banned[:, :, None]).any(3), -1)

    height = max(1, (_LOGITS_ON_CPU if hidden.is_cpu else _LOGITS_ON_GPU) // vocabulary)
    tiles = zip(hidden.flatten(0, 1).split(height), taken.flatten(0, 1).split(height), strict=True)
    parts = zip(*(_scan(rows, weight, bias, ids, k) for rows, ids in tiles), strict=True)
    of_taken, of_others, others = (torch.cat(part).unflatten(0, (articles, steps)) for part in parts)

    gate = gate_logit.to(dtype)[..., None]
    generate, copied = F.logsigmoid(gate), F.logsigmoid(-gate) + mass.log()
    of_source = (generate + of_taken[..., : source.shape[2]]).logaddexp(copied).where(source >= 0, -math.inf)
    scores, ids = torch.cat([of_source, generate + of_others], 2), torch.cat([source, others], 2)
    if (missing := k - scores.shape[2]) > 0:
        scores, ids = F.pad(scores, (0, missing), value=-math.inf), F.pad(ids, (0, missing))
    best, indices = scores.topk(k)
    return best, ids.gather(2, indices).masked_fill_(best == -math.inf, 0)


def summed_attention(attention: Tensor, source_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each word's whole attention, at its first source position [B, T, S]; and those positions [B, S]."""
    source_ids = source_ids.contiguous()
    ordered, order = source_ids.sort(dim=1, stable=True)
    first = order.gather(1, torch.searchsorted(ordered, source_ids))
    mass = torch.zeros_like(attention).scatter_add_(2, first[:, None].expand_as(attention), attention)
    return mass, first == torch.arange(first.shape[1], device=first.device)


def _scan(rows: Tensor, weight: Tensor, bias: Tensor | None, taken: Tensor, k: int) -> tuple[Tensor, ...]:
    """The softmax's log-probabilities of the ids `taken`, and the best k other words with their ids."""
    vocabulary = len(weight)
    logits = linear(rows, weight, None if bias is None else bias.to(rows.dtype))
    scores = logits.log_softmax(1, dtype=accumulator_type(rows))

    words = taken.clamp(0, vocabulary - 1)
    known = words == taken
    of_taken = scores.gather(1, words).where(known, -math.inf)
    scores.scatter_add_(1, words, torch.zeros_like(of_taken).masked_fill_(known, -math.inf))

    groups = vocabulary // _GROUP
    maxima = scores[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(2)
    starts = maxima.topk(min(k, groups), sorted=False).indices * _GROUP
    ids = (starts[..., None] + torch.arange(_GROUP, device=rows.device)).flatten(1)
    ungrouped = torch.arange(groups * _GROUP, vocabulary, device=rows.device)
    ids = torch.cat([ids, ungrouped.expand(len(rows), -1)], 1)
    best, indices = scores.gather(1, ids).topk(min(k, vocabulary), sorted=False)
    return of_taken, best, ids.gather(1, indices)
