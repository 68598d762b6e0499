"""Fused ops: Triton kernels on a GPU, and the same algebra in PyTorch elsewhere."""

from fastdims.ops.additive_attention import additive_attention
from fastdims.ops.bilstm import bilstm
from fastdims.ops.co_attention import co_attention
from fastdims.ops.dispatch import use_backend
from fastdims.ops.pointer.copy_distribution import copy_distribution
from fastdims.ops.pointer.coverage import coverage_loss
from fastdims.ops.pointer.loss import pointer_generator_loss
from fastdims.ops.pointer.topk import pointer_generator_topk
from fastdims.ops.self_attention import LayerWeights, conditional_self_attention

__all__ = [
    "LayerWeights",
    "additive_attention",
    "bilstm",
    "co_attention",
    "conditional_self_attention",
    "copy_distribution",
    "coverage_loss",
    "pointer_generator_loss",
    "pointer_generator_topk",
    "use_backend",
]
