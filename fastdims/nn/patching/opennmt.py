"""OpenNMT-py. Its 2.x releases put time first in outputs and in `src_map`; 3.x puts the batch first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.nn.patching.fast_form import FastForm, with_epsilon
from fastdims.ops.additive_attention import additive_attention
from fastdims.ops.masks import length_mask
from fastdims.ops.pointer_loss import pointer_generator_loss


class _GlobalAttention(FastForm):
    replaces = "GlobalAttention"
    settings: ClassVar = {"attn_type": "mlp", "attn_func": "softmax"}
    layers: ClassVar = dict.fromkeys(("linear_context", "linear_query", "v", "linear_out"), nn.Linear)
    linear_context: nn.Linear
    linear_query: nn.Linear
    v: nn.Linear
    linear_out: nn.Linear
    _projected: dict[tuple[Any, ...], tuple[Tensor, Tensor]] | None = None

    @contextmanager
    def reusing_keys(self) -> Iterator[None]:
        """Project a memory once, not at each decoder step. Meant for one forward pass of the model."""
        self._projected = {}
        try:
            yield
        finally:
            self._projected = None

    def _keys(self, memory: Tensor) -> Tensor:
        if self._projected is None:
            return self.linear_context(memory)
        # Decoders pass a new view at each step. Holding the memory keeps its address from being reused.
        view = (
            memory.data_ptr(),
            memory.shape,
            memory.stride(),
            memory.requires_grad,
            torch.is_grad_enabled(),
        )
        if view not in self._projected:
            self._projected = {view: (memory, self.linear_context(memory))}
        return self._projected[view][1]

    def _attend(self, state: Tensor, memory: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        queries = state.unsqueeze(1) if state.dim() == 2 else state
        mask = None if lengths is None else length_mask(lengths.to(memory.device), memory.shape[1])
        context, attention = additive_attention(
            self.linear_query(queries), self._keys(memory), self.v.weight.flatten(), memory, mask
        )
        output = self.linear_out(torch.cat([context, queries], 2))
        return (output.squeeze(1), attention.squeeze(1)) if state.dim() == 2 else (output, attention)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size = self.v.in_features
        yield torch.randn(2, 3, size), torch.randn(2, 5, size), torch.tensor([5, 3])
        yield torch.randn(2, size), torch.randn(2, 5, size)


class GlobalAttention2(_GlobalAttention):
    description = "OpenNMT-py 2 GlobalAttention"

    def forward(
        self,
        source: Tensor,
        memory_bank: Tensor,
        memory_lengths: Tensor | None = None,
        coverage: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if coverage is not None:  # the original adds it to the caller's memory in place
            return super().forward(source, memory_bank, memory_lengths, coverage)
        output, attention = self._attend(source, memory_bank, memory_lengths)
        if source.dim() == 2:
            return output, attention
        return output.transpose(0, 1).contiguous(), attention.transpose(0, 1).contiguous()


class GlobalAttention3(_GlobalAttention):
    description = "OpenNMT-py 3 GlobalAttention"

    def forward(
        self, src: Tensor, enc_out: Tensor, src_len: Tensor | None = None, coverage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if coverage is not None:
            return super().forward(src, enc_out, src_len, coverage)
        return self._attend(src, enc_out, src_len)


class CopyGenerator2(FastForm):
    replaces = "CopyGenerator"
    description = "OpenNMT-py 2 CopyGenerator"
    layers: ClassVar = dict.fromkeys(("linear", "linear_copy"), nn.Linear)
    linear: nn.Linear
    linear_copy: nn.Linear
    pad_idx: int

    def forward(self, hidden: Tensor, attn: Tensor, src_map: Tensor) -> Tensor:
        copying = self.linear_copy(hidden).sigmoid()
        generated = F.linear(hidden, self.linear.weight, self._bias_without_pad()).softmax(1)
        return torch.cat([generated * (1 - copying), self._by_slot(attn, src_map) * copying], 1)

    def _bias_without_pad(self) -> Tensor:
        is_pad = torch.arange(self.linear.out_features, device=self.linear.bias.device) == self.pad_idx
        return self.linear.bias.masked_fill(is_pad, -torch.inf)

    def _by_slot(self, attn: Tensor, src_map: Tensor) -> Tensor:
        """[rows, C]: the attention on each word of the source's own vocabulary."""
        return torch.einsum("tbs,sbc->tbc", attn.unflatten(0, (-1, src_map.shape[1])), src_map).flatten(0, 1)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        yield torch.randn(6, self.linear.in_features), torch.rand(6, 5), torch.rand(5, 2, 4)


