"""The ops as textbooks write them, which is what `torch.export` and ONNX record.

An op calls its form here, after checking its arguments, when `is_exporting()`. These forms use
only standard operators and never branch on a batch's sizes, so one graph serves every batch and length.
Each takes and returns what its op does.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.masks import length_mask


def bilstm(x: Tensor, lengths: Tensor | None, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """As `ops.bilstm`. Exporting `torch.lstm` would fix the number of steps, which a scan leaves open."""
    real = _real_positions(x, lengths).unsqueeze(2)
    x, count = x.where(real, 0), len(weights) // 2
    ahead, ahead_hidden, ahead_cell = _lstm(x, real, *weights[:count])
    reverse, reverse_hidden, reverse_cell = _lstm(x.flip(1), real.flip(1), *weights[count:])
    return (
        torch.cat([ahead, reverse.flip(1)], 2),
        torch.stack([ahead_hidden, reverse_hidden], 1),
        torch.stack([ahead_cell, reverse_cell], 1),
    )


def co_attention(
    *,
    text: Tensor,
    video: Tensor,
    text_weight: Tensor,
    text_bias: Tensor,
    video_weight: Tensor,
    video_bias: Tensor,
    text_lengths: Tensor | None,
    video_lengths: Tensor | None,
    softmax: bool,
) -> tuple[Tensor, Tensor]:
    """As `ops.co_attention`."""
    scores = F.linear(text, text_weight, text_bias) @ F.linear(video, video_weight, video_bias).mT
    real = _real_positions(text, text_lengths)[:, :, None] & _real_positions(video, video_lengths)[:, None]
    if not softmax:
        scores = scores.where(real, 0)
        return scores @ video, scores.mT @ text
    scores = scores * text.shape[2] ** -0.5
    return _masked_softmax(scores, real, 2) @ video, _masked_softmax(scores, real, 1).mT @ text


def additive_attention(
    *,
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    values: Tensor,
    mask: Tensor | None,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As `ops.additive_attention`."""
    inner = query[:, :, None] + keys[:, None]
    attention = additive_weights(inner, vector, mask, coverage, coverage_weight)
    return attention @ values, attention


def copy_distribution(
    *, logits: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
) -> Tensor:
    """As `ops.copy_distribution`."""
    generated = F.pad(_generated(logits, gate_logit), (0, extended_size - logits.shape[2]), value=-math.inf)
    mass = _summed_by_id(attention.to(generated.dtype), source_ids[:, None], extended_size)
    return _log_add(generated, _copied(mass, gate_logit))


