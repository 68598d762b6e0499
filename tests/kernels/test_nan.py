"""A NaN that PyTorch's path shows is never hidden by a kernel. Each op's own trial gives its inputs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

import fastdims.training.selfcheck  # noqa: F401 (it imports every op)
from fastdims.ops import use_backend
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

POINTER = {"vocabulary": 70, "biased": True, "rows": 1, "steps": 2}
CASES = {
    "BiLSTM": ("BiLSTM kernel", {"inputs": 4, "hidden": 4, "rows": 1, "steps": 2}),
    "co-attention": ("co-attention kernel", {"width": 16, "softmax": True, "long": 4}),
    "cover loss": ("cover loss kernel", {"hinge": False}),
    "cover hinge": ("cover loss kernel", {"hinge": True}),
    "cover score": ("cover score kernel", {"width": 4, "segment_length": 1, "aware": True, "matching": True}),
    "embedding": ("embedding kernel", {}),
    "optimizer": ("optimizer kernel", {"adam": False, "decays": False, "tensors": 1}),
    "pointer loss": ("pointer loss kernel", POINTER | {"hidden": 16}),
    "wide pointer loss": ("pointer loss kernel", POINTER | {"hidden": 520}),
    "readout": (
        "readout kernel",
        {"state": 4, "embedding": 4, "output": 4, "sigmoid": False, "dropout": True},
    ),
    "self-attention": (
        "self-attention kernel",
        {"width": 16, "inner": 16, "heads": 1, "layers": 1, "ragged": False},
    ),
}


def shows_nan(case, backend, device, dtype, poisoned):
    """Whether each output has a NaN, and how many inputs there are."""
    name, sizes = CASES[case]
    draw = Draw(device, dtype, rounding=dtype)
    call = Kernel.by_name[name].trial(draw, **sizes)
    draw.leaves[poisoned].data.fill_(torch.nan)
    with use_backend(backend):
        outputs = tree_leaves(call())
    return [output.isnan().any().item() for output in outputs], len(draw.leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_a_nan_in_any_input_reaches_the_outputs(case, dtype, device):
    _, input_count = shows_nan(case, "torch", device, dtype, poisoned=0)
    reached = []
    for poisoned in range(input_count):
        expected, _ = shows_nan(case, "torch", device, dtype, poisoned)
        actual, _ = shows_nan(case, "triton", device, dtype, poisoned)
        assert all(ours or not theirs for ours, theirs in zip(actual, expected, strict=True)), (
            f"input {poisoned}"
        )
        reached += actual
    assert any(reached)
