"""`nn.Dropout`, by the CPU kernel where it can run."""

from torch import Tensor, nn

from fastdims.ops.dropout import dropout


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
