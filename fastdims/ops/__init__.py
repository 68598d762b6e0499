"""Fused ops: Triton kernels on a GPU, and the same algebra in PyTorch elsewhere."""

from fastdims.ops.dispatch import use_backend

__all__ = ["use_backend"]
