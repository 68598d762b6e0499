"""Fused ops: Triton kernels on a GPU, and the same algebra in PyTorch elsewhere."""

from fastdims.ops.additive_attention import additive_attention
from fastdims.ops.co_attention import co_attention
from fastdims.ops.dispatch import use_backend
from fastdims.ops.self_attention import LayerWeights, conditional_self_attention

__all__ = ["LayerWeights", "additive_attention", "co_attention", "conditional_self_attention", "use_backend"]
