"""Modules over the fused ops, usable in any model."""

from fastdims.nn.attention import AdditiveAttention, CoAttention, ConditionalSelfAttention

__all__ = ["AdditiveAttention", "CoAttention", "ConditionalSelfAttention"]
