"""DIMS: the feature encoders and the dual interaction, which feed the two generators."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.model.batch import Batch
from fastdims.model.config import BOS, UNK, DIMSConfig
from fastdims.model.cover import CoverSelector
from fastdims.model.encoding import Encoding
from fastdims.model.summary import SummaryDecoder
from fastdims.nn import BiLSTM, CoAttention, ConditionalSelfAttention
from fastdims.nn.dropout import Dropout
from fastdims.nn.linear import Linear
from fastdims.ops.dispatch import is_exporting
from fastdims.ops.embedding import Embedded, embed
from fastdims.ops.masks import length_mask


class Losses(NamedTuple):
    """Summed over a batch's rows."""

    summary: Tensor
    cover: Tensor

    @property
    def total(self) -> Tensor:
        return self.summary + self.cover  # eq. 24


class Explanation(NamedTuple):
    copied: Tensor | None
    """[B, T]: the share of each target word's probability that came from the pointer."""
    word_segment: Tensor | None
    """[B, S, G]: each segment's attention over the words, as in the paper's Figure 4."""


class DIMS(nn.Module):
    """The model of the paper. `Predictor` writes summaries and ranks covers with it.

    Args:
        config: Its sizes and switches.

    Example:
        >>> model = DIMS(DIMSConfig(vocab_size=100, hidden_size=16, frame_feature_size=0))
        >>> source = torch.randint(4, 100, (2, 9))
        >>> batch = Batch(source, source_length=torch.tensor([9, 5]), target=source[:, :3])
        >>> model(batch).total.backward()
    """

    def __init__(self, config: DIMSConfig) -> None:
        super().__init__()
        self.config = config
        width = 2 * config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.dropout = Dropout(config.dropout)
        self.text_encoder = BiLSTM(config.embedding_size, config.hidden_size)
        if config.sees_video:
            self.frame_encoder = Linear(config.frame_feature_size, width)
            self.segment_encoder = BiLSTM(width, config.hidden_size)
        if config.sees_video and config.global_attention:
            self.global_attention = CoAttention(width, normalize=config.co_attention)
        if config.chooses_cover and config.conditional_self_attention:
            self.self_attention = ConditionalSelfAttention(
                width, config.attention_heads, config.attention_layers
            )
        if config.chooses_cover:
            self.selector = CoverSelector(config)
        if config.summary:
            self.decoder = SummaryDecoder(config)

    def forward(self, batch: Batch) -> Losses:
        """The training losses.

        Args:
            batch: A loss is 0 where the batch lacks its labels.

        Returns:
            The summary's loss and the cover's, each summed over the rows.
        """
        encoding = self.encode(batch)
        summary = cover = None
        if self.config.summary and batch.target is not None:
            summary = self.decoder.loss(encoding, batch)
        if self.config.chooses_cover and batch.frames is not None and batch.cover is not None:
            cover = self.selector.loss(self.selector(encoding, batch), batch.cover)
        nothing = partial(batch.source.new_zeros, (), dtype=torch.float32)
        return Losses(
            summary=nothing() if summary is None else summary, cover=nothing() if cover is None else cover
        )

    def encode(self, batch: Batch) -> Encoding:
        embedded = self._embed(batch)
        words, (last, _) = self.text_encoder(embedded.article, batch.source_length)  # eq. 1
        article = last.transpose(0, 1).flatten(1)
        encoding = Encoding(mean_word=embedded.mean, previous=embedded.previous, words=words, article=article)
        if not self.config.sees_video or batch.frames is None or batch.frame_count is None:
            return encoding

        frames, segments, segment_count = self._encode_video(batch.frames, batch.frame_count)
        encoding = encoding._replace(frames=frames, segments=segments, conditional_segments=segments)
        if self.config.chooses_cover and self.config.conditional_self_attention:  # eq. 5-7
            conditional = self.self_attention(segments, encoding.article, segment_count)
            encoding = encoding._replace(conditional_segments=conditional)
        if self.config.global_attention:  # eq. 8-10
            aware_words, aware_segments = self.global_attention(
                words, segments, batch.source_length, segment_count
            )
            encoding = encoding._replace(video_aware_words=aware_words, article_aware_segments=aware_segments)
        return encoding

    @torch.no_grad()
    def explain(self, batch: Batch) -> Explanation:
        """What the model copied and looked at.

        Args:
            batch: With the summary to explain as its `target`.

        Returns:
            The share of each word that was copied, and each segment's attention over the words.
        """
        encoding = self.encode(batch)
        copied = word_segment = None
        if self.config.summary and batch.target is not None:
            copied = self.decoder.copied_share(encoding, batch)
        if self.config.global_attention and encoding.segments is not None:
            scores = self.global_attention.scores(encoding.words, encoding.segments).float()
            padding = ~length_mask(batch.source_length, scores.shape[1])[..., None]
            word_segment = scores.masked_fill(padding, torch.finfo(scores.dtype).min).softmax(1)
        return Explanation(copied, word_segment)

    def _embed(self, batch: Batch) -> Embedded:
        return embed(
            self.embedding,
            source=batch.source,
            source_length=batch.source_length,
            target=batch.target if self.config.summary else None,
            bos=BOS,
            unknown=UNK,
            with_mean=self.config.chooses_cover and self.config.frame_matching,
            word_dropout=self.config.word_dropout if self.training else 0.0,
            dropout=self.config.dropout if self.training else 0.0,
        )

    def _encode_video(self, features: Tensor, frame_count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Frames [B, G, segment_length, 2H], segments [B, G, 2H], and how many segments each video has."""
        size = self.config.segment_length
        features = features.to(self.frame_encoder.weight.dtype)
        if short := -features.shape[1] % size:
            features = F.pad(features, (0, 0, 0, short))
        frames = self.frame_encoder(self.dropout(features)).relu().unflatten(1, (-1, size))  # eq. 3
        starts = torch.arange(0, features.shape[1], size, device=features.device)
        lengths = frame_count[:, None] - starts  # the LSTM takes anything past its ends as the end
        _, (last, _) = self.segment_encoder(frames.flatten(0, 1), lengths.flatten())  # eq. 4
        segments = last.transpose(0, 1).reshape(*lengths.shape, -1)
        if is_exporting():  # ONNX has no searchsorted
            return frames, segments, (lengths > 0).sum(1)
        return frames, segments, torch.searchsorted(starts, frame_count.contiguous())
