"""The fast training step makes the updates of the textbook one."""

import pytest
import torch
from torch import nn

from bench.baseline.training import BaselineStep, make_optimizer
from fastdims.settings import OptimizerSettings
from fastdims.training.optimizer import FlatOptimizer
from fastdims.training.step import TrainingStep
from tests.oracle import assert_near
from tests.tiny import in_float64, mixed_batch, twins

OPTIMIZERS = {
    "adagrad": OptimizerSettings("adagrad", 0.15),
    "adam": OptimizerSettings(),
    "adamw": OptimizerSettings(weight_decay=0.5, clip_value=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_optimizer_is_torchs(name, precision, backend, device):
    settings = OPTIMIZERS[name]
    ours = [nn.Parameter(torch.randn(shape, device=device)) for shape in [(70, 33), (5,), (9, 4), (3, 2)]]
    exact = [nn.Parameter(weight.detach().double().cpu()) for weight in ours]
    optimizer, oracle = FlatOptimizer(ours, settings, precision), make_optimizer(exact, settings)
    for step in range(40):
        dense, bias, strided = (3 * torch.randn(shape).to(precision) for shape in [(70, 33), (5,), (4, 9)])
        dense[torch.rand(70) < 0.7] = 0
        for weight, gradient in zip(exact, [dense, bias, strided.T, torch.zeros(3, 2)], strict=True):
            weight.grad = gradient.double().contiguous().clamp(-settings.clip_value, settings.clip_value)
        oracle.step()
        optimizer.step([dense.to_sparse(1).to(device), bias.to(device), strided.T.to(device), None])
        if step in (0, 39):
            for master, working, weight in zip(optimizer.views(optimizer.master), ours, exact, strict=True):
                assert_near(master, weight, torch.float32)
                assert torch.equal(working, master.to(precision))


def test_more_tensors_than_one_launch_takes(backend, device):
    weights = [nn.Parameter(torch.zeros(index % 3 + 1, device=device)) for index in range(131)]
    gradients = [torch.randn_like(weight) for weight in weights]
    expected = [-0.15 * gradient / (0.1 + gradient**2).sqrt() for gradient in gradients]
    settings = OptimizerSettings("adagrad", 0.15, clip_value=9.0)
    FlatOptimizer(weights, settings, torch.float32).step(gradients)
    assert_near(torch.cat(weights), torch.cat(expected), torch.float32)


@pytest.mark.parametrize(("variant", "optimizer"), [("paper", "adagrad"), ("default", "adam")])
def test_300_steps_follow_the_baselines_loss_curve(variant, optimizer, device):
    """In the device's default precision. Rounding grows over training, so stretches are compared."""
    model, textbook = twins(variant, device)
    ours, oracle = (
        TrainingStep(model, OPTIMIZERS[optimizer], device),
        BaselineStep(textbook, OPTIMIZERS[optimizer]),
    )
    batches = [mixed_batch(device, seed % 100, rows=4) for seed in range(300)]
    curve = torch.stack([ours(batch) for batch in batches]).view(6, 50).mean(1)
    expected = torch.stack([oracle(in_float64(batch)) for batch in batches]).view(6, 50).mean(1)
    assert expected[-1] < 0.85 * expected[0]
    torch.testing.assert_close(curve.double(), expected, rtol=0.03, atol=0)


def test_saved_state_resumes_to_the_same_weights():
    first, second = (TrainingStep(twins("default", "cpu")[0], OptimizerSettings()) for _ in range(2))
    first(mixed_batch())
    second.load_state_dict(first.state_dict())
    for step in (first, second):
        step(mixed_batch(seed=1))
    assert all(torch.equal(weight, second.weights()[name]) for name, weight in first.weights().items())


def test_the_state_of_another_model_is_refused():
    first, second = (
        TrainingStep(twins(variant, "cpu")[0], OptimizerSettings()) for variant in ("paper", "default")
    )
    with pytest.raises(ValueError, match="another model"):
        second.load_state_dict(first.state_dict())


def test_frozen_weights_are_kept_exactly_beside_a_half_precision_model():
    model = twins("default", "cpu")[0]
    frozen = model.embedding.weight.requires_grad_(False).clone()
    step = TrainingStep(model, OptimizerSettings(), dtype=torch.bfloat16)
    step(mixed_batch())
    assert torch.equal(step.weights()["embedding.weight"], frozen)
    assert step.weights().keys() == model.state_dict().keys()
