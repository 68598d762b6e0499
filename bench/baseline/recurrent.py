"""The recurrences with torch's own layers."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class BiLSTM(nn.LSTM):
    """The library's LSTM. Packing needs the lengths on the host, which a CUDA graph cannot have, so with
    `packed` off each direction runs over padded rows, the reverse one over rows flipped within their length.
    """

    def __init__(self, input_size: int, hidden_size: int, packed: bool = True) -> None:
        super().__init__(input_size, hidden_size, bidirectional=True, batch_first=True)
        self.packed = packed

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs [B, S, 2H] and both last hidden states [B, 2H]."""
        places = torch.arange(x.shape[1], device=x.device)
        mask = (places < lengths[:, None])[..., None]
        if self.packed:
            rows = pack_padded_sequence(x, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
            output, (last, _) = super().forward(rows)
            output = pad_packed_sequence(output, batch_first=True, total_length=x.shape[1])[0]
            return output * mask, last.transpose(0, 1).flatten(1) * mask[:, 0]

        flip = ((lengths[:, None] - 1 - places) % x.shape[1])[..., None]
        forward, reverse = self._direction(x, 0), self._direction(x.take_along_dim(flip, 1), 1)
        last = torch.cat([forward, reverse], 2).take_along_dim(flip[:, :1], 1)[:, 0]
        return torch.cat([forward, reverse.take_along_dim(flip, 1)], 2) * mask, last * mask[:, 0]

    @torch.compiler.disable
    def _direction(self, x: Tensor, direction: int) -> Tensor:
        weights = self.all_weights[direction]
        if x.is_cuda:  # cuDNN wants one buffer, and autocast would choose fp16 for it
            dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
            parts = torch.cat([w.flatten() for w in weights]).to(dtype).split([w.numel() for w in weights])
            x, weights = x.to(dtype), [part.view_as(w) for part, w in zip(parts, weights, strict=True)]
        start = x.new_zeros(1, len(x), self.hidden_size)
        with torch.autocast(x.device.type, enabled=False):
            return torch.lstm(x, (start, start), weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[
                0
            ]


def lstm_cell(inputs: Tensor, recurrent: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    if inputs.is_cuda and not torch.compiler.is_compiling():  # what nn.LSTMCell calls
        return torch.ops.aten._thnn_fused_lstm_cell(inputs, recurrent, cell.to(inputs.dtype))[:2]
    enter, forget, candidate, leave = (inputs + recurrent).chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell
