"""The attention kernels at shapes and types that the model's own cases do not reach."""

import torch
from torch.utils._pytree import tree_leaves

from tests.kernels.cases_model import tf32
from tests.ops.attention_cases import additive_attention, co_attention, self_attention

PAPER = {architecture: ["additive"] for architecture in (80, 89, 90)}
OTHERS = {89: ["wide_fp32"], 90: ["long_fp16", "single_positions"]}


def run(case):
    sum(output.sum() for output in tree_leaves(case.module(**case.inputs))).backward()


def additive():
    run(additive_attention("cpu", torch.bfloat16, steps=30, source=100, size=128))


def wide_fp32():
    with tf32():
        run(self_attention("cpu", torch.float32, 100, 1024, heads=8, layers=1))
        run(co_attention("cpu", torch.float32, "softmax", 100, 40, 1000))


def long_fp16():
    run(self_attention("cpu", torch.float16, 1000, 200, heads=4, layers=1, lengths=(1000,)))
    run(co_attention("cpu", torch.float16, "softmax", 1000, 200, 256))


def single_positions():
    """Triton turns an argument of 1, like one of None, into a constant."""
    run(self_attention("cpu", torch.float32, 1, 64, heads=4, layers=1, lengths=None))
    run(co_attention("cpu", torch.bfloat16, "none", 1, 1, 64, (None, None)))
    run(additive_attention("cpu", torch.float32, steps=1, source=1, lengths=None, coverage=False))
