"""atulkum/pointer_summarizer, a PyTorch version of See et al. 2017."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fastdims.nn.patching.fast_form import FastForm
from fastdims.nn.patching.packed_lstm import lstm_weights
from fastdims.ops import additive_attention, bilstm, pointer_generator_loss

State = tuple[Tensor, Tensor]
"""An LSTM's hidden and cell states."""

_IGNORED = -100


class _Memory(NamedTuple):
    """The encoder's side of the attention, in the order of their arguments."""

    outputs: Tensor
    keys: Tensor
    mask: Tensor


class _Step(NamedTuple):
    """What the output layers read of a decoder step: each is [B, size], or [B, T, size] for all steps."""

    lstm_input: Tensor
    hidden: Tensor
    cell: Tensor
    context: Tensor
    attention: Tensor


def _trial_memory(size: int) -> _Memory:
    mask = torch.arange(5) < torch.tensor([[5], [3]])
    return _Memory(outputs=torch.randn(2, 5, size), keys=torch.randn(10, size), mask=mask)


class Encoder(FastForm):
    replaces = "Encoder"
    description = "pointer_summarizer Encoder"
    required_layers: ClassVar = {"embedding": nn.Embedding, "lstm": nn.LSTM, "W_h": nn.Linear}
    embedding: nn.Embedding
    lstm: nn.LSTM
    W_h: nn.Linear

    def forward(self, input: Tensor, seq_lens: Any) -> tuple[Tensor, Tensor, State]:
        lengths = torch.as_tensor(seq_lens, dtype=torch.int64)
        words = self.embedding(input[:, : int(lengths.max())])
        weights = lstm_weights(self.lstm)
        outputs, hidden, cell = bilstm(words, lengths.to(words.device), weights)
        outputs = outputs.contiguous()
        return outputs, self.W_h(outputs.flatten(0, 1)), (hidden.transpose(0, 1), cell.transpose(0, 1))

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        yield torch.randint(self.embedding.num_embeddings, (2, 6)), [5, 3]


class Attention(FastForm):
    replaces = "Attention"
    description = "pointer_summarizer Attention"
    required_layers: ClassVar = dict.fromkeys(("decode_proj", "v"), nn.Linear)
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
        has_coverage = hasattr(self, "W_c")
        context, attention = additive_attention(
            query=self.decode_proj(s_t_hat).unsqueeze(1),
            keys=encoder_feature.view(batch, source, -1),
            vector=self.v.weight.flatten(),
            values=encoder_outputs,
            mask=enc_padding_mask.bool(),
            coverage=coverage.view(batch, 1, source) if has_coverage else None,
            coverage_weight=self.W_c.weight.flatten() if has_coverage else None,
        )
        attention = attention.squeeze(1)
        if has_coverage:
            coverage = coverage.view_as(attention) + attention
        return context.squeeze(1), attention, coverage

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size = self.v.in_features
        yield torch.randn(2, size), *_trial_memory(size), torch.rand(2, 5)


