"""One step of the search's decoder in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder.attention_torch import Attender, lstm_cell
from fastdims.ops.decoder.bundles import AttentionWeights, Carried, Memory, Step, StepWeights


class TorchStep:
    """Prepares a memory once, for every step over it. The arguments are those of `DecoderStepper`."""

    def __init__(
        self,
        memory: Memory,
        attention: AttentionWeights,
        weights: StepWeights,
        *,
        unknown: int,
        sigmoid_readout: bool,
    ) -> None:
        self.attention, self.weights = attention, weights
        self.unknown, self.sigmoid_readout = unknown, sigmoid_readout
        self.attend = Attender(memory, attention)

    def __call__(self, carried: Carried, words: Tensor, parents: Tensor) -> Step:
        weights, rows = self.weights, words.shape
        state, cell, coverage = (field.flatten(0, 1).index_select(0, parents.view(-1)) for field in carried)
        exact, coverage = cell.dtype, coverage.unflatten(0, rows)
        known_words = words.where(words < len(weights.embedding), self.unknown)
        embedded = F.embedding(known_words.view(-1), weights.embedding)
        gates = F.linear(embedded, weights.inputs, weights.inputs_bias).add_(
            F.linear(state, weights.recurrent)
        )
        hidden, cell = lstm_cell(gates.to(exact), cell)
        query = F.linear(hidden.to(state.dtype), self.attention.query, self.attention.query_bias)
        attention, context = self.attend(query.to(exact).unflatten(0, rows), coverage)
        state = torch.cat([hidden, context.flatten(0, 1)], 1).to(state.dtype)
        readout = F.linear(state, weights.readout, weights.readout_bias)
        return Step(
            state=state.unflatten(0, rows),
            cell=cell.unflatten(0, rows),
            coverage=coverage if self.attention.coverage is None else coverage + attention,
            attention=attention,
            hidden=(readout.sigmoid_() if self.sigmoid_readout else readout.tanh_()).unflatten(0, rows),
            gate_logit=F.linear(torch.cat([state, embedded], 1), weights.gate, weights.gate_bias).view(rows),
        )
