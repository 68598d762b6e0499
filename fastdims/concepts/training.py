"""Phase I: contrastive training of the encoders for an epoch, and then of the poolings on cached features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel
from fastdims.concepts.batches import cluster, draw_batches
from fastdims.concepts.dataset import Video
from fastdims.concepts.features import Examples, Pairs, encode_batch, take
from fastdims.concepts.model import ConceptModel, SegmentEmbeddings
from fastdims.concepts.optimization import optimize, seeded
from fastdims.concepts.pooling import Matcher, Sizes, mean_of_frames, pretrained_embedding
from fastdims.errors import InputError
from fastdims.runtime.device import autocast, fastest_dtype
from fastdims.runtime.progress import log
from fastdims.settings.concepts import ConceptConfig


def train(
    videos: Sequence[Video], config: ConceptConfig | None = None, device: torch.device | str | None = None
) -> ConceptModel:
    """Learns to name what a segment shows.

    Args:
        videos: With a sentence for each step, as from `read_dataset`.
        config: The settings. None takes the defaults.
        device: None takes a GPU if there is one.

    Returns:
        A model whose concepts are the sentences that it was trained on.

    Example:
        >>> model = train(read_dataset("annotations.json", "training", "raw_videos"))
        >>> model.save("model")
    """
    config = config or ConceptConfig()
    encoder = ImageTextModel(config.encoder, device)
    examples = Examples(videos, encoder)
    if len(examples.sentences) < 2:
        raise InputError("training needs steps with at least two different sentences")
    pairs = examples.encode(encoder, config.views)
    if config.tune_epochs:
        encoder = tune_encoder(examples, pairs, config, encoder.device)
        pairs = examples.encode(encoder, config.views)
    model = fit_model(videos, examples.sentences, pairs, config, encoder)
    _warn_if_unrecognised(model, pairs)
    return model


def fit_model(
    videos: Sequence[Video],
    sentences: list[str],
    pairs: Pairs,
    config: ConceptConfig,
    encoder: ImageTextModel,
) -> ConceptModel:
    """The rest of `train`, once the videos' steps and distinct `sentences` are encoded as `pairs`."""
    matcher, segments = fit_matcher(pairs, config, encoder.device)
    model = ConceptModel(config, encoder, matcher)
    model.set_concepts(sentences, pairs.sentences)
    model.trained_on = [video.id for video in videos]
    model.remember(videos, SegmentEmbeddings.of(pairs.segments, learned=segments))
    return model


def _warn_if_unrecognised(model: ConceptModel, pairs: Pairs) -> None:
    """The pooling can learn labels that mean nothing to the pretrained model, which would then drop them."""
    pictures = mean_of_frames(pairs.segments).to(model.encoder.device)
    share = model.shows(pictures, pairs.target[:, None]).float().mean().item()
    if share < 0.5:
        log.warning(
            f"note: {model.encoder.name} sees only {share:.0%} of the steps' sentences in their frames, and "
            "summaries leave out what it does not see. Describe what is visible, or summarise with "
            "--set leniency=N"
        )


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
            sentences = encoder.encode_texts([examples.sentences[index] for index in target.tolist()])
        loss = contrastive_loss(
            pretrained_embedding(segments), pretrained_embedding(sentences), target, scale
        )
        loss.backward()
        return loss

    with seeded(config.seed):
        batches = _epochs(cluster(pairs, config), config.tune_batch_size, config.tune_epochs)
        optimize(encoder, batches, backward, config.tune_learning_rate, "Tuning the encoders")
    return encoder.requires_grad_(False).to(fastest_dtype(device))


def fit_matcher(pairs: Pairs, config: ConceptConfig, device: torch.device) -> tuple[Matcher, Tensor]:
    """The trained matcher, and its embeddings of the pairs' segments."""

    def backward(rows: Tensor) -> Tensor:
        target = pairs.target[rows]
        with autocast(device):
            segments = matcher.segments(take(pairs.segments, rows, device))
            sentences = matcher.sentences(take(pairs.sentences, target, device))
        loss = contrastive_loss(segments, sentences, target, config.logit_scale)
        loss.backward()
        return loss

    sizes = Sizes(
        frame_token=pairs.segments.tokens.shape[-1],
        word_token=pairs.sentences.tokens.shape[-1],
        embedding=pairs.sentences.pooled.shape[-1],
    )
    with seeded(config.seed):
        matcher = Matcher(config, sizes).to(device)
        if config.pooling != "pretrained":
            batches = _epochs(cluster(pairs, config), config.batch_size, config.epochs)
            optimize(matcher, batches, backward, config.learning_rate, "Training the pooling")
    segments = matcher.eval().embed_segments(pairs.segments, device)
    if matcher.hubness:
        matcher.hubness.fit(segments)
    return matcher, segments


def contrastive_loss(segments: Tensor, sentences: Tensor, target: Tensor, scale: float) -> Tensor:
    """CLIP's, in both directions. Rows that share a sentence are not each other's negatives."""
    diagonal = torch.arange(len(target), device=segments.device)
    repeats = (target[:, None] == target).to(segments.device) & (diagonal[:, None] != diagonal)
    logits = (scale * segments @ sentences.T).masked_fill(repeats, -torch.inf)
    return (F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)) / 2


def _epochs(clusters: Tensor, batch_size: int, epochs: int) -> list[Tensor]:
    return [rows for _ in range(epochs) for rows in draw_batches(clusters, batch_size)]
