"""The k likeliest words of a pointer-generator, exactly, without its dense distribution.

Copying only adds mass to source words, so the mixture's top k lies within the source words and the top k of
the other words; and those lie within the k groups of neighbouring words that have the highest maxima.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.pointer.arguments import check_pointer_arguments, draw_pointer, pointer_widths
from fastdims.ops.products import project
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_GROUP = 64
_LOGITS_AT_ONCE = {True: 1 << 22, False: 1 << 26}  # on the CPU and elsewhere


def pointer_generator_topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    k: int,
    *,
    banned: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and ids, both [B, T, k] and best first. There is no gradient.

    The arguments are those of `pointer_generator_loss`. `banned` [B, T, N] lists ids to pass over, padded
    with -1; their mass is not shared out. Where fewer than k words are possible, the rest have -inf and the
    id 0.
    """
    check = check_pointer_arguments(hidden, weight, bias, gate_logit, attention, source_ids)
    check.integer("banned", banned, "B T N")
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    with torch.no_grad():
        hidden, weight = autocast_inputs(hidden, weight)
        inputs = (hidden, weight, bias, gate_logit, attention, source_ids)
        widths = pointer_widths(weight, bias) | {"k": k, "banning": banned is not None}
        kernel = _KERNEL.runs(hidden, widths, counts={"rows": hidden.shape[0], "steps": hidden.shape[1]})
        return _pointer_topk(*inputs, banned, k, kernel)


def _allocate(hidden: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape = (*hidden.shape[:2], arguments[-2])
    return hidden.new_empty(shape, dtype=accumulator_type(hidden)), hidden.new_empty(shape, dtype=torch.int64)


@custom_op(_allocate)
def _pointer_topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    banned: Tensor | None,
    k: int,
    kernel: bool,
) -> tuple[Tensor, Tensor]:
    if kernel:
        from fastdims_kernels import pointer_topk

        outputs = _allocate(hidden, k, kernel)
        pointer_topk.topk(hidden, weight, bias, gate_logit, attention, source_ids, banned, *outputs)
        return outputs

    articles, steps, _ = hidden.shape
    dtype, vocabulary = accumulator_type(hidden), len(weight)
    mass, first = summed_attention(attention.to(dtype), source_ids)
    source = source_ids.long().where(first, -1)[:, None].expand(-1, steps, -1)
    taken = source
    if banned is not None:
        taken = torch.cat([source, banned], 2)
        source = source.masked_fill((source[..., None] == banned[:, :, None]).any(3), -1)

    height = max(1, _LOGITS_AT_ONCE[hidden.is_cpu] // vocabulary)
    tiles = zip(hidden.flatten(0, 1).split(height), taken.flatten(0, 1).split(height), strict=True)
    parts = zip(*(_scan(rows, weight, bias, ids, k) for rows, ids in tiles), strict=True)
    of_taken, of_others, others = (torch.cat(part).unflatten(0, (articles, steps)) for part in parts)

    gate = gate_logit.to(dtype)[..., None]
    generate, copied = F.logsigmoid(gate), F.logsigmoid(-gate) + mass.log()
    of_source = (generate + of_taken[..., : source.shape[2]]).logaddexp(copied).where(source >= 0, -math.inf)
    scores, ids = torch.cat([of_source, generate + of_others], 2), torch.cat([source, others], 2)
    if (missing := k - scores.shape[2]) > 0:
        scores, ids = F.pad(scores, (0, missing), value=-math.inf), F.pad(ids, (0, missing))
    best, places = scores.topk(k)
    return best, ids.gather(2, places).masked_fill_(best == -math.inf, 0)


def summed_attention(attention: Tensor, source_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each word's whole attention, at its first place in the source [B, T, S]; and those places [B, S]."""
    source_ids = source_ids.contiguous()
    ordered, order = source_ids.sort(dim=1, stable=True)
    first = order.gather(1, torch.searchsorted(ordered, source_ids))
    mass = torch.zeros_like(attention).scatter_add_(2, first[:, None].expand_as(attention), attention)
    return mass, first == torch.arange(first.shape[1], device=first.device)


def _scan(rows: Tensor, weight: Tensor, bias: Tensor | None, taken: Tensor, k: int) -> tuple[Tensor, ...]:
    """The softmax's log-probabilities of the ids `taken`, and the best k other words with their ids."""
    vocabulary = len(weight)
    if len(rows) < 16:  # MKL streams the weights once only with them on the left
        logits = rows.new_empty(len(rows), vocabulary)
        torch.add((weight @ rows.T).T, 0 if bias is None else bias, out=logits)
    else:
        logits = project(rows, weight, None if bias is None else bias.to(rows.dtype))
    scores = logits.log_softmax(1, dtype=accumulator_type(rows))

    words = taken.clamp(0, vocabulary - 1)
    known = words == taken
    of_taken = scores.gather(1, words).where(known, -math.inf)
    scores.scatter_add_(1, words, torch.zeros_like(of_taken).masked_fill_(known, -math.inf))

    groups = vocabulary // _GROUP
    peaks = scores[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(2)
    starts = peaks.topk(min(k, groups), sorted=False).indices * _GROUP
    ids = (starts[..., None] + torch.arange(_GROUP, device=rows.device)).flatten(1)
    ungrouped = torch.arange(groups * _GROUP, vocabulary, device=rows.device)
    ids = torch.cat([ids, ungrouped.expand(len(rows), -1)], 1)
    best, places = scores.gather(1, ids).topk(min(k, vocabulary), sorted=False)
    return of_taken, best, ids.gather(1, places)


def _trial(
    draw: Draw, *, k: int, banning: bool, rows: int = 16, steps: int = 4, **widths: Any
) -> Callable[[], Any]:
    arguments = draw_pointer(draw, rows=rows, steps=steps, **widths)
    banned = arguments["source_ids"][:, None, :20].repeat(1, steps, 1) if banning else None

    def best_words() -> tuple[Tensor, Tensor]:
        log_probs, ids = pointer_generator_topk(**arguments, k=k, banned=banned)
        return log_probs, ids.sort().values  # rounding may swap two that nearly tie

    return best_words


_KERNEL = Kernel("top k kernel", _trial)
