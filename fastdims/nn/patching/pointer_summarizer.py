"""atulkum/pointer_summarizer, a PyTorch version of See et al. 2017."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastdims.nn.patching.fast_form import FastForm, with_epsilon
from fastdims.ops.additive_attention import additive_attention
from fastdims.ops.bilstm import bilstm
from fastdims.ops.pointer_loss import pointer_generator_loss

State = tuple[Tensor, Tensor]


def _trial_memory(size: int) -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(2, 5, size), torch.randn(10, size), torch.arange(5) < torch.tensor([[5], [3]])


class Encoder(FastForm):
    replaces = "Encoder"
    description = "pointer_summarizer Encoder"
    layers: ClassVar = {"embedding": nn.Embedding, "lstm": nn.LSTM, "W_h": nn.Linear}
    embedding: nn.Embedding
    lstm: nn.LSTM
    W_h: nn.Linear

    def forward(self, input: Tensor, seq_lens: Any) -> tuple[Tensor, Tensor, State]:
        lengths = torch.as_tensor(seq_lens, dtype=torch.int64)
        words = self.embedding(input[:, : int(lengths.max())])
        outputs, hidden, cell = bilstm(words, lengths.to(words.device), list(self.lstm.parameters()))
        outputs = outputs.contiguous()
        return outputs, self.W_h(outputs.flatten(0, 1)), (hidden.transpose(0, 1), cell.transpose(0, 1))

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        yield torch.randint(self.embedding.num_embeddings, (2, 6)), [5, 3]


class Attention(FastForm):
    replaces = "Attention"
    description = "pointer_summarizer Attention"
    layers: ClassVar = dict.fromkeys(("decode_proj", "v"), nn.Linear)
    decode_proj: nn.Linear
    v: nn.Linear
    W_c: nn.Linear
    """Exists only with coverage."""

    def forward(
        self,
        s_t_hat: Tensor,
        encoder_outputs: Tensor,
        encoder_feature: Tensor,
        enc_padding_mask: Tensor,
        coverage: Any,
    ) -> tuple[Tensor, Tensor, Any]:
        batch, source, _ = encoder_outputs.shape
        covers = hasattr(self, "W_c")
        context, attention = additive_attention(
            self.decode_proj(s_t_hat).unsqueeze(1),
            encoder_feature.view(batch, source, -1),
            self.v.weight.flatten(),
            encoder_outputs,
            enc_padding_mask.bool(),
            *((coverage.view(batch, 1, source), self.W_c.weight.flatten()) if covers else ()),
        )
        attention = attention.squeeze(1)
        return context.squeeze(1), attention, coverage.view_as(attention) + attention if covers else coverage

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size = self.v.in_features
        yield torch.randn(2, size), *_trial_memory(size), torch.rand(2, 5)


class Decoder(FastForm):
    replaces = "Decoder"
    description = "pointer_summarizer Decoder; its `losses` method needs no dense distribution"
    layers: ClassVar = {"embedding": nn.Embedding, "lstm": nn.LSTM} | dict.fromkeys(
        ("x_context", "p_gen_linear", "out1", "out2"), nn.Linear
    )
    attention_network: nn.Module
    embedding: nn.Embedding
    lstm: nn.LSTM
    x_context: nn.Linear
    p_gen_linear: nn.Linear
    out1: nn.Linear
    out2: nn.Linear

    def forward(
        self, y_t_1: Tensor, s_t_1: State, encoder_outputs: Tensor, encoder_feature: Tensor,
        enc_padding_mask: Tensor, c_t_1: Tensor, extra_zeros: Tensor | None, enc_batch_extend_vocab: Tensor,
        coverage: Any, step: int,
    ) -> tuple[Any, ...]:  # fmt: skip
        memory = (encoder_outputs, encoder_feature, enc_padding_mask)
        state = (s_t_1[0].squeeze(0), s_t_1[1].squeeze(0))
        x, state, context, attention, coverage = self._step(
            self.embedding(y_t_1), state, c_t_1, memory, coverage, step
        )
        hidden, gate_logit = self._read_out(x, *state, context)
        p_gen = gate_logit.sigmoid()
        words = self.out2(hidden).softmax(1) * p_gen
        words = words if extra_zeros is None else torch.cat([words, extra_zeros], 1)
        words = words.scatter_add_(1, enc_batch_extend_vocab, ((1 - p_gen) * attention).to(words.dtype))
        return words, (state[0][None], state[1][None]), context, attention, p_gen, coverage

    def losses(
        self, dec_batch: Tensor, s_t_1: State, encoder_outputs: Tensor, encoder_feature: Tensor,
        enc_padding_mask: Tensor, c_t_1: Tensor, enc_batch_extend_vocab: Tensor, coverage: Any,
        target_batch: Tensor, dec_padding_mask: Tensor, eps: float = 1e-12,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The whole teacher-forced loop: `-log(P(target) + eps)` and the coverage loss.

        Both are [B, T] and zero on padding. The second is all zero if `coverage` is None.
        """
        memory = (encoder_outputs, encoder_feature, enc_padding_mask)
        state, context, steps, coverages = (s_t_1[0].squeeze(0), s_t_1[1].squeeze(0)), c_t_1, [], []
        for step, word in enumerate(self.embedding(dec_batch).unbind(1)):
            coverages.append(coverage)
            x, state, context, attention, coverage = self._step(word, state, context, memory, coverage, step)
            steps.append((x, *state, context, attention))
        *inputs, attention = (torch.stack(parts, 1) for parts in zip(*steps, strict=True))
        hidden, gate_logit = self._read_out(*inputs)

        real = dec_padding_mask.bool()
        loss = pointer_generator_loss(
            hidden, self.out2.weight, self.out2.bias, gate_logit.squeeze(2), attention,
            enc_batch_extend_vocab, target_batch.where(real, -100), reduction="none",
        )  # fmt: skip
        overlap = (
            torch.zeros_like(loss)
            if coverage is None
            else attention.minimum(torch.stack(coverages, 1)).sum(2)
        )
        return with_epsilon(loss, eps) * real, overlap * real

    def _step(
        self, word: Tensor, state: Any, context: Tensor, memory: tuple[Tensor, ...], coverage: Any, step: int
    ) -> tuple[Tensor, State, Tensor, Tensor, Any]:
        # In evaluation, the first step's coverage comes from the state before that step.
        primed = step == 0 and not self.training
        if primed:
            coverage = self.attention_network(torch.cat(state, 1), *memory, coverage)[2]
        x = self.x_context(torch.cat([context, word], 1))
        state = torch.lstm_cell(x, state, *self.lstm.parameters())
        context, attention, updated = self.attention_network(torch.cat(state, 1), *memory, coverage)
        return x, state, context, attention, coverage if primed else updated

    def _read_out(self, x: Tensor, hidden: Tensor, cell: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.out1(torch.cat([hidden, context], -1)), self.p_gen_linear(
            torch.cat([context, hidden, cell, x], -1)
        )

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size, words = self.lstm.hidden_size, self.out2.out_features
        for step in range(2):
            state, source = (torch.randn(1, 2, size), torch.randn(1, 2, size)), torch.randint(words, (2, 5))
            source[0, :2] = words if step else 0
            inputs = (torch.randint(self.embedding.num_embeddings, (2,)), state, *_trial_memory(2 * size))
            yield (
                *inputs,
                torch.randn(2, 2 * size),
                torch.zeros(2, 1) if step else None,
                source,
                torch.rand(2, 5),
                step,
            )


FORMS = (Encoder, Attention, Decoder)
