"""Phase I: contrastive training of the encoders for an epoch, and then of the poolings on cached features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel
from fastdims.concepts.batches import cluster, draw_batches
from fastdims.concepts.config import ConceptConfig
from fastdims.concepts.dataset import Video
from fastdims.concepts.features import Examples, Pairs, encode_batch, take
from fastdims.concepts.model import ConceptModel
from fastdims.concepts.optimization import optimize, seeded
from fastdims.concepts.pooling import Matcher, pretrained_embedding
from fastdims.errors import InputError
from fastdims.runtime.device import autocast, fastest_dtype


def train(
    videos: Sequence[Video], config: ConceptConfig | None = None, device: torch.device | str | None = None
) -> ConceptModel:
    """A model whose concepts are the sentences that it was trained on."""
    config = config or ConceptConfig()
    encoder = ImageTextModel(config.encoder, device)
    examples = Examples(videos, encoder)
    if len(examples.sentences) < 2:
        raise InputError("training needs steps with at least two different sentences")
    pairs = examples.encode(encoder, config.views)
    if config.tune_epochs:
        encoder = tune_encoder(examples, pairs, config, encoder.device)
        pairs = examples.encode(encoder, config.views)
    model = ConceptModel(config, encoder, fit_matcher(pairs, config, encoder.device))
    model.set_concepts(examples.sentences, pairs.sentences)
    model.trained_on = [video.id for video in videos]
    model.remember(videos, model.embed(pairs.segments))
    return model


def tune_encoder(
    examples: Examples, pairs: Pairs, config: ConceptConfig, device: torch.device
) -> ImageTextModel:
    """Both encoders with their own pooling. Batch norm keeps its statistics: these batches are too small."""
    # Updates this small would vanish in bfloat16 weights.
    encoder = ImageTextModel(config.encoder, device, torch.float32).requires_grad_()
    scale = encoder.logit_scale

    def backward(rows: Tensor) -> Tensor:
        target = pairs.target[rows]
        with autocast(device):
            segments = encode_batch(encoder, [examples.frames(row) for row in rows.tolist()], config.views)
            sentences = encoder.encode_texts([examples.sentences[at] for at in target.tolist()])
        loss = contrastive_loss(
            pretrained_embedding(segments), pretrained_embedding(sentences), target, scale
        )
        loss.backward()
        return loss

    with seeded(config.seed):
        batches = _epochs(cluster(pairs, config), config.tune_batch_size, config.tune_epochs)
        optimize(encoder, batches, backward, config.tune_learning_rate, "Tuning the encoders")
    return encoder.requires_grad_(False).to(fastest_dtype(device))


def fit_matcher(pairs: Pairs, config: ConceptConfig, device: torch.device) -> Matcher:
    def backward(rows: Tensor) -> Tensor:
        target = pairs.target[rows]
        with autocast(device):
            segments = matcher.segments(take(pairs.segments, rows, device))
            sentences = matcher.sentences(take(pairs.sentences, target, device))
        loss = contrastive_loss(segments, sentences, target, config.logit_scale)
        loss.backward()
        return loss

    sizes = (
        pairs.segments.tokens.shape[-1],
        pairs.sentences.tokens.shape[-1],
        pairs.sentences.pooled.shape[-1],
    )
    with seeded(config.seed):
        matcher = Matcher(config, sizes).to(device)
        if config.pooling != "pretrained":
            batches = _epochs(cluster(pairs, config), config.batch_size, config.epochs)
            optimize(matcher, batches, backward, config.learning_rate, "Training the pooling")
    matcher.eval().fit_discount(pairs.segments, device)
    return matcher


def contrastive_loss(segments: Tensor, sentences: Tensor, target: Tensor, scale: float) -> Tensor:
    """CLIP's, in both directions. Rows that share a sentence are not each other's negatives."""
    own = torch.arange(len(target), device=segments.device)
    repeats = (target[:, None] == target).to(segments.device) & (own[:, None] != own)
    logits = (scale * segments @ sentences.T).masked_fill(repeats, -torch.inf)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def _epochs(clusters: Tensor, batch_size: int, epochs: int) -> list[Tensor]:
    return [rows for _ in range(epochs) for rows in draw_batches(clusters, batch_size)]
