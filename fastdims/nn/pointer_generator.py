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

    Train with `loss` and search with `topk`: neither builds the dense distribution that `forward` returns.

    Args:
        hidden_size: D.
        vocab_size: V.
        bias: Whether the projection has one.

    Example:
        >>> pointer, ids = PointerGenerator(16, 100), torch.randint(100, (2, 9))
        >>> hidden, gate_logit, attention = torch.randn(2, 4, 16), torch.randn(2, 4), torch.rand(2, 4, 9) / 9
        >>> loss = pointer.loss(hidden, gate_logit, attention, ids, target=ids[:, :4])
        >>> log_probabilities, words = pointer.topk(hidden, gate_logit, attention, ids, k=5)
    """

    def __init__(self, hidden_size: int, vocab_size: int, bias: bool = True) -> None:
        super().__init__()
        template = nn.Linear(hidden_size, vocab_size, bias)
        self.weight: Tensor = template.weight
        self.bias: Tensor | None = template.bias

    def forward(
        self, hidden: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, extended_size: int
    ) -> Tensor:
        """The dense distribution.

        Args:
            hidden: [B, T, D].
            gate_logit: [B, T]. Its sigmoid is the probability of generating.
            attention: [B, T, S], zero on padding.
            source_ids: [B, S]. Ids from V up are words that only the source has.
            extended_size: V and the most source-only words of a row.

        Returns:
            Log-probabilities [B, T, extended_size].
        """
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
        """The negative log-likelihood of `target`.

        Args:
            hidden: [B, T, D].
            gate_logit: [B, T]. Its sigmoid is the probability of generating.
            attention: [B, T, S], zero on padding.
            source_ids: [B, S]. Ids from V up are words that only the source has.
            target: [B, T], in the same ids.
            **options: `ignore_index`, `reduction` and `label_smoothing`, as for `pointer_generator_loss`.

        Returns:
            A scalar, or [B, T] with `reduction="none"`.
        """
        return pointer_generator_loss(
            hidden, self.weight, self.bias, gate_logit, attention, source_ids, target, **options
        )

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
        """The most probable words, exactly, with no gradient. In a search, T is the beams.

        Args:
            hidden: [B, T, D].
            gate_logit: [B, T]. Its sigmoid is the probability of generating.
            attention: [B, T, S], zero on padding.
            source_ids: [B, S]. Ids from V up are words that only the source has.
            k: How many.
            banned: [B, T, N], words that may not be chosen, padded with -1; or None.

        Returns:
            Their log-probabilities and their ids, each [B, T, k], best first.
        """
        return pointer_generator_topk(
            hidden, self.weight, self.bias, gate_logit, attention, source_ids, k, banned=banned
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"
