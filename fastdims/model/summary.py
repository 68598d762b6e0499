"""The summary generator (eq. 11-18), with the pointer of See et al. (2017)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.model.batch import Batch
from fastdims.model.config import BOS, EOS, PAD, UNK, DIMSConfig
from fastdims.model.encoding import Encoding
from fastdims.nn import PointerGenerator
from fastdims.nn.beam_search import Beams, Hypotheses, Progress, search_stages
from fastdims.nn.linear import Linear
from fastdims.ops import coverage_loss, pointer_generator_topk
from fastdims.ops.decoder import AttentionWeights, DecoderStepper, Memory, StepWeights, attention_decoder
from fastdims.ops.decoder.readout import ReadoutWeights, read_out
from fastdims.ops.decoder.search_native import native_search
from fastdims.ops.dispatch import runs_natively
from fastdims.ops.masks import length_mask
from fastdims.settings import SearchSettings


class SummaryDecoder(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config = config
        self.edits = config.sees_video and config.global_attention
        size, state_size = config.hidden_size, 3 * config.hidden_size
        self.bridge = nn.Linear(2 * size, size)
        self.inputs = Linear(config.embedding_size, 4 * size)
        self.recurrent = nn.Linear(state_size, 4 * size, bias=False)
        self.keys = Linear(2 * size, size, bias=False)
        self.query = nn.Linear(size, size + self.edits)  # the extra row is the editing gate's F_d
        self.score = nn.Parameter(torch.randn(size) * size**-0.5)
        self.coverage = nn.Parameter(torch.zeros(size)) if config.coverage_weight else None
        self.readout = nn.Linear(state_size, size)
        self.gate = nn.Linear(state_size + config.embedding_size, 1)
        self.generator = PointerGenerator(size, config.vocab_size)
        # Ids go by frequency, so Zipf's law is a fair start; the readout would saturate to learn it.
        self.generator.bias = nn.Parameter(-torch.arange(10, config.vocab_size + 10).log())

    def loss(self, encoding: Encoding, batch: Batch) -> Tensor:
        assert batch.target is not None
        hidden, gate_logit, attention = self._teach(encoding, batch)
        loss = self.generator.loss(  # eq. 18
            hidden,
            gate_logit,
            attention,
            batch.source,
            batch.target,
            ignore_index=PAD,
            reduction="sum",  # which lets the CPU kernels compute each logit once
            label_smoothing=self.config.label_smoothing,
        )
        if self.coverage is not None:
            loss = loss.add(coverage_loss(attention).sum(), alpha=self.config.coverage_weight)
        return loss

    def copied_share(self, encoding: Encoding, batch: Batch) -> Tensor:
        assert batch.target is not None
        hidden, gate_logit, attention = self._teach(encoding, batch)
        loss = self.generator.loss(
            hidden, gate_logit, attention, batch.source, batch.target, reduction="none"
        )
        mass = (attention * (batch.source[:, None] == batch.target[..., None])).sum(2)
        return (F.logsigmoid(-gate_logit) + mass.log() + loss).exp().clamp(max=1)

    def search(
        self, encoding: Encoding, batch: Batch, embedding: Tensor, settings: SearchSettings
    ) -> Iterator[Progress]:
        initial, memory, attention = self.start(encoding, batch)
        weights, sigmoid = self.step_weights(embedding), self.config.output_activation == "sigmoid"
        rules: dict[str, Any] = {
            "bos": BOS,
            "eos": EOS,
            "pad": PAD,
            "never": (PAD, UNK, BOS),
            "repeatable": _doubled_words(batch) if settings.no_repeat_ngram else None,
        }
        if runs_natively(initial):
            words, scores = native_search(
                initial,
                memory,
                attention,
                weights,
                settings,
                vocabulary_weight=self.generator.weight,
                vocabulary_bias=self.generator.bias,
                source_ids=batch.source,
                unknown=UNK,
                sigmoid_readout=sigmoid,
                **rules,
            )
            return iter([Progress(Hypotheses(words, scores), done=torch.ones(len(words), dtype=torch.bool))])

        stepper = DecoderStepper(
            initial, settings.beams, memory, attention, weights, unknown=UNK, sigmoid_readout=sigmoid
        )
        sorted_source = batch.source.sort(stable=True)

        def step(beams: Beams) -> tuple[Tensor, Tensor]:
            now = stepper(beams.words, beams.parents)
            return pointer_generator_topk(
                hidden=now.hidden,
                weight=self.generator.weight,
                bias=self.generator.bias,
                gate_logit=now.gate_logit,
                attention=now.attention,
                source_ids=batch.source,
                k=beams.k,
                banned=beams.banned,
                sorted_source=sorted_source,
            )

        present = batch.source_length > 0
        return search_stages(step, len(present), settings, device=present.device, present=present, **rules)

    def step_weights(self, embedding: Tensor) -> StepWeights:
        return StepWeights(
            embedding=embedding,
            inputs=self.inputs.weight,
            inputs_bias=self.inputs.bias,
            recurrent=self.recurrent.weight,
            readout=self.readout.weight,
            readout_bias=self.readout.bias,
            gate=self.gate.weight,
            gate_bias=self.gate.bias,
        )

    def start(self, encoding: Encoding, batch: Batch) -> tuple[Tensor, Memory, AttentionWeights]:
        """The article gives d_0, through a bridge to the decoder's width, and is itself the first context."""
        initial = torch.cat([self.bridge(encoding.article).tanh(), encoding.article], 1)
        values, aware = encoding.words[:, None], encoding.video_aware_words
        if self.edits:
            values = torch.stack(
                [encoding.words, torch.zeros_like(encoding.words) if aware is None else aware], 1
            )
        weights = AttentionWeights(self.query.weight, self.query.bias, self.score, self.coverage)
        return initial, Memory(values, self.keys(values, batch.source_length), batch.source_length), weights

    def _teach(self, encoding: Encoding, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The pointer's inputs at every step, with the true previous words fed in."""
        assert batch.target is not None and encoding.previous is not None
        initial, memory, weights = self.start(encoding, batch)
        lengths = batch.target.sign().sum(1)  # PAD is 0
        inputs = self.inputs(encoding.previous, lengths)
        # eq. 11-15
        states, attention = attention_decoder(
            inputs, lengths, initial, self.recurrent.weight, memory, weights
        )
        hidden, gate_logit = read_out(  # eq. 16
            states,
            encoding.previous,
            ReadoutWeights(self.readout.weight, self.readout.bias, self.gate.weight, self.gate.bias),
            sigmoid=self.config.output_activation == "sigmoid",
            dropout=self.config.dropout if self.training else 0.0,
            lengths=lengths,
        )
        return hidden, gate_logit, attention


def _doubled_words(batch: Batch) -> Tensor:
    """[B, S]: the words that an article has twice in a row, as in "Sirhan Sirhan", and -1 for the others."""
    doubled = batch.source == F.pad(batch.source[:, :-1], (1, 0), value=-1)
    return batch.source.where(doubled & length_mask(batch.source_length, doubled.shape[1]), -1)
