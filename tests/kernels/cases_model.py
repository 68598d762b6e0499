"""What the whole model launches, and the pointer ops at the widths of other people's models."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from bench.workloads import WORKLOADS
from fastdims import DIMS, DIMSConfig, ops
from fastdims.model.predictor import Predictor
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep

EVERYWHERE = ["paper", "many_tokens"]
PAPER = {80: EVERYWHERE, 89: EVERYWHERE, 90: [*EVERYWHERE, "default_with_coverage"]}
OTHERS = {89: ["exact_fp32", "widest_pointer"], 90: ["long_fp16", "widest_pointer"]}


def run_model(workload, dtype, optimizer):
    batch, model = workload.batch().rows(slice(16)), DIMS(workload.config)
    TrainingStep(model, optimizer, dtype=dtype)(batch)
    Predictor(model, SearchSettings(), dtype=dtype)(batch)


def run_pointer(tokens, width, dtype, vocabulary=50_000):
    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    ids = torch.zeros(16, 100, dtype=torch.int64)
    copying = (leaf(16, tokens // 16), leaf(16, tokens // 16, 100), ids)
    inputs = (leaf(16, tokens // 16, width), leaf(vocabulary, width), leaf(vocabulary), *copying)
    ops.pointer_generator_loss(*inputs, ids.new_zeros(16, tokens // 16)).backward()
    ops.pointer_generator_topk(*inputs, 5)
    ops.copy_distribution(
        leaf(1, 2, vocabulary), leaf(1, 2), leaf(1, 2, 100), ids[:1], vocabulary + 100
    ).sum().backward()


@contextmanager
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def paper():
    run_model(WORKLOADS["paper"], torch.bfloat16, OptimizerSettings.paper())


def many_tokens():
    run_pointer(8192, 128, torch.bfloat16)


def default_with_coverage():
    config = DIMSConfig(coverage_weight=1.0)
    run_model(replace(WORKLOADS["paper"], config=config), torch.bfloat16, OptimizerSettings())


def exact_fp32():
    config = DIMSConfig(hidden_size=64, cover=False, vocab_size=999)
    run_model(replace(WORKLOADS["paper"], config=config), torch.float32, OptimizerSettings())


def long_fp16():
    config = replace(WORKLOADS["long"].config, frame_feature_size=0, vocab_size=999)
    run_model(replace(WORKLOADS["long"], rows=2, config=config), torch.float16, OptimizerSettings())


def widest_pointer():
    run_pointer(512, 512, torch.bfloat16, vocabulary=256_000)
    with tf32():
        run_pointer(512, 256, torch.float32)
