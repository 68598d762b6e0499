"""The output layer of a pointer-generator."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.ops.pointer.arguments import check_pointer_arguments
from fastdims.ops.pointer.copy_distribution import copy_distribution
from fastdims.ops.pointer.loss import pointer_generator_loss
from fastdims.ops.pointer.topk import pointer_generator_topk


class PointerGenerator(nn.Module):
    """The projection onto the vocabulary, with `nn.Linear`'s keys, mixed with copying from the source.

    Each method takes hidden [B, T, D], gate_logit [B, T], attention [B, T, S] and source_ids [B, S].
    Train with `loss` and search with `topk`: neither builds the dense distribution that `forward` returns.
    """

    def __init__(self, hidden_size: int, vocab_size: int, bias: bool = True) -> None:
        super().__init__()
        template = nn.Linear(hidden_size, vocab_size, bias)
        self.weight: Tensor = template.weight
        self.bias: Tensor | None = template.bias

    def forward(
        self, hidden: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
    ) -> Tensor:
        check_pointer_arguments(hidden, self.weight, self.bias, gate_logit, attention, source_ids)
        logits = F.linear(hidden, self.weight, self.bias)
        return copy_distribution(logits, gate_logit, attention, source_ids, extended_size)

    def loss(
        self,
        hidden: Tensor,
        gate_logit: Tensor,
        attention: Tensor,
        source_ids: Tensor,
        target: Tensor,
        **options: Any,
    ) -> Tensor:
        inputs = (hidden, self.weight, self.bias, gate_logit, attention, source_ids)
        return pointer_generator_loss(*inputs, target, **options)

    def topk(
        self,
        hidden: Tensor,
        gate_logit: Tensor,
        attention: Tensor,
        source_ids: Tensor,
        k: int,
        *,
        banned: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = (hidden, self.weight, self.bias, gate_logit, attention, source_ids)
        return pointer_generator_topk(*inputs, k, banned=banned)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"