class Decoder(FastForm):
    replaces = "Decoder"
    description = "pointer_summarizer Decoder"
    required_layers: ClassVar = {"embedding": nn.Embedding, "lstm": nn.LSTM} | dict.fromkeys(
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
        self,
        y_t_1: Tensor,
        s_t_1: State,
        encoder_outputs: Tensor,
        encoder_feature: Tensor,
        enc_padding_mask: Tensor,
        c_t_1: Tensor,
        extra_zeros: Tensor | None,
        enc_batch_extend_vocab: Tensor,
        coverage: Any,
        step: int,
    ) -> tuple[Any, ...]:
        memory = _Memory(encoder_outputs, encoder_feature, enc_padding_mask)
        hidden, cell = (state.squeeze(0) for state in s_t_1)
        result, coverage = self._step(self.embedding(y_t_1), (hidden, cell), c_t_1, memory, coverage, step)
        features, gate_logit = self._read_out(result)
        p_gen = gate_logit.sigmoid()
        words = self.out2(features).softmax(1) * p_gen
        if extra_zeros is not None:
            words = torch.cat([words, extra_zeros], 1)
        words.scatter_add_(1, enc_batch_extend_vocab, ((1 - p_gen) * result.attention).to(words.dtype))
        state = (result.hidden[None], result.cell[None])
        return words, state, result.context, result.attention, p_gen, coverage

    def losses(
        self,
        dec_batch: Tensor,
        s_t_1: State,
        encoder_outputs: Tensor,
        encoder_feature: Tensor,
        enc_padding_mask: Tensor,
        c_t_1: Tensor,
        enc_batch_extend_vocab: Tensor,
        coverage: Any,
        target_batch: Tensor,
        dec_padding_mask: Tensor,
        eps: float = 1e-12,
    ) -> tuple[Tensor, Tensor]:
        """The whole teacher-forced loop. The arguments are named as in their `train_one_batch`.

        Args:
            dec_batch: int64 [B, T], the decoder's inputs.
            s_t_1: The first hidden and cell states, each [1, B, H].
            encoder_outputs: [B, S, 2H].
            encoder_feature: [B * S, 2H], the attention's keys.
            enc_padding_mask: [B, S], zero on padding.
            c_t_1: [B, 2H], the first context.
            enc_batch_extend_vocab: int64 [B, S], the source's ids in the extended vocabulary.
            coverage: [B, S], or None for a model without it.
            target_batch: int64 [B, T], in the extended vocabulary.
            dec_padding_mask: [B, T], zero on padding.
            eps: Added to each probability.

        Returns:
            `-log(P(target) + eps)` and the coverage loss, both [B, T] and zero on padding.

        Example:
            >>> word_losses, coverage_losses = model.decoder.losses(
            ...     dec_batch, s_t_1, encoder_outputs, encoder_feature, enc_padding_mask, c_t_1,
            ...     enc_batch_extend_vocab, coverage, target_batch, dec_padding_mask,
            ... )
        """
        memory = _Memory(encoder_outputs, encoder_feature, enc_padding_mask)
        hidden, cell = (state.squeeze(0) for state in s_t_1)
        context, results, coverages = c_t_1, [], []
        for step, word in enumerate(self.embedding(dec_batch).unbind(1)):
            coverages.append(coverage)
            result, coverage = self._step(word, (hidden, cell), context, memory, coverage, step)
            hidden, cell, context = result.hidden, result.cell, result.context
            results.append(result)
        steps = _Step._make(torch.stack(field, 1) for field in zip(*results, strict=True))
        features, gate_logit = self._read_out(steps)

        real = dec_padding_mask.bool()
        nll = pointer_generator_loss(
            hidden=features,
            weight=self.out2.weight,
            bias=self.out2.bias,
            gate_logit=gate_logit.squeeze(2),
            attention=steps.attention,
            source_ids=enc_batch_extend_vocab,
            target=target_batch.where(real, _IGNORED),
            ignore_index=_IGNORED,
            reduction="none",
        )
        if eps:
            nll = -torch.logaddexp(-nll, nll.new_full((), math.log(eps)))
        if coverage is None:
            return nll * real, torch.zeros_like(nll)
        return nll * real, steps.attention.minimum(torch.stack(coverages, 1)).sum(2) * real

    def _step(
        self, word: Tensor, state: State, context: Tensor, memory: _Memory, coverage: Any, step: int
    ) -> tuple[_Step, Any]:
        # In evaluation, the first step's coverage comes from the state before that step.
        primed = step == 0 and not self.training
        if primed:
            _, _, coverage = self.attention_network(torch.cat(state, 1), *memory, coverage)
        lstm_input = self.x_context(torch.cat([context, word], 1))
        hidden, cell = torch.lstm_cell(lstm_input, state, *lstm_weights(self.lstm))
        context, attention, updated = self.attention_network(torch.cat([hidden, cell], 1), *memory, coverage)
        return _Step(lstm_input, hidden, cell, context, attention), coverage if primed else updated

    def _read_out(self, step: _Step) -> tuple[Tensor, Tensor]:
        """The input of the vocabulary's layer, and the logit of generating."""
        features = self.out1(torch.cat([step.hidden, step.context], -1))
        gate_logit = self.p_gen_linear(torch.cat([step.context, step.hidden, step.cell, step.lstm_input], -1))
        return features, gate_logit

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        size, vocab_size = self.lstm.hidden_size, self.out2.out_features
        # Each source repeats a word: one of the vocabulary, and then one outside it.
        for step, repeated, extra_zeros in ((0, 0, None), (1, vocab_size, torch.zeros(2, 1))):
            word = torch.randint(self.embedding.num_embeddings, (2,))
            state = (torch.randn(1, 2, size), torch.randn(1, 2, size))
            context, coverage = torch.randn(2, 2 * size), torch.rand(2, 5)
            source = torch.randint(vocab_size, (2, 5))
            source[0, :2] = repeated
            yield word, state, *_trial_memory(2 * size), context, extra_zeros, source, coverage, step


FORMS = (Encoder, Attention, Decoder)
