"""One step of the decoder's LSTM cell and attention in PyTorch (eq. 11-15)."""

import torch
from torch import Tensor

from fastdims.ops.activations import tanh_
from fastdims.ops.decoder.bundles import AttentionWeights, Memory
from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.masks import length_mask


class Attender:
    """Attends for each article of a memory, with K decoder states an article, in fp32 or wider."""

    def __init__(self, memory: Memory, weights: AttentionWeights) -> None:
        exact = accumulator_type(memory.keys)
        values, keys, lengths = memory.values.to(exact), memory.keys.to(exact), memory.lengths
        weights = weights.to(exact)
        self.values, self.width = values.flatten(1, 2), keys.shape[3]
        self.base = keys[:, -1:]
        self.edit = keys[:, :1] - self.base if keys.shape[1] == 2 else None
        self.score, self.coverage = weights.score, weights.coverage
        self.padding = ~length_mask(lengths, keys.shape[2])[:, None]
        self.nonempty = (lengths > 0)[:, None, None]

    def editing_gate(self, query: Tensor) -> Tensor:
        return query[..., self.width :].sigmoid()  # eq. 12

    def activations(self, query: Tensor, gate: Tensor, coverage: Tensor | None) -> Tensor:
        """[B, K, S, A]: the tanh inside F_a."""
        projected = query[..., None, : self.width]
        if self.edit is None:
            inner = self.base + projected
        else:
            inner = self.base.addcmul(self.edit, gate[..., None]).add_(projected)
        if coverage is not None and self.coverage is not None:
            inner.addcmul_(coverage[..., None], self.coverage)
        return tanh_(inner)

    def __call__(self, query: Tensor, coverage: Tensor | None) -> tuple[Tensor, Tensor]:
        """The attention [B, K, S] and the context [B, K, M]."""
        gate = self.editing_gate(query)
        scores = self.activations(query, gate, coverage) @ self.score
        scores.masked_fill_(self.padding, torch.finfo(scores.dtype).min)
        attention = scores.softmax(2).mul_(self.nonempty)  # eq. 14
        return attention, mixture(attention, gate).bmm(self.values)  # eq. 15


def mixture(attention: Tensor, gate: Tensor) -> Tensor:
    """[..., G * S]: the weight of each row of the values (eq. 13). With G = 1 the gate has no columns."""
    if not gate.shape[-1]:
        return attention
    plain = attention * gate
    return torch.cat([plain, attention - plain], -1)


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell. Activates `gates` [..., 4H] in place, in `torch.nn.LSTM`'s order."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    activated = candidate.tanh()
    gates.sigmoid_()
    cell = (forget_gate * cell).addcmul_(input_gate, candidate.copy_(activated))
    return cell.tanh().mul_(output_gate), cell
