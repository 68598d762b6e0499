"""The baselines' training step: autocast, clipping by value, and torch's fastest optimizer."""

from contextlib import suppress

import torch
from torch import Tensor

from bench.baseline.model import TextbookDIMS
from fastdims.model.batch import Batch
from fastdims.settings import OptimizerSettings


def make_optimizer(weights: list[Tensor], settings: OptimizerSettings) -> torch.optim.Optimizer:
    rate, on_gpu = settings.learning_rate, weights[0].is_cuda
    if settings.name == "adam":
        return torch.optim.AdamW(
            weights, rate, weight_decay=settings.weight_decay, fused=True, capturable=on_gpu
        )
    options = {"lr": rate, "initial_accumulator_value": 0.1, "eps": 1e-8}
    with suppress(RuntimeError):  # older releases fuse Adagrad on the CPU alone
        trial = torch.zeros_like(weights[0][:1], requires_grad=True)
        trial.grad = torch.zeros_like(trial)
        torch.optim.Adagrad([trial], fused=True).step()
        return torch.optim.Adagrad(weights, **options, fused=True)
    return torch.optim.Adagrad(weights, **options, foreach=True)


class BaselineStep:
    def __init__(
        self, model: TextbookDIMS, settings: OptimizerSettings, dtype: torch.dtype = torch.float32
    ) -> None:
        self.model, self.settings, self.dtype = model, settings, dtype
        self.optimizer = make_optimizer(list(model.parameters()), settings)

    def __call__(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(batch.source.device.type, self.dtype, enabled=self.dtype.itemsize == 2):
            loss = self.model(batch) / len(batch.source)
        loss.backward()
        torch.nn.utils.clip_grad_value_(self.model.parameters(), self.settings.clip_value, foreach=True)
        self.optimizer.step()
        return loss.detach()
