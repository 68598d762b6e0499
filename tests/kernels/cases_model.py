"""What the whole model launches, and the pointer ops at the widths of other people's models."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from bench.workloads import WORKLOADS
from fastdims import DIMS, DIMSConfig, ops
from fastdims.model.predictor import Predictor
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep

EVERYWHERE = ["paper", "default", "many_tokens"]
PAPER = {80: EVERYWHERE, 89: [*EVERYWHERE, "transformer_pointer"], 90: [*EVERYWHERE, "transformer_pointer"]}
OTHERS = {89: ["exact_fp32", "widest_pointer"], 90: ["long_fp16", "widest_pointer"]}
REPEATS = {90: ["other_batch_sizes"]}


def run_model(workload, dtype, optimizer, batch_sizes=(16,)):
    model = DIMS(workload.config)
    step, predictor = (
        TrainingStep(model, optimizer, dtype=dtype),
        Predictor(model, SearchSettings(max_length=2), dtype=dtype),
    )
    for rows in batch_sizes:
        batch = replace(workload, rows=rows).batch()
        step(batch)
        predictor(batch)


def pointer_inputs(tokens, width, dtype, vocabulary):
    def leaf(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    return {
        "hidden": leaf(16, tokens // 16, width),
        "weight": leaf(vocabulary, width),
        "bias": leaf(vocabulary),
        "gate_logit": leaf(16, tokens // 16),
        "attention": leaf(16, tokens // 16, 100),
        "source_ids": torch.zeros(16, 100, dtype=torch.int64),
    }


def run_loss(inputs):
    target = torch.zeros_like(inputs["gate_logit"], dtype=torch.int64)
    ops.pointer_generator_loss(**inputs, target=target).backward()


def run_pointer(tokens, width, dtype, vocabulary=50_000):
    inputs = pointer_inputs(tokens, width, dtype, vocabulary)
    run_loss(inputs)
    ops.pointer_generator_topk(**inputs, k=5)
    ops.copy_distribution(
        logits=torch.zeros(1, 2, vocabulary, dtype=dtype, requires_grad=True),
        gate_logit=inputs["gate_logit"][:1, :2],
        attention=inputs["attention"][:1, :2],
        source_ids=inputs["source_ids"][:1],
        extended_size=vocabulary + 100,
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


def default(batch_sizes=(16,)):
    workload = replace(WORKLOADS["paper"], config=DIMSConfig())
    run_model(workload, torch.bfloat16, OptimizerSettings(), batch_sizes)


def other_batch_sizes():
    default(batch_sizes=(1, 3, 48))


def transformer_pointer():
    for width, vocabulary in [(768, 50_265), (1024, 250_000)]:
        run_loss(pointer_inputs(512, width, torch.bfloat16, vocabulary))


def exact_fp32():
    config = DIMSConfig(hidden_size=64, cover=False, vocab_size=999)
    run_model(replace(WORKLOADS["paper"], config=config), torch.float32, OptimizerSettings())


def long_fp16():
    config = replace(WORKLOADS["long"].config, frame_feature_size=0, vocab_size=999)
    run_model(replace(WORKLOADS["long"], config=config), torch.float16, OptimizerSettings(), batch_sizes=[2])


def widest_pointer():
    run_pointer(512, 512, torch.bfloat16, vocabulary=256_000)
    with tf32():
        run_pointer(512, 256, torch.float32)
        run_loss(pointer_inputs(512, 768, torch.float32, vocabulary=9000))
