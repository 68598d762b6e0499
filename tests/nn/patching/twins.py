"""A model in float64 as its authors wrote it, beside a patched copy."""

import io
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch.utils._pytree import tree_leaves

import fastdims
from tests.oracle import assert_near, gradient_of


def twins(model, device, swapped):
    for weight in model.parameters():  # some start near zero, where every function looks the same
        weight.data.normal_(std=0.3)
    patched = deepcopy(model).to(device)
    report = fastdims.patch(patched)
    assert (set(report.swapped), report.left) == (set(swapped), {})
    return patched, model.to(device, torch.float64)


def assert_same_results(actual, expected, patched, original):
    actual, expected = ([leaf for leaf in tree_leaves(r) if leaf is not None] for r in (actual, expected))
    for results in (actual, expected):
        sum(result.cos().sum() if result.dim() else result for result in results).backward()
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, torch.float32)
    for (name, got), wanted in zip(patched.named_parameters(), original.parameters(), strict=True):
        assert_near(gradient_of(got), gradient_of(wanted), torch.float32, name)


def assert_checkpoints_cross(patched, original):
    for saver, loader in [(patched, original), (original, patched)]:
        for weight in saver.parameters():
            weight.data.copy_(torch.randn(weight.shape))
        torch.save(saver.state_dict(), file := io.BytesIO())
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert list(saver.state_dict()) == list(loader.state_dict())
        assert all((a == b).all() for a, b in zip(saver.parameters(), loader.parameters(), strict=True))


@contextmanager
def saved_tensor_shapes():
    """Gives the set of the shapes of what autograd keeps inside the block."""
    shapes = set()

    def record(tensor):
        shapes.add(tuple(tensor.shape))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        yield shapes
