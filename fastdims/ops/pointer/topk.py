"""The k likeliest words of a pointer-generator, exactly, without its dense distribution.

Copying only adds mass to source words, so the mixture's top k lies within the source words and the top k of
the other words; and those lie within the k groups of words that have the highest maxima.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops import plain
from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op, is_exporting, runs_natively
from fastdims.ops.pointer import topk_native, topk_torch
from fastdims.ops.pointer.arguments import check_pointer_arguments, draw_pointer, pointer_widths
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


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
    sorted_source: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The k likeliest next words. There is no gradient.

    Args:
        hidden: [B, T, D]. The decoder's output.
        weight: [V, D]. The projection onto the vocabulary.
        bias: [V], or None.
        gate_logit: [B, T]. Its sigmoid is the probability of generating, and not copying.
        attention: [B, T, S], zero on padding.
        source_ids: [B, S]. Ids from V up are words that only the source has.
        k: How many words.
        banned: [B, T, N]. Ids to pass over, padded with -1. Their mass is not shared out.
        sorted_source: `source_ids.sort(stable=True)`, which saves a search on a GPU a sort at every step.

    Returns:
        Log-probabilities and ids, both [B, T, k] and best first. Where fewer than k words are possible, the
        rest have -inf and the id 0.

    Example:
        >>> hidden, weight, gate_logit = torch.randn(2, 4, 16), torch.randn(100, 16), torch.randn(2, 4)
        >>> attention, source_ids = torch.randn(2, 4, 9).softmax(2), torch.randint(105, (2, 9))
        >>> best, ids = pointer_generator_topk(hidden, weight, None, gate_logit, attention, source_ids, 5)
    """
    check = check_pointer_arguments(hidden, weight, bias, gate_logit, attention, source_ids)
    check.integer("banned", banned, "B T N")
    sorted_ids, source_order = sorted_source or (None, None)
    check.integer("sorted_source's ids", sorted_ids, "B S")
    check.integer("sorted_source's order", source_order, "B S")
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    if is_exporting():
        return plain.pointer_generator_topk(
            hidden=hidden,
            weight=weight,
            bias=bias,
            gate_logit=gate_logit,
            attention=attention,
            source_ids=source_ids,
            k=k,
            banned=banned,
        )
    with torch.no_grad():
        hidden, weight = autocast_inputs(hidden, weight)
        widths = pointer_widths(weight, bias) | {"k": k, "bans": _ban_class(banned)}
        kernel = _KERNEL.runs(hidden, widths)
        return _pointer_topk(
            hidden=hidden,
            weight=weight,
            bias=bias,
            gate_logit=gate_logit,
            attention=attention,
            source_ids=source_ids,
            sorted_ids=sorted_ids,
            source_order=source_order,
            banned=banned,
            k=k,
            kernel=kernel,
        )


def _ban_class(banned: Tensor | None) -> int:
    """The kernel has a variant for no bans, for those that fit in one tile, and for more."""
    return 0 if banned is None or not banned.shape[2] else 20 if banned.shape[2] <= 64 else 200


def _empty_best(hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*hidden.shape[:2], k)
    return hidden.new_empty(shape, dtype=accumulator_type(hidden)), hidden.new_empty(shape, dtype=torch.int64)


@custom_op(_empty_best)
def _pointer_topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    sorted_ids: Tensor | None,
    source_order: Tensor | None,
    banned: Tensor | None,
    k: int,
    kernel: bool,
) -> tuple[Tensor, Tensor]:
    if kernel:
        from fastdims_kernels.pointer import topk

        if sorted_ids is None or source_order is None:
            sorted_ids, source_order = source_ids.sort(stable=True)
        log_probs, ids = _empty_best(hidden, k)
        topk.topk(
            hidden=hidden,
            weight=weight,
            bias=bias,
            gate_logit=gate_logit,
            attention=attention,
            sorted_ids=sorted_ids,
            source_order=source_order,
            banned=banned,
            log_probs=log_probs,
            ids=ids,
        )
        return log_probs, ids

    path: Any = topk_native if runs_natively(hidden) else topk_torch
    return path.topk(
        hidden=hidden,
        weight=weight,
        bias=bias,
        gate_logit=gate_logit,
        attention=attention,
        source_ids=source_ids,
        banned=banned,
        k=k,
    )


def _trial(draw: Draw, *, k: int, bans: int, **widths: Any) -> Callable[[], Any]:
    """The first article alone takes the kernel's branch for a few rows."""
    articles, steps = 5, 4
    arguments = draw_pointer(draw, rows=articles, steps=steps, **widths)
    source_ids, attention = arguments["source_ids"], arguments["attention"]
    # More than a tile of source words.
    arguments |= {"source_ids": source_ids.repeat(1, 2), "attention": attention.repeat(1, 1, 2) / 2}
    if bans:
        arguments["banned"] = F.pad(source_ids[:, None, :20], (bans - 20, 0), value=-1).repeat(1, steps, 1)
    first = {name: value if name in ("weight", "bias") else value[:1] for name, value in arguments.items()}

    def best_words() -> tuple[Tensor, Tensor]:
        found = (pointer_generator_topk(**some, k=k) for some in (arguments, first))
        log_probs, ids = map(torch.cat, zip(*found, strict=True))
        return log_probs, ids.sort().values  # rounding may swap two that nearly tie

    return best_words


_KERNEL = Kernel("top k kernel", _trial)
