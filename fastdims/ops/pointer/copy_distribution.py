"""A pointer-generator's whole distribution, for callers that need every word's probability.

    P(w) = p softmax(z)_w + (1 - p) sum_i a_i [source_i = w],    p = sigmoid(gate).

Only source words differ from log p + log softmax(z), so the mixture is taken there alone, in log space.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops import plain
from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import accumulator_type, custom_op, is_exporting, register_gradient
from fastdims.ops.pointer.arguments import largest_slope
from fastdims.ops.pointer.topk_torch import summed_attention
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def copy_distribution(
    logits: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
) -> Tensor:
    """The log-probability of every word, generated or copied.

    Args:
        logits: [B, T, V], of the vocabulary.
        gate_logit: [B, T]. Its sigmoid is the probability of generating, and not copying.
        attention: [B, T, S], zero on padding.
        source_ids: [B, S]. Attention on an id outside [0, extended_size) is dropped.
        extended_size: V and the words that only a source has.

    Returns:
        [B, T, extended_size], in fp32 or wider. A word of probability 0 has -inf and passes no gradient.

    Example:
        >>> logits, gate_logit = torch.randn(2, 4, 100), torch.randn(2, 4)
        >>> attention, source_ids = torch.randn(2, 4, 9).softmax(2), torch.randint(105, (2, 9))
        >>> log_probs = copy_distribution(logits, gate_logit, attention, source_ids, extended_size=105)
    """
    check = Arguments()
    check.floating("logits", logits, "B T V")
    check.floating("gate_logit", gate_logit, "B T", any_precision=True)
    check.floating("attention", attention, "B T S", any_precision=True)
    check.integer("source_ids", source_ids, "B S")
    if not 0 < logits.shape[2] <= extended_size:
        raise ValueError(f"extended_size must be at least V={logits.shape[2]}, and V at least 1")
    if is_exporting():
        return plain.copy_distribution(
            logits=logits,
            gate_logit=gate_logit,
            attention=attention,
            source_ids=source_ids,
            extended_size=extended_size,
        )
    kernel = _KERNEL.runs(logits, widths={}, counts={"vocabulary": logits.shape[2]})
    return _copy_distribution(
        logits=logits,
        gate_logit=gate_logit,
        attention=attention,
        source_ids=source_ids,
        extended_size=extended_size,
        kernel=kernel,
    )


def _allocate_forward(logits: Tensor, extended_size: int) -> Tensor:
    return logits.new_empty((*logits.shape[:2], extended_size), dtype=accumulator_type(logits))


@custom_op(_allocate_forward)
def _copy_distribution(
    logits: Tensor,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    extended_size: int,
    kernel: bool,
) -> Tensor:
    output = _allocate_forward(logits, extended_size)
    if kernel:
        from fastdims_kernels.pointer import copy_distribution

        copy_distribution.forward(
            logits=logits, gate_logit=gate_logit, attention=attention, source_ids=source_ids, output=output
        )
        return output

    gate, vocabulary = gate_logit.to(output.dtype)[..., None], logits.shape[2]
    for rows in _in_cache(output):
        scores = logits[rows].log_softmax(2, dtype=output.dtype)
        torch.add(scores, F.logsigmoid(gate[rows]), out=output[rows, :, :vocabulary])
    output[..., vocabulary:] = -math.inf
    words, known = _source_words(source_ids, attention, extended_size)
    mass = summed_attention(attention.to(output.dtype), source_ids)[0].where(known, 0)
    mixed = output.gather(2, words).logaddexp(F.logsigmoid(-gate) + mass.log())
    return output.scatter_reduce_(2, words, mixed, "amax")


def _in_cache(output: Tensor) -> list[slice]:
    """A few articles at a time on the CPU, where fresh memory costs more than the arithmetic."""
    size = max(1, (1 << 20) // max(1, output.shape[1:].numel()) if output.is_cpu else len(output))
    return [slice(start, start + size) for start in range(0, len(output), size)]


def _source_words(source_ids: Tensor, attention: Tensor, extended_size: int) -> tuple[Tensor, Tensor]:
    words = source_ids.long().clamp(0, extended_size - 1)
    return words[:, None].expand_as(attention), (words == source_ids)[:, None]


def _allocate_backward(logits: Tensor, gate_logit: Tensor, attention: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (logits, gate_logit, attention))


@custom_op(_allocate_backward)
def _copy_distribution_backward(
    logits: Tensor,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    output: Tensor,
    d_output: Tensor | None,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    d_output = torch.zeros_like(output) if d_output is None else d_output
    d_logits, d_gate, d_attention = _allocate_backward(logits, gate_logit, attention)
    if kernel:
        from fastdims_kernels.pointer import copy_distribution

        copy_distribution.backward(
            logits=logits,
            gate_logit=gate_logit,
            source_ids=source_ids,
            output=output,
            d_output=d_output,
            d_logits=d_logits,
            d_gate=d_gate,
            d_attention=d_attention,
            largest_slope=largest_slope(attention),
        )
        return d_logits, d_gate, d_attention

    gate, vocabulary = gate_logit.to(output.dtype)[..., None], logits.shape[2]
    words, known = _source_words(source_ids, attention, output.shape[2])
    of_source = output.gather(2, words)
    known = known & (of_source != -math.inf)
    log_slope, d_source = (
        (F.logsigmoid(-gate) - of_source).where(known, -math.inf),
        d_output.gather(2, words).where(known, 0),
    )
    d_attention.copy_(d_source * log_slope.exp().clamp(max=largest_slope(attention)))
    on_copied = d_source * (log_slope + attention.to(output.dtype).log()).exp()
    total = torch.empty_like(gate)
    for rows in _in_cache(output):
        on_generated = (
            d_output[rows]
            .masked_fill(output[rows].isneginf(), 0)
            .scatter_add_(2, words[rows], -on_copied[rows])
        )
        total[rows] = on_generated[..., :vocabulary].sum(2, keepdim=True)
        softmax = logits[rows].softmax(2, dtype=output.dtype)
        torch.addcmul(on_generated[..., :vocabulary], softmax, total[rows], value=-1, out=d_logits[rows])
    d_gate.copy_(((-gate).sigmoid() * total - gate.sigmoid() * on_copied.sum(2, keepdim=True))[..., 0])
    return d_logits, d_gate, d_attention


register_gradient(
    _copy_distribution,
    _copy_distribution_backward,
    outputs=["output"],
    gradients=["logits", "gate_logit", "attention"],
)


def _trial(draw: Draw, *, vocabulary: int = 8192) -> Callable[[], Any]:
    rows, steps, source = 2, 8, 40
    return partial(
        copy_distribution,
        logits=draw.normal(rows, steps, vocabulary),
        gate_logit=draw.normal(rows, steps),
        attention=draw.attention(rows, steps, source),
        source_ids=vocabulary - draw.ids(rows, source, below=min(vocabulary, 20)),
        extended_size=vocabulary + 1,
    )


_KERNEL = Kernel("copy distribution kernel", _trial)
