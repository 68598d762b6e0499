"""DIMS as a good engineer would speed it up in PyTorch, with no kernels of their own. It is the main rival.

Over the textbook model: oneDNN for large CPU products, one bidirectional LSTM call (fp16 and persistent in
cuDNN), keys projected once, beams that share their article, a sigmoid for the CPU's slow tanh, a loss over
real tokens with no dense mixture, and a two-stage top k.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastdims.nn
from bench.baseline.model import Decoder, State, TextbookDIMS
from bench.baseline.products import linear
from bench.baseline.recurrent import lstm_cell
from fastdims import ops
from fastdims.model.batch import Batch
from fastdims.model.config import DIMSConfig

_GROUP = 64


def pointer_generator_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    real_tokens: int | None = None,
) -> Tensor:
    """`real_tokens` is the count of targets, which a CUDA graph needs from the host."""
    counted = (target != ignore_index).flatten()
    real = (counted.nonzero() if real_tokens is None else counted.nonzero_static(size=real_tokens))[:, 0]
    exact = torch.promote_types(hidden.dtype, torch.float32)
    mass = (attention * (source_ids[:, None] == target[..., None])).sum(2, dtype=exact).flatten()[real]
    words, gate = target.flatten()[real], gate_logit.flatten()[real].to(exact)
    log_softmax = linear(hidden.flatten(0, 1)[real], weight, bias).log_softmax(1, dtype=exact)
    surprise = F.nll_loss(log_softmax, words.clamp(max=len(weight) - 1), reduction="none")
    generated = (F.logsigmoid(gate) - surprise).where(words < len(weight), -1e30)
    loss = -generated.logaddexp(F.logsigmoid(-gate) + mass.clamp(min=1e-30).log())
    if label_smoothing:
        loss = loss.lerp(-log_softmax.mean(1), label_smoothing)
    return loss.mean() if reduction == "mean" else loss.sum()


def pointer_generator_topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
    k: int,
    banned: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The mixture over p, made in place in the softmax, and beside it that of the source-only words."""
    exact, vocabulary = torch.promote_types(hidden.dtype, torch.float32), len(weight)
    odds = linear(hidden, weight, bias).softmax(2, dtype=exact)
    source_only = odds.new_zeros(attention.shape)
    copied, ids = (
        (-gate_logit.to(exact)).exp()[..., None] * attention,
        source_ids[:, None].expand_as(attention),
    )
    odds.scatter_add_(2, ids.clamp(max=vocabulary - 1), copied * (ids < vocabulary))
    source_only.scatter_add_(2, (ids - vocabulary).clamp(min=0), copied * (ids >= vocabulary))
    if banned is not None:
        odds.scatter_add_(
            2, banned.clamp(max=vocabulary - 1), (banned < vocabulary) * odds.new_full((), -1e30)
        )
        source_only.scatter_add_(
            2, (banned - vocabulary).clamp(min=0), (banned >= vocabulary) * odds.new_full((), -1e30)
        )

    # The best k lie in the k groups with the highest maxima, and a maximum is far cheaper than a top k.
    groups = vocabulary // _GROUP
    maxima = odds[..., : groups * _GROUP].unflatten(2, (groups, _GROUP)).amax(3)
    starts = maxima.topk(min(k, groups), sorted=False).indices * _GROUP
    grouped = (starts[..., None] + torch.arange(_GROUP, device=odds.device)).flatten(2)
    others = torch.arange(groups * _GROUP, vocabulary + attention.shape[2], device=odds.device)
    candidates = torch.cat([odds.gather(2, grouped), odds[..., groups * _GROUP :], source_only], 2)
    best, positions = candidates.topk(k)
    ids = torch.cat([grouped, others.expand(*grouped.shape[:2], -1)], 2).gather(2, positions)
    return best.clamp(min=0).log() + F.logsigmoid(gate_logit.to(exact))[..., None], ids


class _Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


class BiLSTM(fastdims.nn.BiLSTM):
    """The library's LSTM in one unpacked, bidirectional call, as fastdims itself makes it."""

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        output, (last, _) = self._in_the_library(x, lengths)
        return output, last.transpose(0, 1).flatten(1)

    @torch.compiler.disable  # compiled, it would run its forward pass twice
    def _in_the_library(self, x: Tensor, lengths: Tensor) -> Any:
        with ops.use_backend("torch"):
            return super().forward(x, lengths)


