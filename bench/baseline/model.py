"""DIMS written straight from the paper's equations. Loads the state dict of `fastdims.DIMS`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.baseline.attention import CoAttention, ConditionalSelfAttention
from bench.baseline.pointer import pointer_generator_loss, probabilities
from bench.baseline.recurrent import BiLSTM, lstm_cell
from fastdims.model.batch import Batch
from fastdims.model.config import BOS, PAD, UNK, DIMSConfig


class Article(NamedTuple):
    words: Tensor
    video_aware_words: Tensor | None
    keys: Tensor | None  # where no editing gate changes them from step to step
    mask: Tensor


class State(NamedTuple):
    hidden: Tensor
    cell: Tensor
    context: Tensor
    coverage: Tensor


class Decoder(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.edits = config.sees_video and config.global_attention
        self.bridge = nn.Linear(2 * size, size)
        self.inputs = nn.Linear(config.embedding_size, 4 * size)
        self.recurrent = nn.Linear(3 * size, 4 * size, bias=False)
        self.keys = nn.Linear(2 * size, size, bias=False)
        self.query = nn.Linear(size, size + self.edits)
        self.score = nn.Parameter(torch.zeros(size))
        self.coverage = nn.Parameter(torch.zeros(size)) if config.coverage_weight else None
        self.readout = nn.Linear(3 * size, size)
        self.gate = nn.Linear(3 * size + config.embedding_size, 1)
        self.generator = nn.Linear(size, config.vocab_size)

    def article(self, words: Tensor, video_aware_words: Tensor | None, mask: Tensor) -> Article:
        return Article(words, video_aware_words, None if self.edits else self.keys(words), mask)

    def step(self, inputs: Tensor, state: State, article: Article) -> tuple[State, Tensor]:
        size = self.config.hidden_size
        recurrent = self.recurrent(torch.cat([state.hidden, state.context], 1))
        hidden, cell = lstm_cell(inputs, recurrent, state.cell)  # eq. 11
        query = self.query(hidden)[:, None]
        words, keys = article.words, article.keys
        if keys is None:
            editing = query[..., size:].sigmoid().to(words.dtype)  # eq. 12
            words = torch.lerp(article.video_aware_words.to(words.dtype), words, editing)  # eq. 13
            keys = self.keys(words)
        inner = keys + query[..., :size]
        if self.coverage is not None:
            inner = inner + state.coverage[..., None] * self.coverage
        scores = inner.tanh() @ self.score
        attention = scores.masked_fill(~article.mask, torch.finfo(scores.dtype).min).softmax(1)  # eq. 14
        context = (attention[:, None] @ words).squeeze(1)  # eq. 15
        coverage = state.coverage if self.coverage is None else state.coverage + attention
        return State(hidden, cell, context, coverage), attention

    def output(self, states: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        readout = self.readout(F.dropout(states, self.config.dropout, self.training))
        hidden = readout.sigmoid() if self.config.output_activation == "sigmoid" else readout.tanh()  # eq. 16
        return hidden, self.gate(torch.cat([states, embedded], -1)).squeeze(-1)


class Selector(nn.Module):
    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.fusion_gates = nn.Linear(2 * config.hidden_size, 2)
        self.score = nn.Linear(2 * config.hidden_size, 1)
        if config.frame_matching:
            self.wanted = nn.Linear(config.embedding_size, 2 * config.hidden_size)
        if config.pretrained_similarity:
            self.match = Match(config.frame_feature_size)


class Match(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        for name, shape in {"mean": (size,), "covariance": (size, size), "trust": ()}.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, learned: Tensor, batch: Batch) -> Tensor:
        unit = F.normalize(batch.frames, dim=2)
        deviation = torch.einsum("bni,ij,bnj->bn", unit, self.covariance, unit).sqrt()
        excess = batch.similarity - (unit @ self.mean + 2 * deviation)
        return 100 * excess + (1 if self.training else self.trust) * learned


class TextbookDIMS(nn.Module):
    pointer_loss = staticmethod(pointer_generator_loss)

    def __init__(self, config: DIMSConfig, packed: bool = True) -> None:
        super().__init__()
        self.config, width = config, 2 * config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.dropout = nn.Dropout(config.dropout)
        self.text_encoder = BiLSTM(config.embedding_size, config.hidden_size, packed)
        if config.sees_video:
            self.frame_encoder = nn.Linear(config.frame_feature_size, width)
            self.segment_encoder = BiLSTM(width, config.hidden_size, packed)
        if config.sees_video and config.global_attention:
            self.global_attention = CoAttention(width, normalize=config.co_attention)
        if config.chooses_cover and config.conditional_self_attention:
            self.self_attention = ConditionalSelfAttention(
                width, config.attention_heads, config.attention_layers
            )
        if config.chooses_cover:
            self.selector = Selector(config)
        if config.summary:
            self.decoder = Decoder(config)

    def embed(self, ids: Tensor) -> Tensor:
        if self.training and self.config.word_dropout:
            ids = ids.where(torch.rand(ids.shape, device=ids.device) >= self.config.word_dropout, UNK)
        return self.dropout(self.embedding(ids.where(ids < self.config.vocab_size, UNK)))

    def encode(self, batch: Batch) -> tuple[Article | None, State | None, Tensor | None]:
        """What the decoder attends to, its first state, and the frames' logits."""
        config, embedded = self.config, self.embed(batch.source)
        mask = torch.arange(embedded.shape[1], device=embedded.device) < batch.source_length[:, None]
        words, last = self.text_encoder(embedded, batch.source_length)  # eq. 1
        aware_words = logits = None
        if config.sees_video:
            size, count = config.segment_length, batch.frames.shape[1]
            features = F.pad(batch.frames, (0, 0, 0, -count % size))
            frames = self.frame_encoder(self.dropout(features)).relu()  # eq. 3
            present = torch.arange(frames.shape[1], device=frames.device) < batch.frame_count[:, None]
            lengths = present.view(len(frames), -1, size).sum(2)
            by_segment = frames.view(-1, size, frames.shape[2])
            _, segments = self.segment_encoder(by_segment, lengths.view(-1))  # eq. 4
            segments, segment_count = segments.view(*lengths.shape, -1), (lengths > 0).sum(1)
            if config.global_attention:  # eq. 8-10
                aware_words, aware = self.global_attention(
                    words, segments, batch.source_length, segment_count
                )
        if config.chooses_cover:
            conditional = segments
            if config.conditional_self_attention:  # eq. 5-7
                conditional = self.self_attention(segments, last, segment_count)
            first, second = self.selector.fusion_gates(last).sigmoid()[:, None].chunk(2, 2)  # eq. 21-22
            by_segment, rest = first * conditional, 1 - first
            if config.global_attention:
                by_segment, rest = by_segment + second * aware, rest - second
            logits = self.selector.score(by_segment.repeat_interleave(size, 1) + rest * frames)  # eq. 19-20
            if config.frame_matching:
                mean_word = (embedded * mask[..., None]).sum(1) / batch.source_length.clamp(min=1)[:, None]
                logits = (
                    logits
                    + 5 * F.cosine_similarity(frames, self.selector.wanted(mean_word)[:, None], 2)[..., None]
                )
            logits = logits[:, :count, 0]
            if config.pretrained_similarity:
                logits = self.selector.match(logits, batch)
            logits = logits.masked_fill(~present[:, :count], -torch.inf)
        if not config.summary:
            return None, None, logits
        hidden = self.decoder.bridge(last).tanh()
        article = self.decoder.article(words, aware_words, mask)
        return article, State(hidden, torch.zeros_like(hidden), last, torch.zeros_like(words[..., 0])), logits

    def forward(self, batch: Batch) -> Tensor:
        """Eq. 24, summed over the rows."""
        article, state, logits = self.encode(batch)
        summary = self._summary_loss(batch, article, state) if self.config.summary else 0
        return summary + (self._cover_loss(logits, batch.cover) if self.config.chooses_cover else 0)

    def for_beams(self, article: Article, beams: int) -> Article:
        return Article._make(None if part is None else part.repeat_interleave(beams, 0) for part in article)

    def next_words(
        self, hidden: Tensor, gate_logit: Tensor, attention: Tensor, source: Tensor, banned: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of each beam's best k. `source` has a row for each article."""
        logits = self.decoder.generator(hidden).view(len(source), -1, self.config.vocab_size)
        rows, width = logits.shape[:2], self.config.vocab_size + source.shape[1]
        mixture = probabilities(logits, gate_logit.view(rows), attention.unflatten(0, rows), source, width)
        best, ids = mixture.scatter_(2, banned.unflatten(0, rows), 0).topk(k)
        return best.log(), ids

    def _summary_loss(self, batch: Batch, article: Article, state: State) -> Tensor:
        decoder = self.decoder
        embedded = self.embed(F.pad(batch.target[:, :-1], (1, 0), value=BOS))
        steps = []
        for inputs in decoder.inputs(embedded).unbind(1):
            coverage = state.coverage
            state, attention = decoder.step(inputs, state, article)
            steps.append((state.hidden, state.context, attention, coverage))
        hidden, context, attention, coverage = (torch.stack(field, 1) for field in zip(*steps, strict=True))
        hidden, gate_logit = decoder.output(torch.cat([hidden, context], 2), embedded)
        inputs = (
            hidden,
            decoder.generator.weight,
            decoder.generator.bias,
            gate_logit,
            attention,
            batch.source,
        )
        smoothing = self.config.label_smoothing
        loss = self.pointer_loss(
            *inputs, batch.target, ignore_index=PAD, reduction="sum", label_smoothing=smoothing
        )
        if self.config.coverage_weight:
            loss = (
                loss
                + self.config.coverage_weight
                * (attention.minimum(coverage).sum(2) * (batch.target != PAD)).sum()
            )
        return loss

    def _cover_loss(self, logits: Tensor, cover: Tensor) -> Tensor:
        positive, known = cover.clamp(min=0)[:, None], (cover >= 0)[:, None]
        if self.config.cover_loss == "softmax":
            return -(logits.where(known, 0).log_softmax(1).gather(1, positive) * known).sum()
        scores = logits.sigmoid()
        negative = logits.isfinite().scatter(1, positive, False) & known
        return (F.relu(scores - scores.gather(1, positive) + self.config.margin) * negative).sum()  # eq. 23
