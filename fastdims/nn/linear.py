"""`nn.Linear`, by the fastest library at hand."""

from torch import Tensor, nn

from fastdims.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Given `lengths` [B], the padding of `input` [B, ..., T, I] may be read as zeros."""
        return linear(input, self.weight, self.bias, lengths)
