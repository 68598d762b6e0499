"""A summariser from each repository's modules, with the dense loss or with a loop of the user's own."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bench.drop_in.batches import PAD, Articles


class PointerSummarizer(nn.Module):
    def __init__(self, repository: Any):
        super().__init__()
        self.encoder, self.reduce_state = repository.Encoder(), repository.ReduceState()
        self.decoder = repository.Decoder()
        self.decoder.embedding.weight = self.encoder.embedding.weight

    def forward(self, batch: Articles, fused: bool = False) -> Tensor:
        outputs, features, last = self.encoder(batch.known(batch.source), batch.lengths)
        state, context = self.reduce_state(last), torch.zeros_like(outputs[:, 0])
        mask, real = (batch.source != PAD).to(outputs.dtype), batch.target != PAD
        coverage = torch.zeros_like(mask) if hasattr(self.decoder.attention_network, "W_c") else None
        inputs, memory = batch.known(batch.target).roll(1, 1), (outputs, features, mask)
        if fused:
            losses = sum(
                self.decoder.losses(
                    inputs, state, *memory, context, batch.source, coverage, batch.target, real
                )
            )
            return (losses.sum(1) / real.sum(1)).mean()

        slots, steps = mask.new_zeros(len(mask), mask.shape[1] // 20 + 1), []
        for step, (word, target) in enumerate(zip(inputs.T, batch.target.T, strict=True)):
            words, state, context, attention, _, updated = self.decoder(
                word, state, *memory, context, slots, batch.source, coverage, step
            )
            loss = -(words.gather(1, target[:, None]).squeeze(1) + 1e-12).log()
            steps.append(loss if coverage is None else loss + attention.minimum(coverage).sum(1))
            coverage = updated
        return ((torch.stack(steps, 1) * real).sum(1) / real.sum(1)).mean()


class OpenNMT(nn.Module):
    """A BiLSTM, and an input-feeding decoder (their default) that copies with its mlp attention."""

    def __init__(self, repository: Any, vocabulary: int, embedding: int, size: int, force_copy: bool = False):
        super().__init__()
        self.time_first = repository.major == 2
        self.embedding = nn.Embedding(vocabulary, embedding)
        self.encoder = nn.LSTM(embedding, size // 2, bidirectional=True, batch_first=True)
        self.cell = nn.LSTMCell(embedding + size, size)
        self.attn = repository.GlobalAttention(size, attn_type="mlp")
        self.generator = repository.CopyGenerator(size, vocabulary, PAD)
        self.criterion = repository.CopyGeneratorLoss(vocabulary, force_copy, ignore_index=PAD)

    def forward(self, batch: Articles, fused: bool = False) -> Tensor:
        memory, last = self.encoder(self.embedding(batch.known(batch.source)))
        memory, state = memory.contiguous(), tuple(torch.cat(both.unbind(), 1) for both in last)
        lengths, target = (batch.source != PAD).sum(1), batch.known(batch.target)
        output, steps = torch.zeros_like(state[0]), []
        with self.attn.reusing_keys() if fused else nullcontext():
            for word in self.embedding(target.roll(1, 1)).unbind(1):
                state = self.cell(torch.cat([word, output], 1), state)
                output, attention = self.attn(state[0], memory[:], lengths)
                steps.append((output, attention))

        hidden, attention = (torch.stack(parts, 1) for parts in zip(*steps, strict=True))
        attention = attention.transpose(0, 1)  # their input-feeding decoder stacks it so in both versions
        src_map, align = source_vocabulary(batch, memory.dtype)
        if self.time_first:
            src_map, hidden, align, target = (
                part.transpose(0, 1) for part in (src_map, hidden, align, target)
            )
        hidden, attention, align, target = (part.flatten(0, 1) for part in (hidden, attention, align, target))
        if fused:
            return self.criterion.fused(self.generator, hidden, attention, src_map, align, target).sum()
        return self.criterion(self.generator(hidden, attention, src_map), align, target).sum()


def source_vocabulary(batch: Articles, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One-hot slots [B, S, C], and each target's slot [B, T]. A word's slot is 1 + its first position."""

    def slots(words: Tensor) -> Tensor:
        found, position = (words[:, :, None] == batch.source[:, None]).max(2)
        return (position + 1) * found

    every_slot = torch.arange(batch.source.shape[1] + 1, device=batch.source.device)
    return (slots(batch.source)[..., None] == every_slot).to(dtype), slots(batch.target)
