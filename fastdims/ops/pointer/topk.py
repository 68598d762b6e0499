"""The k likeliest words of a pointer-generator, exactly, without its dense distribution.

Copying only adds mass to source words, so the mixture's top k lies within the source words and the top k of
the other words; and those lie within the k groups of words that have the highest maxima.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.pointer import topk_torch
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
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    with torch.no_grad():
        hidden, weight = autocast_inputs(hidden, weight)
        inputs = (hidden, weight, bias, gate_logit, attention, source_ids)
        widths = pointer_widths(weight, bias) | {"k": k, "banning": banned is not None}
        kernel = _KERNEL.runs(hidden, widths, counts={"rows": hidden.shape[0], "steps": hidden.shape[1]})
        return _pointer_topk(*inputs, banned, k, kernel)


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
    banned: Tensor | None,
    k: int,
    kernel: bool,
) -> tuple[Tensor, Tensor]:
    if kernel:
        from fastdims_kernels.pointer import topk

        outputs = _empty_best(hidden, k)
        topk.topk(hidden, weight, bias, gate_logit, attention, source_ids, banned, *outputs)
        return outputs

    return topk_torch.topk(
        hidden=hidden,
        weight=weight,
        bias=bias,
        gate_logit=gate_logit,
        attention=attention,
        source_ids=source_ids,
        banned=banned,
        k=k,
    )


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
