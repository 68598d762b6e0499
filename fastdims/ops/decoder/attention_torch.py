"""One step of the decoder's LSTM cell and attention in PyTorch (eq. 11-15)."""

import torch
from torch import Tensor

from fastdims.ops.decoder.bundles import AttentionWeights, Memory
from fastdims.ops.masks import length_mask
from fastdims.ops.products import row_products


class Attender:
    """Attends for the first n articles of a memory, with K decoder states an article.

    tanh(x) = 2 sigmoid(2x) - 1, whose constant the softmax drops: a CPU's sigmoid is several times as fast.
    """

    def __init__(self, memory: Memory, weights: AttentionWeights) -> None:
        values, keys, lengths = memory
        self.values, self.width = values.flatten(1, 2), keys.shape[3]
        doubled = 2 * keys
        self.base = doubled[:, -1:]
        self.edit = doubled[:, :1].sub_(self.base) if keys.shape[1] == 2 else None
        self.score, self.coverage = 2 * weights.score, weights.coverage
        self.padding = ~length_mask(lengths, keys.shape[2])[:, None]
        self.nonempty = (lengths > 0)[:, None, None]

    def editing_gate(self, query: Tensor) -> Tensor:
        return query[..., self.width :].sigmoid()  # eq. 12

    def activations(self, query: Tensor, gate: Tensor, coverage: Tensor | None) -> Tensor:
        """[n, K, S, A]: the sigmoid inside F_a."""
        n, projected = len(query), query[..., None, : self.width]
        if self.edit is None:
            inner = self.base[:n].add(projected, alpha=2)
        else:
            inner = self.base[:n].addcmul(self.edit[:n], gate[..., None]).add_(projected, alpha=2)
        if coverage is not None and self.coverage is not None:
            inner.addcmul_(coverage[..., None], self.coverage, value=2)
        return inner.sigmoid_()

    def __call__(self, query: Tensor, coverage: Tensor | None) -> tuple[Tensor, Tensor]:
        """The attention [n, K, S] and the context [n, K, M]."""
        n, gate = len(query), self.editing_gate(query)
        inner = self.activations(query, gate, coverage)
        scores = row_products(inner.flatten(1, 2), self.score).view(inner.shape[:3])
        scores.masked_fill_(self.padding[:n], torch.finfo(scores.dtype).min)
        attention = scores.softmax(2).mul_(self.nonempty[:n])  # eq. 14
        return attention, mixture(attention, gate).bmm(self.values[:n])  # eq. 15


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
