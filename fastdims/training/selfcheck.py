"""Runs the default model as a user would, so that each of its kernels and graphs meets its check."""

import torch

from fastdims import ops
from fastdims.model.batch import Batch
from fastdims.model.config import EOS, DIMSConfig
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Predictor
from fastdims.ops.trust import Kernel
from fastdims.runtime import verdicts
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep


def rehearse(device: torch.device, config: DIMSConfig | None = None, rows: int = 48) -> None:
    """Trains and searches twice, so that graphs replay, and calls the ops that DIMS does not use."""
    config = config or DIMSConfig()
    source = torch.randint(EOS + 1, config.vocab_size, (rows, 60))
    batch = Batch(
        source=source,
        source_length=torch.full((rows,), 60),
        target=source[:, :10],
        frames=torch.randn(rows, 10, config.frame_feature_size),
        frame_count=torch.full((rows,), 10),
        cover=torch.zeros(rows, dtype=torch.int64),
    )
    model = DIMS(config)
    step = TrainingStep(model, OptimizerSettings(), device)
    predictor = Predictor(model, SearchSettings(), device)
    for _ in range(2):
        step(batch)
        predictor(batch.rows(slice(1)))

    states = predictor.model.embedding(source[:1].to(device))
    _, attention = ops.additive_attention(query=states, keys=states, vector=states[0, 0], values=states)
    ops.copy_distribution(
        logits=predictor.model.embedding.weight[None, :, :1].mT,
        gate_logit=states[:, :1, 0],
        attention=attention[:, :1],
        source_ids=source[:1].to(device),
        extended_size=config.vocab_size,
    )


def unused_kernels() -> list[str]:
    """Those that no op has asked for in this process."""
    asked = verdicts.consulted()
    return [name for name in Kernel.by_name if not any(key.startswith(name) for key in asked)]
