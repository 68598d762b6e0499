"""Batches drawn across k-means clusters, so that each holds unlike events (section 3.2)."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.backbones.loading import optional
from fastdims.concepts.features import Pairs
from fastdims.settings.concepts import ConceptConfig


def cluster(pairs: Pairs, config: ConceptConfig) -> Tensor:
    """int64 [N]: each pair's cluster. Random batches are drawn from a single one."""
    if config.batches == "random":
        return torch.zeros_like(pairs.target)
    pooled = pairs.segments.pooled if config.batches == "frames" else pairs.sentences.pooled[pairs.target]
    features = F.normalize(pooled.float(), dim=-1).flatten(1)  # a segment's frames side by side, in order
    count = min(config.clusters, len(features))
    k_means = optional("sklearn.cluster").KMeans(n_clusters=count, random_state=config.seed)
    # Repeated frames may leave clusters empty.
    with warnings.catch_warnings(action="ignore", category=optional("sklearn.exceptions").ConvergenceWarning):
        return torch.from_numpy(k_means.fit_predict(features.numpy())).long()


def draw_batches(clusters: Tensor, batch_size: int) -> list[Tensor]:
    """One epoch: every row once, with each cluster spread evenly over the batches."""
    shuffled = torch.randperm(len(clusters))
    by_cluster = shuffled[clusters[shuffled].argsort(stable=True)]
    count = math.ceil(len(clusters) / batch_size)
    return [by_cluster[first::count] for first in torch.randperm(count).tolist()]
