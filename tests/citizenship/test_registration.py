"""Every registered op passes `torch.library.opcheck`, with the arguments that real calls give it."""

from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastdims import native
from fastdims.model.predictor import Predictor
from fastdims.ops import use_backend
from fastdims.ops.dropout import dropout
from fastdims.ops.linear import linear
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep
from tests.citizenship.cases import CASES, inputs_for, module_for, results
from tests.tiny import mixed_batch, twins

REGISTERED = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastdims::"))


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in REGISTERED and op.name() not in self.calls:
            self.calls[op.name()] = op, tree_map_only(torch.Tensor, _snapshot, args)
        return op(*args, **kwargs or {})


def _snapshot(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@cache
def calls_on(backend, device):
    with use_backend(backend), FirstCalls() as recorder:
        for name in CASES:
            module = module_for(name, device)
            results(module, module, inputs_for(name, device))
        with mock.patch(
            "torch.compiler.is_compiling", lambda: True
        ):  # for the ops that hide the library's LSTM
            module = module_for("BiLSTM", device)
            results(module, module, inputs_for("BiLSTM", device))
        model, batch = twins("coverage", device, attention_layers=1)[0], mixed_batch(device).rows(slice(1))
        next(TrainingStep(model, OptimizerSettings(), device, torch.float32)._step(batch))
        Predictor(model, SearchSettings(beams=2, max_length=1), device)(batch)
        linear(
            dropout(torch.randn(256, 128, device=device), 0.5, training=True),
            torch.randn(128, 128, device=device),
        )
    return recorder.calls


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    pytest.importorskip("triton")
    if "native" in name and not (native.is_loaded() and device.type == "cpu"):
        pytest.skip("needs the CPU kernels")
    backends = [backend for backend in ("torch", "auto", "triton") if name in calls_on(backend, device)]
    assert backends, "no case calls this op"
    for backend in backends:
        op, arguments = calls_on(backend, device)[name]
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Autograd"):
            arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        with use_backend(backend):
            torch.library.opcheck(op, arguments)
