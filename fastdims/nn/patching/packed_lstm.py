"""The LSTM of OpenNMT-py's `RNNEncoder`, on a CPU.

There torch runs packed rows a step at a time, and each step's gradient fills a tensor as large as all steps.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastdims.nn.patching.fast_form import FastForm
from fastdims.ops import bilstm

_SATURATING = 1e4


def lstm_weights(lstm: Any, layer: int = 0) -> list[Tensor]:
    """A layer's weight_ih, weight_hh, bias_ih and bias_hh, for one direction and then any other."""
    directions = ("", "_reverse") if lstm.bidirectional else ("",)
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return [getattr(lstm, f"{name}_l{layer}{direction}") for direction in directions for name in names]


class PackedLSTM(FastForm):
    replaces = "LSTM"
    inside = "RNNEncoder"
    description = "OpenNMT-py RNNEncoder's LSTM; it changes only on a CPU"
    settings: ClassVar = {"bias": True, "proj_size": 0}
    input_size: int
    num_layers: int
    bidirectional: bool
    dropout: float

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        if not isinstance(input, PackedSequence) or not input.data.is_cpu or hx is not None:
            return super().forward(input, hx)
        run_layer = bilstm if self.bidirectional else _forward_lstm
        data, hiddens, cells = input.data, [], []
        for layer in range(self.num_layers):
            if layer:  # on the packed rows, so that a seed gives the masks that torch would draw
                data = F.dropout(data, self.dropout, self.training)
            rows, lengths = pad_packed_sequence(PackedSequence(data, input.batch_sizes), batch_first=True)
            outputs, hidden, cell = run_layer(rows, lengths, lstm_weights(self, layer))
            data = pack_padded_sequence(outputs, lengths, batch_first=True).data
            hiddens.append(hidden)
            cells.append(cell)
        order = slice(None) if input.unsorted_indices is None else input.unsorted_indices
        state = tuple(torch.cat(parts, 1)[order].transpose(0, 1).contiguous() for parts in (hiddens, cells))
        return input._replace(data=data), state

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        rows = torch.randn(3, 4, self.input_size)
        yield (pack_padded_sequence(rows, torch.tensor([2, 4, 3]), batch_first=True, enforce_sorted=False),)


def _forward_lstm(rows: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """As `bilstm` for one direction, but the outputs on padding mean nothing.

    One more input feature marks the padding. It shuts the input gate and opens the forget gate, so the cell
    state stays as it was after a row's last word.
    """
    weight_ih, weight_hh, *biases = weights
    batch, size = len(rows), weight_hh.shape[1]
    is_padding = torch.arange(rows.shape[1]) >= lengths[:, None]
    # The gates are in torch's order: input, forget, cell, output.
    marker = weight_ih.new_tensor([-_SATURATING, _SATURATING, 0, 0]).repeat_interleave(size)
    start = rows.new_zeros(1, batch, size)
    outputs, _, cell = torch.lstm(
        input=torch.cat([rows, is_padding[..., None].to(rows.dtype)], 2),
        hx=(start, start),
        params=[torch.cat([weight_ih, marker[:, None]], 1), weight_hh, *biases],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=True,
    )
    return outputs, outputs[torch.arange(batch), lengths - 1][:, None], cell.transpose(0, 1)
