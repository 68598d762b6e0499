"""A small DIMS, its textbook twin in float64, and a batch with every kind of row."""

from dataclasses import replace

import torch

from bench.baseline.model import TextbookDIMS
from bench.workloads import Workload
from fastdims import DIMS, DIMSConfig

SIZES = {
    "vocab_size": 150,
    "embedding_size": 12,
    "hidden_size": 20,
    "frame_feature_size": 9,
    "attention_heads": 2,
}
VARIANTS = {
    "default": DIMSConfig(**SIZES, dropout=0.0, word_dropout=0.0, coverage_weight=0.0),
    "paper": DIMSConfig.paper(**SIZES),
    "coverage": DIMSConfig(
        **SIZES,
        dropout=0.0,
        word_dropout=0.0,
        coverage_weight=1.0,
        label_smoothing=0.1,
        pretrained_similarity=True,
    ),
    "no-global-attention": DIMSConfig.paper(**SIZES, global_attention=False),
    "no-self-attention": DIMSConfig.paper(**SIZES, conditional_self_attention=False),
    "text-only": DIMSConfig.paper(**SIZES, cover=False),
    "cover-only": DIMSConfig.paper(**SIZES, summary=False),
    "no-video": DIMSConfig.paper(**SIZES | {"frame_feature_size": 0}),
}


def twins(variant, device, **changes):
    config = replace(VARIANTS[variant], **changes)
    model, textbook = DIMS(config), TextbookDIMS(config)
    with torch.no_grad():
        for weight in model.parameters():  # no bias at zero, no gain at one, and no near ties between words
            weight.add_(0.1 * torch.randn_like(weight))
    if config.pretrained_similarity:
        model.selector.match.fit(torch.randn(20, config.frame_feature_size) / 50)
        model.selector.match.trust.fill_(0.5)
    textbook.load_state_dict(model.state_dict())
    return model.to(device), textbook.to(device, torch.float64)


def mixed_batch(device="cpu", seed=0, rows=3):
    """The second row's video ends within a segment, and the third has none."""
    batch = Workload(rows, source=9, target=7, frames=7, config=VARIANTS["default"]).batch(seed)
    batch.source[0, 1] = batch.target[0, 0] = SIZES["vocab_size"] + 2
    batch.frame_count[1:3], batch.cover[1:3] = torch.tensor([4, 0]), torch.tensor([2, -1])
    batch.frames[torch.arange(7) >= batch.frame_count[:, None]] = 0
    return batch._replace(similarity=batch.frames[..., 0] / 50).to(device)


def in_float64(batch):
    return batch._replace(frames=batch.frames.double(), similarity=batch.similarity.double())
