"""`nn.Linear`, by the fastest library at hand."""

from torch import Tensor, nn

from fastdims.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