def pointer_generator_topk(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    k: int,
    banned: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As `ops.pointer_generator_topk`. Source words compete at their first position, the rest by their id."""
    generated, vocabulary = _generated(F.linear(hidden, weight, bias), gate_logit), weight.shape[0]
    same_word = (source_ids[:, :, None] == source_ids[:, None]).to(generated.dtype)
    mass = attention.to(generated.dtype) @ same_word
    ids = source_ids.long()[:, None].expand_as(mass)
    of_source = _log_add(_at_ids(generated, ids), _copied(mass, gate_logit))
    competes = (same_word.tril(-1).sum(2) == 0)[:, None] & (ids >= 0)
    taken = ids
    if banned is not None:
        competes = competes & (ids[..., None] != banned[:, :, None]).all(3)
        taken = torch.cat([ids, banned.long()], 2)
    is_taken = _summed_by_id(torch.ones_like(taken, dtype=mass.dtype), taken, vocabulary) > 0

    # At least k columns, even with a tiny vocabulary.
    of_others = F.pad(
        generated.masked_fill(is_taken, -math.inf), (0, max(0, k - vocabulary)), value=-math.inf
    )
    best_others, other_ids = of_others.topk(k)
    best, columns = torch.cat([of_source.where(competes, -math.inf), best_others], 2).topk(k)
    return best, torch.cat([ids, other_ids], 2).gather(2, columns).masked_fill(best == -math.inf, 0)


def pointer_generator_loss(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    impossible_loss: float,
) -> Tensor:
    """As `ops.pointer_generator_loss`."""
    logits = F.linear(hidden, weight, bias)
    generated, wanted = _generated(logits, gate_logit), target.long()[..., None]
    mass = attention.to(generated.dtype).where(source_ids[:, None] == wanted, 0).sum(2, keepdim=True)
    loss = -_log_add(_at_ids(generated, wanted), _copied(mass, gate_logit)).squeeze(2)
    loss = loss.where(loss != math.inf, impossible_loss)
    if label_smoothing:
        uniform = -logits.log_softmax(2, dtype=loss.dtype).mean(2)
        loss = (1 - label_smoothing) * loss + label_smoothing * uniform
    counted = target != ignore_index
    loss = loss.where(counted, 0)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / counted.sum().clamp(min=1)


def _lstm(
    x: Tensor, real: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of one direction, and its last hidden state and cell. Padding leaves those as they are."""
    # Not `scan`, which compiles the step: its cache would rule out the lengths of LSTMs traced before.
    from torch._higher_order_ops.scan import scan_op

    first = [x.new_zeros(x.shape[0], weight_hh.shape[1]) for _ in ("hidden", "cell")]
    projected = F.linear(x.transpose(0, 1), weight_ih, bias_ih + bias_hh)
    hidden, cell, outputs = scan_op(_lstm_step, first, [projected, real.transpose(0, 1)], (weight_hh,))
    return outputs.transpose(0, 1), hidden, cell


def _lstm_step(
    hidden: Tensor, cell: Tensor, projected: Tensor, is_real: Tensor, weight_hh: Tensor
) -> list[Tensor]:
    """The next hidden state and cell, and the output."""
    new_hidden, new_cell = lstm_cell(projected + F.linear(hidden, weight_hh), cell)
    return [new_hidden.where(is_real, hidden), new_cell.where(is_real, cell), new_hidden * is_real]


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell, from gates [..., 4H] in `torch.nn.LSTM`'s order."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def additive_weights(
    inner: Tensor,
    vector: Tensor,
    mask: Tensor | None,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
) -> Tensor:
    """[B, T, S], from the sums of the queries and the keys [B, T, S, A]."""
    if coverage is not None and coverage_weight is not None:
        inner = inner + coverage.to(inner.dtype)[..., None] * coverage_weight
    scores = (inner.tanh() * vector).sum(3)
    return scores.softmax(2) if mask is None else _masked_softmax(scores, mask[:, None], 2)


def _real_positions(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.ones_like(sequence[..., 0], dtype=torch.bool)
    return length_mask(lengths, sequence.shape[1])


def _masked_softmax(scores: Tensor, real: Tensor, dim: int) -> Tensor:
    """Zero where `real` is false, even if it is false throughout."""
    return scores.where(real, torch.finfo(scores.dtype).min).softmax(dim).where(real, 0)


def _generated(logits: Tensor, gate_logit: Tensor) -> Tensor:
    """log (p softmax(z))."""
    exact = accumulator_type(logits)
    return logits.log_softmax(2, dtype=exact) + _log_sigmoid(gate_logit.to(exact))[..., None]


def _copied(mass: Tensor, gate_logit: Tensor) -> Tensor:
    """log ((1 - p) mass)."""
    return mass.log() + _log_sigmoid(-gate_logit.to(mass.dtype))[..., None]


def _log_sigmoid(x: Tensor) -> Tensor:
    """ONNX would take the log of a sigmoid, which onnxruntime rounds to 0 from about -18."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    """`logaddexp`, whose ONNX form underflows."""
    larger, smaller = first.maximum(second), first.minimum(second)
    return larger.where(smaller == -math.inf, larger + (smaller - larger).exp().log1p())


def _at_ids(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Those of `ids` [B, T, N], and -inf for an id that has no column."""
    known = ids.clamp(0, log_probs.shape[2] - 1)
    return log_probs.gather(2, known).where(known == ids, -math.inf)


def _summed_by_id(values: Tensor, ids: Tensor, size: int) -> Tensor:
    """[B, T, size], from `values` [B, T, N]. Those whose id has no column are dropped."""
    known = ids.long().clamp(0, size - 1)
    sums = values.new_zeros(*values.shape[:2], size)
    return sums.scatter_add(2, known.expand_as(values), values.where(known == ids, 0))
