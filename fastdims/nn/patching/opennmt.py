"""OpenNMT-py. Its 2.x releases put time first in outputs and in `src_map`; 3.x puts the batch first."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.nn.patching.fast_form import FastForm, Mismatch
from fastdims.nn.patching.loop_part import LoopPart
from fastdims.nn.patching.matching import has_hooks, require_layers
from fastdims.ops import additive_attention, pointer_generator_loss

_SCORE_LAYERS = {"mlp": ("linear_context", "linear_query", "v"), "general": ("linear_in",), "dot": ()}


class _GlobalAttention(LoopPart):
    replaces = "GlobalAttention"
    settings: ClassVar = {"attn_func": "softmax"}
    attn_type: str
    linear_context: nn.Linear
    linear_query: nn.Linear
    v: nn.Linear
    linear_in: nn.Linear
    linear_out: nn.Linear

    @classmethod
    def _check(cls, module: Any) -> None:
        if (kind := getattr(module, "attn_type", None)) not in _SCORE_LAYERS:
            raise Mismatch(f"its attn_type is {kind!r}, not 'mlp', 'general' or 'dot'")
        require_layers(module, dict.fromkeys((*_SCORE_LAYERS[kind], "linear_out"), nn.Linear))

    def reusing_keys(self) -> AbstractContextManager[None]:
        """Projects a memory once, not at each decoder step. A patched `InputFeedRNNDecoder` does this itself.

        Returns:
            A context manager for one forward pass. The weights must not change inside it.

        Example:
            >>> with model.decoder.attn.reusing_keys():
            ...     hidden, attentions = model(src, tgt, src_len)
        """
        return self._in_loop()

    def _attend(self, state: Tensor, memory: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        queries = state.unsqueeze(1) if state.dim() == 2 else state
        positions = torch.arange(memory.shape[1], device=memory.device)
        mask = None if lengths is None else positions < lengths.to(memory.device)[:, None]
        attend = self._additive if self.attn_type == "mlp" else self._multiplicative
        output, attention = attend(queries, memory, mask)
        return (output.squeeze(1), attention.squeeze(1)) if state.dim() == 2 else (output, attention)

    def _additive(self, queries: Tensor, memory: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        context, attention = additive_attention(
            query=self._linear(self.linear_query, queries),
            keys=self._once(self.linear_context, memory),
            vector=self.v.weight.flatten(),
            values=memory,
            mask=mask,
        )
        return self._linear(self.linear_out, torch.cat([context, queries], 2)), attention

    def _multiplicative(self, queries: Tensor, memory: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        projected = self._linear(self.linear_in, queries) if self.attn_type == "general" else queries
        scores = self._product(projected, memory.mT)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -torch.inf)
        attention = scores.softmax(2)
        context = self._product(attention, memory)
        return self._linear(self.linear_out, torch.cat([context, queries], 2)).tanh(), attention

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size = self.linear_out.out_features
        yield torch.randn(2, 3, size), torch.randn(2, 5, size) * size**-0.25, torch.tensor([5, 3])
        yield torch.randn(2, size), torch.randn(2, 5, size) * size**-0.25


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


class StackedLSTM(LoopPart):
    replaces = "StackedLSTM"
    description = "OpenNMT-py StackedLSTM; it changes only on a CPU"
    layers: Any
    dropout: nn.Module

    @classmethod
    def _check(cls, module: Any) -> None:
        cells = getattr(module, "layers", [None])
        if not all(type(cell) is nn.LSTMCell and cell.bias and not has_hooks(cell) for cell in cells):
            raise Mismatch("its layers are not all plain torch.nn.LSTMCell, with biases and without hooks")

    def forward(
        self, input_feed: Tensor, hidden: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if not self._defers_gradients(input_feed):
            return super().forward(input_feed, hidden)
        output, hiddens, cells = input_feed, [], []
        for depth, (layer, last_hidden, last_cell) in enumerate(zip(self.layers, *hidden, strict=True)):
            gates = self._product(self.dropout(output) if depth else output, layer.weight_ih.T)
            gates = gates + self._product(last_hidden, layer.weight_hh.T) + (layer.bias_ih + layer.bias_hh)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            cell = forget_gate.sigmoid() * last_cell + input_gate.sigmoid() * candidate.tanh()
            output = output_gate.sigmoid() * cell.tanh()
            hiddens.append(output)
            cells.append(cell)
        return output, (torch.stack(hiddens), torch.stack(cells))

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        shape = (len(self.layers), 2, self.layers[0].hidden_size)
        yield torch.randn(2, self.layers[0].input_size), (torch.randn(shape), torch.randn(shape))


class InputFeedRNNDecoder(FastForm):
    """Runs the decoder's own loop, so it needs no trial."""

    replaces = "InputFeedRNNDecoder"
    description = "OpenNMT-py InputFeedRNNDecoder; its steps share their work on the memory and the weights"

    @classmethod
    def _check(cls, module: Any) -> None:
        if not any(isinstance(child, LoopPart) for child in module.children()):
            raise Mismatch("neither its attention nor its LSTM is swapped")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for child in self.children():
                if isinstance(child, LoopPart):
                    stack.enter_context(child._in_loop())
            return super().forward(*args, **kwargs)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        return iter(())