class ProjectedArticle(NamedTuple):
    """The editing gate commutes with the key projection. An edit is what an open gate adds."""

    values: Tensor  # [B, S, M], or [B, 2 S, M] with their edits
    keys: Tensor  # [B, 1, S, A], doubled
    key_edits: Tensor | None
    padding: Tensor  # [B, 1, S]


class StrongDecoder(Decoder):
    def article(self, words: Tensor, video_aware_words: Tensor | None, mask: Tensor) -> ProjectedArticle:
        if video_aware_words is None:
            return ProjectedArticle(words, 2 * self.keys(words)[:, None], None, ~mask[:, None])
        edits = words - video_aware_words
        return ProjectedArticle(
            values=torch.cat([video_aware_words, edits], 1),
            keys=2 * self.keys(video_aware_words)[:, None],
            key_edits=2 * self.keys(edits)[:, None],
            padding=~mask[:, None],
        )

    def step(self, inputs: Tensor, state: State, article: ProjectedArticle) -> tuple[State, Tensor]:
        """The rows may be several beams for each article."""
        size, articles = self.config.hidden_size, len(article.values)
        recurrent = self.recurrent(torch.cat([state.hidden, state.context], 1))
        hidden, cell = lstm_cell(inputs, recurrent, state.cell)
        query = self.query(hidden).view(articles, -1, 1, size + self.edits)
        inner = article.keys.add(query[..., :size], alpha=2)
        if self.edits:
            editing = query[..., size:].sigmoid()
            inner = inner.addcmul_(article.key_edits, editing)
        if self.coverage is not None:
            inner = inner.addcmul_(state.coverage.view(*inner.shape[:3], 1), self.coverage, value=2)
        scores = inner.sigmoid_() @ (2 * self.score)  # tanh(x) = 2 sigmoid(2x) - 1, and softmax drops the 1
        attention = scores.masked_fill(article.padding, torch.finfo(scores.dtype).min).softmax(2)
        mixed = torch.cat([attention, attention * editing[..., 0]], 2) if self.edits else attention
        context, attention = mixed.bmm(article.values).flatten(0, 1), attention.flatten(0, 1)
        coverage = state.coverage if self.coverage is None else state.coverage + attention
        return State(hidden, cell, context, coverage), attention


class StrongDIMS(TextbookDIMS):
    """Set `real_tokens` to the count of a batch's target words before a step is captured as a graph."""

    def __init__(self, config: DIMSConfig) -> None:
        super().__init__(config)
        self.real_tokens: int | None = None
        self.text_encoder = BiLSTM(config.embedding_size, config.hidden_size)
        if config.sees_video:
            self.segment_encoder = BiLSTM(2 * config.hidden_size, config.hidden_size)
        if config.summary:
            self.decoder = StrongDecoder(config)
        for module in self.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear

    def pointer_loss(self, *arguments: Any, **options: Any) -> Tensor:
        return pointer_generator_loss(*arguments, **options, real_tokens=self.real_tokens)

    def for_beams(self, article: ProjectedArticle, beams: int) -> ProjectedArticle:
        return article

    def next_words(
        self, hidden: Tensor, gate_logit: Tensor, attention: Tensor, source: Tensor, banned: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        hidden, gate_logit, attention, banned = (
            tensor.unflatten(0, (len(source), -1)) for tensor in (hidden, gate_logit, attention, banned)
        )
        weight, bias = self.decoder.generator.weight, self.decoder.generator.bias
        return pointer_generator_topk(hidden, weight, bias, gate_logit, attention, source, k, banned)

    def compile_parts(self, batch: Batch) -> "StrongDIMS":
        """Compiling the decoder's step once takes seconds, where unrolling its loop takes many minutes.

        On a CPU the rest is products, which the compiler would hand to the slower library.
        """
        self.decoder.step = torch.compile(self.decoder.step, dynamic=False)
        if batch.source.is_cuda:
            self.real_tokens = int(batch.target.count_nonzero())
            self.encode = torch.compile(self.encode, dynamic=False)
            self.pointer_loss = torch.compile(self.pointer_loss, dynamic=False)
        return self
