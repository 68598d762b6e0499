"""The pointer-generator as See et al. print it: a softmax, a scatter and a logarithm."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def probabilities(
    logits: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
) -> Tensor:
    generate = _exact(gate_logit).sigmoid()[..., None]
    generated = generate * logits.softmax(2, dtype=generate.dtype)
    extended = F.pad(generated, (0, extended_size - logits.shape[2]))
    return extended.scatter_add_(2, source_ids[:, None].expand_as(attention), (1 - generate) * attention)


def copy_distribution(
    logits: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
) -> Tensor:
    return probabilities(logits, gate_logit, attention, source_ids, extended_size).log()


def pointer_generator_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    logits, counted = F.linear(hidden, weight, bias), target != ignore_index
    mixture = probabilities(logits, gate_logit, attention, source_ids, len(weight) + source_ids.shape[1])
    loss = -mixture.gather(2, (target * counted)[..., None]).squeeze(2).where(counted, 1).log()
    if label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * _exact(logits).log_softmax(2).mean(
            2
        ) * counted
    return loss if reduction == "none" else loss.sum() / (counted.sum() if reduction == "mean" else 1)


def pointer_generator_topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    k: int,
) -> tuple[Tensor, Tensor]:
    extended_size = len(weight) + source_ids.shape[1]
    best, ids = probabilities(
        F.linear(hidden, weight, bias), gate_logit, attention, source_ids, extended_size
    ).topk(k)
    return best.log(), ids
