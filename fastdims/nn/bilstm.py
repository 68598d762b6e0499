"""A bidirectional LSTM that takes lengths in place of a packed sequence."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.ops.bilstm import bilstm


class BiLSTM(nn.Module):
    """Has the parameters and state-dict keys of `torch.nn.LSTM(..., bidirectional=True)`. Batch first."""

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.dropout = num_layers, dropout
        template = nn.LSTM(input_size, hidden_size, num_layers, bidirectional=True)
        self._names = []
        for name, parameter in template.named_parameters():
            self.register_parameter(name, nn.Parameter(parameter.detach().clone()))
            self._names.append(name)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """x [B, S, I] to outputs [B, S, 2H], zero on padding, and (h_n, c_n), each [2 * layers, B, H]."""
        states = []
        for layer in range(self.num_layers):
            weights = [getattr(self, name) for name in self._names[8 * layer : 8 * layer + 8]]
            x, *last = bilstm(F.dropout(x, self.dropout, self.training) if layer else x, lengths, weights)
            states.append(last)
        hidden, cell = states[0] if len(states) == 1 else (torch.cat(s, 1) for s in zip(*states, strict=True))
        return x, (hidden.transpose(0, 1), cell.transpose(0, 1))

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"
