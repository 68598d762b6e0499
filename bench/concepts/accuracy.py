"""Phase I on YouCook2: the paper's Tables 1, 2 and 4, and the default configuration."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from bench.concepts.common import cached, cached_pairs, parser, shown_videos
from fastdims.backbones.image_text import ImageTextModel
from fastdims.cli.report import table
from fastdims.concepts import ConceptConfig
from fastdims.concepts.evaluation import top_accuracy
from fastdims.concepts.features import Examples, Pairs, take
from fastdims.concepts.training import fit_matcher, tune_encoder
from fastdims.runtime.device import pick_device
from fastdims.settings.concepts import PLAIN

untuned = cache(ImageTextModel)


def features(options, config):
    """The training and validation pairs. One tuned encoder serves every pooling, batching and seed."""
    subsets = ("training", "validation")
    pairs = [
        cached_pairs(options, config.encoder, s, config.views, lambda: untuned(config.encoder))
        for s in subsets
    ]
    if not config.tune_epochs:
        return pairs

    @cache
    def tuned():
        encoder = untuned(config.encoder)
        examples = Examples(shown_videos(options, "training"), encoder)
        return tune_encoder(examples, pairs[0], ConceptConfig.paper(encoder=config.encoder), encoder.device)

    return [
        cached_pairs(options, f"{config.encoder} tuned", subset, config.views, tuned) for subset in subsets
    ]


def rows_of(pairs, rows):
    sentences, target = pairs.target[rows].unique(return_inverse=True)
    return Pairs(take(pairs.segments, rows), take(pairs.sentences, sentences), target)


def accuracy(training, scored, config):
    device = pick_device()
    matcher, _ = fit_matcher(training, config, device)
    segments = matcher.embed_segments(scored.segments, device)
    sentences = matcher.embed_sentences(scored.sentences, device)
    return top_accuracy(matcher.scores(segments, sentences), scored.target)


def measure(options, config, samples=None):
    """Top-1 and top-3 in percent, as the mean and deviation over seeds."""

    def run(seeded):
        training, validation = features(options, seeded)
        everything = torch.randperm(
            len(training.target), generator=torch.Generator().manual_seed(seeded.seed)
        )
        if options.held_out:  # a third of the training videos, another for each seed
            held = torch.arange(len(everything)) * 3 // len(everything) == seeded.seed % 3
            return accuracy(rows_of(training, ~held), rows_of(training, held), seeded)
        return accuracy(rows_of(training, everything[:samples]) if samples else training, validation, seeded)

    runs = []
    for seed in range(options.seeds):
        seeded = replace(config, seed=seed)
        key = hashlib.sha256(repr((seeded, samples, options.held_out)).encode()).hexdigest()[:16]
        runs.append(cached(options, f"accuracy {key}", lambda seeded=seeded: run(seeded)))
    return [
        f"{mean:.1f} ± {spread:.1f}"
        for mean, spread in zip(100 * np.mean(runs, 0), 100 * np.std(runs, 0), strict=True)
    ]


def poolings(options):
    variants = [
        ("pretrained", False),
        ("learned", False),
        ("resampler", False),
        ("learned", True),
        ("resampler", True),
    ]
    rows, paper = [], ConceptConfig.paper()
    for pooling, residual in variants:
        base = ConceptConfig(paper.encoder, **PLAIN) if residual else paper
        configs = (replace(base, pooling=pooling, tune_epochs=epochs) for epochs in (0, 1))
        rows.append(
            [
                f"{pooling} (residual)" if residual else pooling,
                *(cell for c in configs for cell in measure(options, c)),
            ]
        )
    return table(["Pooling", "Frozen, top-1", "top-3", "Tuned, top-1", "top-3"], rows)


def samples(options):
    rows = []
    for size in (10, 20):
        for count in (150, 300, None):
            configs = (
                ConceptConfig.paper(batches=b, clusters=size, batch_size=size) for b in ("frames", "random")
            )
            top1, top3 = zip(*(measure(options, config, count) for config in configs), strict=True)
            rows.append([f"{count or 'all'} ({size})", *top1, *top3])
    return table(["Samples (clusters)", "Top-1, k-means", "random", "Top-3, k-means", "random"], rows)


def batches(options):
    rows = [
        [kind, *measure(options, ConceptConfig.paper(batches=kind))] for kind in ("frames", "text", "random")
    ]
    return table(["Batches", "Top-1", "Top-3"], rows)


def default(options):
    configs = {
        "No training": ConceptConfig(pooling="pretrained", **PLAIN),
        "Three views": ConceptConfig(pooling="pretrained", discount=0.0),
        "Three views and the discount": ConceptConfig(pooling="pretrained"),
        "Those, and a residual learned pooling": ConceptConfig(pooling="learned"),
        "Those, and a residual resampler (the default)": ConceptConfig(),
        "The residual resampler alone": ConceptConfig(**PLAIN),
    }
    rows = [[name, *measure(options, config)] for name, config in configs.items()]
    return table(["SigLIP", "Top-1", "Top-3"], rows)


if __name__ == "__main__":
    tables = {make.__name__: make for make in (poolings, samples, batches, default)}
    arguments = parser(__doc__)
    arguments.add_argument("tables", nargs="+", choices=tables)
    arguments.add_argument("--seeds", type=int, default=3)
    chosen = arguments.parse_args()
    for name in chosen.tables:
        print(tables[name](chosen), end="\n\n")