class CopyGenerator(FastForm):
    replaces = "CopyGenerator"
    required_layers: ClassVar = dict.fromkeys(("linear", "linear_copy"), nn.Linear)
    linear: nn.Linear
    linear_copy: nn.Linear
    pad_idx: int

    def forward(self, hidden: Tensor, attn: Tensor, src_map: Tensor) -> Tensor:
        p_copy = self.linear_copy(hidden).sigmoid()
        generated = F.linear(hidden, self.linear.weight, self._bias_without_pad()).softmax(1)
        return torch.cat([generated * (1 - p_copy), self._by_slot(attn * p_copy, src_map)], 1)

    def _bias_without_pad(self) -> Tensor:
        is_pad = torch.arange(self.linear.out_features, device=self.linear.bias.device) == self.pad_idx
        return self.linear.bias.masked_fill(is_pad, -torch.inf)

    def _by_slot(self, attn: Tensor, src_map: Tensor) -> Tensor:
        """From [rows, S] to [rows, C]: the sum over each word of the source's own vocabulary."""
        raise NotImplementedError


class CopyGenerator2(CopyGenerator):
    description = "OpenNMT-py 2 CopyGenerator"

    def _by_slot(self, attn: Tensor, src_map: Tensor) -> Tensor:
        return torch.einsum("tbs,sbc->tbc", attn.unflatten(0, (-1, src_map.shape[1])), src_map).flatten(0, 1)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        yield torch.randn(6, self.linear.in_features), torch.rand(6, 5), torch.rand(5, 2, 4)


class CopyGenerator3(CopyGenerator):
    """Its hidden states and results are batch first, but it reads the attention time first.

    That is how the input-feeding decoder stacks it. The Transformer decoders give it batch first, so beside
    them the original copies from the wrong rows. Flattened rows do not show their order: the model decides.
    """

    batch_first_attention = False

    @property
    def description(self) -> str:  # type: ignore[override]
        if self.batch_first_attention:
            return "OpenNMT-py 3 CopyGenerator; it reads attention batch first, as a Transformer gives it"
        return "OpenNMT-py 3 CopyGenerator"

    def _adapt(self, class_names: Collection[str]) -> None:
        has_transformer = any(name in class_names for name in ("TransformerDecoder", "TransformerLMDecoder"))
        if has_transformer and "InputFeedRNNDecoder" not in class_names:
            self.batch_first_attention = True

    def _by_slot(self, attn: Tensor, src_map: Tensor) -> Tensor:
        batch = len(src_map)
        if self.batch_first_attention:
            by_article = attn.unflatten(0, (batch, -1))
        else:
            by_article = attn.unflatten(0, (-1, batch)).transpose(0, 1)
        return torch.bmm(by_article, src_map).flatten(0, 1)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        yield torch.randn(6, self.linear.in_features), torch.rand(6, 5), torch.rand(2, 5, 4)


class BatchFirstCopyGenerator3(CopyGenerator3):
    """For a fork that has mended the order itself."""

    batch_first_attention = True


class CopyGeneratorLoss(FastForm):
    replaces = "CopyGeneratorLoss"
    description = "OpenNMT-py CopyGeneratorLoss"
    vocab_size: int
    force_copy: bool
    unk_index: int
    ignore_index: int
    eps: float

    def forward(self, scores: Tensor, align: Tensor, target: Tensor) -> Tensor:
        generated, copied = scores.gather(1, torch.stack([target, align + self.vocab_size], 1)).unbind(1)
        return self._nll(generated, copied, align, target)

    def fused(
        self,
        generator: nn.Module,
        hidden: Tensor,
        attn: Tensor,
        src_map: Tensor,
        align: Tensor,
        target: Tensor,
    ) -> Tensor:
        """`self(generator(hidden, attn, src_map), align, target)`, without the dense scores.

        Args:
            generator: The model's patched `CopyGenerator`.
            hidden: [rows, H], the decoder's outputs, flattened as for the generator.
            attn: [rows, S], the copy attention, flattened as for the generator.
            src_map: One-hot slots of the source's words: [S, B, C] in version 2, [B, S, C] in version 3.
            align: int64 [rows], each target's slot.
            target: int64 [rows].

        Returns:
            [rows], each target's negative log-likelihood, and zero on padding.

        Example:
            >>> loss = criterion.fused(model.generator, hidden, attn, src_map, align, target).sum()
        """
        if not isinstance(generator, CopyGenerator):
            raise TypeError("generator must be a CopyGenerator that fastdims.patch has swapped")
        copy_logit = generator.linear_copy(hidden)
        slots = generator._by_slot(attn * copy_logit.sigmoid(), src_map)
        copied = slots.gather(1, align[:, None]).squeeze(1)
        # With no attention, the op gives the generated part alone. Each row is an article of one word.
        word = target[:, None]
        generated_nll = pointer_generator_loss(
            hidden=hidden[:, None],
            weight=generator.linear.weight,
            bias=generator._bias_without_pad(),
            gate_logit=-copy_logit,
            attention=attn.new_zeros(len(word), 1, 1),
            source_ids=word,
            target=word,
            ignore_index=self.ignore_index,
            reduction="none",
        )
        return self._nll(generated_nll.squeeze(1).neg().exp(), copied, align, target)

    def _nll(self, generated: Tensor, copied: Tensor, align: Tensor, target: Tensor) -> Tensor:
        in_source = align != self.unk_index
        copy_only = in_source if self.force_copy else in_source & (target == self.unk_index)
        probability = generated.where(~copy_only, 0) + copied.where(in_source, 0) + self.eps
        return -probability.log().where(target != self.ignore_index, 0)

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        words = torch.tensor([self.unk_index, max(self.ignore_index, 0), self.vocab_size - 1])
        align, target = torch.cartesian_prod(torch.tensor([self.unk_index, self.unk_index + 1]), words).T
        yield torch.rand(6, self.vocab_size + self.unk_index + 2) + 0.1, align, target


FORMS = (
    GlobalAttention2,
    GlobalAttention3,
    StackedLSTM,
    InputFeedRNNDecoder,
    CopyGenerator2,
    CopyGenerator3,
    BatchFirstCopyGenerator3,
    CopyGeneratorLoss,
)
