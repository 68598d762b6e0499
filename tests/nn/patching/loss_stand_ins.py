"""Dense stand-ins for the objects that compute OpenNMT-py's loss. See `stand_ins`."""

from types import SimpleNamespace

import torch
from torch import nn


class DenseLoss(nn.Module):
    lambda_coverage, tgt_shift_index = 0.0, 1

    def __init__(self, criterion, generator):
        super().__init__()
        self.criterion, self.generator, self.padding_idx = criterion, generator, criterion.ignore_index

    def merged(self, scores, sources, words):
        """Each slot's score is moved to its word, where the vocabulary has it. Rows count as time first."""
        scores, size = scores.detach().clone(), len(words)
        for index, row in enumerate(scores):
            for slot, word in enumerate(sources[index % len(sources)].itos):
                if slot and words[word]:
                    row[words[word]] += row[size + slot]
                    row[size + slot] = 0
        return scores

    def extended(self, target, align):
        return torch.where((target == 0) & (align != 0), align + self.criterion.vocab_size, target)

    def counts(self, scores, target):
        real = target != self.padding_idx
        return {"n_words": int(real.sum()), "n_correct": int((scores.argmax(1) == target)[real].sum())}


class CommonCopyGeneratorLossCompute(DenseLoss):
    def __init__(self, criterion, generator, tgt_vocab, normalize_by_length):
        super().__init__(criterion, generator)
        self.tgt_vocab, self.normalize_by_length = tgt_vocab, normalize_by_length

    def forward(self, batch, output, attns):
        shard = (batch.tgt[1:, :, 0], attns["copy"], batch.alignment[1:], attns["std"], attns["coverage"])
        return self._compute_loss(batch, output, *shard)

    def _compute_loss(self, batch, output, target, copy_attn, align, std_attn=None, coverage_attn=None):
        target, align = target.flatten(), align.flatten()
        scores = self.generator(output.flatten(0, 1), copy_attn.flatten(0, 1), batch.src_map)
        losses = self.criterion(scores, align, target) + self._compute_coverage_loss(std_attn, coverage_attn)
        merged = self.merged(scores, batch.src_ex_vocab, self.tgt_vocab)
        statistics = self._stats(losses.sum(), merged, self.extended(target, align))
        lengths = (batch.tgt[..., 0] != self.padding_idx).sum(0) if self.normalize_by_length else 1
        return (losses.view(-1, batch.batch_size) / lengths).sum(), statistics

    def _compute_coverage_loss(self, std_attn, coverage_attn):
        return self.lambda_coverage * std_attn.minimum(coverage_attn).sum()

    def _stats(self, loss, scores, target):
        return SimpleNamespace(loss=loss.item(), **self.counts(scores, target))


class LossCompute(DenseLoss):
    def __init__(self, criterion, generator, copy_attn, vocab):
        super().__init__(criterion, generator)
        self.copy_attn, self.vocab = copy_attn, vocab

    def forward(self, batch, output, attns, trunc_start=0, trunc_size=None):
        target, align = batch["tgt"][:, 1:].flatten(), batch["alignment"][:, 1:].flatten()
        scores = self.generator(output.flatten(0, 1), attns["copy"].flatten(0, 1), batch["src_map"])
        loss = self.criterion(scores, align, target).sum()
        if self.lambda_coverage:
            loss = loss + self._compute_coverage_loss(attns["std"], attns["coverage"], target)
        merged = self.merged(scores, batch["src_ex_vocab"], self.vocab)
        return loss, self._stats(len(output), loss.item(), merged, self.extended(target, align))

    def _compute_coverage_loss(self, std_attn, cov_attn, tgt):
        before = nn.functional.pad(cov_attn[:-1], (0, 0, 0, 0, 1, 0))
        return std_attn.minimum(before).sum(2).flatten()[tgt != self.padding_idx].sum()

    def _stats(self, bsz, loss, scores, target):
        return SimpleNamespace(loss=loss, n_sents=bsz, **self.counts(scores, target))