class CopyGenerator3(CopyGenerator2):
    description = (
        "OpenNMT-py 3 CopyGenerator; each row now copies with its own attention and gate, "
        "where the original takes another row's in a batch of several articles and steps"
    )

    def _by_slot(self, attn: Tensor, src_map: Tensor) -> Tensor:
        return torch.bmm(attn.unflatten(0, (src_map.shape[0], -1)), src_map).flatten(0, 1)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        for articles in (1, 3):  # one article, then one step: the two cases in which the original is right
            yield torch.randn(3, self.linear.in_features), torch.rand(3, 5), torch.rand(articles, 5, 4)

    def _veto(self, original: Callable[..., Any]) -> bool:
        """A version that keeps its rows in time order is right as it is, and would pass the trials."""
        attn, src_map = torch.rand(6, 5), torch.rand(2, 5, 4)
        copied = original(torch.zeros(6, self.linear.in_features), attn, src_map)[:, -4:]
        in_time_order = super()._by_slot(attn, src_map.transpose(0, 1)) * self.linear_copy.bias.sigmoid()
        return torch.allclose(copied, in_time_order, rtol=1e-3)


class CopyGeneratorLoss(FastForm):
    replaces = "CopyGeneratorLoss"
    description = "OpenNMT-py CopyGeneratorLoss; its `fused` method needs no dense scores"
    vocab_size: int
    force_copy: bool
    unk_index: int
    ignore_index: int
    eps: float

    def forward(self, scores: Tensor, align: Tensor, target: Tensor) -> Tensor:
        generated, copied = scores.gather(1, torch.stack([target, align + self.vocab_size], 1)).unbind(1)
        copied = copied.where(align != self.unk_index, 0) + self.eps
        probability = copied + generated.where(self._may_generate(align, target), 0)
        return -probability.log().where(target != self.ignore_index, 0)

    def fused(
        self,
        generator: nn.Module,
        hidden: Tensor,
        attn: Tensor,
        src_map: Tensor,
        align: Tensor,
        target: Tensor,
    ) -> Tensor:
        """`self(generator(hidden, attn, src_map), align, target)`, without the dense scores."""
        if not isinstance(generator, CopyGenerator2):
            raise TypeError("generator must be a CopyGenerator that fastdims.patch has swapped")
        slots = generator._by_slot(attn, src_map)
        copied = slots.gather(1, align[:, None]).where(align[:, None] != self.unk_index, 0)
        # Each row becomes an article of one word, its target. The id V can only be copied.
        word = target.where(self._may_generate(align, target), self.vocab_size)
        word = word.where(target != self.ignore_index, -1)[:, None]
        loss = pointer_generator_loss(
            hidden[:, None],
            generator.linear.weight,
            generator._bias_without_pad(),
            -generator.linear_copy(hidden),  # their gate is the probability of copying
            copied[:, None],
            word,
            word,
            ignore_index=-1,
            reduction="none",
        )
        return with_epsilon(loss[:, 0], self.eps).where(target != self.ignore_index, 0)

    def _may_generate(self, align: Tensor, target: Tensor) -> Tensor:
        not_in_source = align == self.unk_index
        return not_in_source if self.force_copy else not_in_source | (target != self.unk_index)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        words = torch.tensor([self.unk_index, max(self.ignore_index, 0), self.vocab_size - 1])
        align, target = torch.cartesian_prod(torch.tensor([self.unk_index, self.unk_index + 1]), words).T
        yield torch.rand(6, self.vocab_size + self.unk_index + 2) + 0.1, align, target


FORMS = (GlobalAttention2, GlobalAttention3, CopyGenerator2, CopyGenerator3, CopyGeneratorLoss)
