"""A stand-in for pointer_summarizer's `train.py`, with the global names that it has. See `stand_ins`."""

from types import SimpleNamespace

import torch

from tests.nn.patching import stand_ins

config = SimpleNamespace(is_coverage=False, cov_loss_wt=1.0, eps=1e-12, max_dec_steps=100, max_grad_norm=2.0)
use_cuda = False


class Model:
    def __init__(self):
        sizes = {"vocab_size": 40, "emb_dim": 6, "hidden_dim": 10}
        parts = stand_ins.pointer_summarizer(None, **sizes, is_coverage=config.is_coverage)
        self.encoder, self.decoder, self.reduce_state = parts.Encoder(), parts.Decoder(), parts.ReduceState()
        self.decoder.embedding.weight = self.encoder.embedding.weight


def get_input_from_batch(batch, use_cuda):
    source, mask, ids = map(
        torch.tensor, (batch.enc_batch, batch.enc_padding_mask, batch.enc_batch_extend_vocab)
    )
    slots, context = torch.zeros(len(source), batch.max_art_oovs), torch.zeros(len(source), 20)
    return (
        source,
        mask,
        batch.enc_lens,
        ids,
        slots,
        context,
        torch.zeros_like(mask) if config.is_coverage else None,
    )


def get_output_from_batch(batch, use_cuda):
    words, mask, target = map(torch.tensor, (batch.dec_batch, batch.dec_padding_mask, batch.target_batch))
    return words, mask, batch.dec_lens.max(), torch.tensor(batch.dec_lens), target


class Train:
    def setup_train(self):
        self.model = Model()
        self.optimizer = torch.optim.Adagrad(
            torch.nn.ModuleDict(vars(self.model)).parameters(), lr=0.15, initial_accumulator_value=0.1
        )

    def train_one_batch(self, batch):
        source, source_mask, lengths, ids, slots, context, coverage = get_input_from_batch(batch, use_cuda)
        words, mask, longest, counts, target = get_output_from_batch(batch, use_cuda)
        memory, keys, last = self.model.encoder(source, lengths)
        state, total = self.model.reduce_state(last), 0
        for step in range(min(longest, config.max_dec_steps)):
            probabilities, state, context, attention, _, updated = self.model.decoder(
                words[:, step], state, memory, keys, source_mask, context, slots, ids, coverage, step
            )
            losses = -(probabilities[range(len(target)), target[:, step]] + config.eps).log()
            if config.is_coverage:
                losses = losses + config.cov_loss_wt * attention.minimum(coverage).sum(1)
            total, coverage = total + losses * mask[:, step], updated
        loss = (total / counts).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.clip()
        self.optimizer.step()
        return loss.item()

    def clip(self):
        self.norm, *_ = [
            torch.nn.utils.clip_grad_norm_(part.parameters(), config.max_grad_norm)
            for part in vars(self.model).values()
        ]
