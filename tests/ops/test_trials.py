"""Each kernel's trial passes the kernel as it is, and fails it once a result is wrong."""

import pytest
import torch

import fastdims.training.selfcheck  # noqa: F401 (it imports every op)
from fastdims.ops import trial
from fastdims.ops.trust import Kernel
from fastdims.runtime.agreement import disagreement

triton = pytest.importorskip("triton")

DECODER = {"hidden": 16, "value": 32, "key": 16, "versions": 2, "covered": True, "rows": 2, "source": 8}
POINTER = {"vocabulary": 300, "hidden": 16, "biased": True, "rows": 2, "steps": 4}
SIZES = {
    "BiLSTM kernel": {"inputs": 12, "hidden": 16, "rows": 2, "steps": 8},
    "additive attention kernel": {"width": 16, "masked": True, "covered": True},
    "co-attention kernel": {"width": 32, "softmax": True, "long": 16, "short": 4},
    "copy distribution kernel": {"vocabulary": 64},
    "cover score kernel": {"width": 32, "segment_length": 5, "aware": True, "matching": True},
    "decoder kernel by row": DECODER | {"steps": 4},
    "decoder kernel by step": DECODER | {"steps": 4},
    "search step kernel": DECODER | {"embedding": 12, "output": 16, "beams": 2, "sigmoid": False},
    "readout kernel": {"state": 48, "embedding": 20, "output": 16, "sigmoid": False, "dropout": True},
    "pointer loss kernel": POINTER,
    "top k kernel": {"vocabulary": 300, "hidden": 16, "biased": True, "k": 5, "bans": 200},
    "self-attention kernel": {"width": 32, "inner": 64, "heads": 2, "layers": 1, "ragged": True},
    "beam selection kernel": {
        "beams": 4,
        "longest": 30,
        "n_best": 2,
        "no_repeat_ngram": 3,
        "no_stutter": True,
    },
    "optimizer kernel": {"adam": True},
}
NO_GRADIENT = ("search step kernel", "top k kernel", "beam selection kernel")
every_kernel = pytest.mark.parametrize("name", Kernel.by_name)


def check(name, device, dtype):
    dtype = torch.float32 if name == "beam selection kernel" else dtype
    sizes = tuple(SIZES.get(name, {}).items())
    return Kernel.by_name[name].check(device, dtype, training=name not in NO_GRADIENT, sizes=sizes)


@every_kernel
def test_a_sound_kernel_passes(name, device, dtype):
    assert check(name, device, dtype).fault is None


@every_kernel
def test_a_kernel_that_writes_nothing_fails(name, device, monkeypatch):
    """Which also shows that the trial reaches the kernel."""
    for owner, allocate in [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]:
        monkeypatch.setattr(owner, allocate, getattr(owner, allocate.replace("empty", "zeros")))
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    assert check(name, device, torch.bfloat16).fault.startswith("its results")


@every_kernel
def test_any_one_result_that_is_a_third_too_large_fails(name, device, monkeypatch):
    compared = []
    monkeypatch.setattr(trial, "disagreement", lambda *arguments: compared.append(arguments))
    check(name, device, torch.bfloat16)
    [(actual, expected, tolerance, rounded)] = compared
    missed = []
    for index, result in enumerate(actual):
        wrong = [*actual[:index], result * 4 / 3, *actual[index + 1 :]]
        if result.numel() >= 16 and result.any() and not disagreement(wrong, expected, tolerance, rounded):
            missed.append(index)
    assert not missed
