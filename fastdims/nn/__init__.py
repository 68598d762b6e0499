"""Modules over the fused ops, usable in any model."""

from fastdims.nn.attention import AdditiveAttention, CoAttention, ConditionalSelfAttention
from fastdims.nn.beam_search import Beams, Hypotheses, beam_search
from fastdims.nn.bilstm import BiLSTM
from fastdims.nn.pointer_generator import PointerGenerator
from fastdims.settings import SearchSettings

__all__ = [
    "AdditiveAttention",
    "Beams",
    "BiLSTM",
    "CoAttention",
    "ConditionalSelfAttention",
    "Hypotheses",
    "PointerGenerator",
    "SearchSettings",
    "beam_search",
]
