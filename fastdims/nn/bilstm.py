"""A bidirectional LSTM that takes lengths in place of a packed sequence."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.ops.bilstm import bilstm
from fastdims.ops.library_lstm import LSTMWeights


class BiLSTM(nn.Module):
    """Has the parameters and state-dict keys of `torch.nn.LSTM(..., bidirectional=True)`. Batch first.

    Args:
        input_size: I, the width of the input.
        hidden_size: H, the width of one direction's state.
        num_layers: How many layers are stacked.
        dropout: Applied between layers, in training.

    Example:
        >>> encoder = BiLSTM(8, 16)
        >>> outputs, (h_n, c_n) = encoder(torch.randn(2, 5, 8), torch.tensor([5, 3]))
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.dropout = num_layers, dropout
        template = nn.LSTM(input_size, hidden_size, num_layers, bidirectional=True)
        for name, parameter in template.named_parameters():
            self.register_parameter(name, nn.Parameter(parameter.detach().clone()))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Reads each row in both directions.

        Args:
            x: [B, S, I].
            lengths: [B], or None for whole rows.

        Returns:
            The outputs [B, S, 2H], zero on padding, and (h_n, c_n), each [2 * num_layers, B, H].
        """
        hiddens, cells = [], []
        for layer in range(self.num_layers):
            names = [
                f"{name}_l{layer}{suffix}" for suffix in ("", "_reverse") for name in LSTMWeights._fields
            ]
            x = F.dropout(x, self.dropout, self.training) if layer else x
            x, hidden, cell = bilstm(x, lengths, [getattr(self, name) for name in names])
            hiddens.append(hidden)
            cells.append(cell)
        if self.num_layers > 1:
            hidden, cell = torch.cat(hiddens, 1), torch.cat(cells, 1)
        return x, (hidden.transpose(0, 1), cell.transpose(0, 1))

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"
