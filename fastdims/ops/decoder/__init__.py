"""The DIMS decoder: over a whole summary for training, and a step at a time for beam search."""

from fastdims.ops.decoder.bundles import AttentionWeights, Memory, StepWeights
from fastdims.ops.decoder.sequence import attention_decoder
from fastdims.ops.decoder.step import DecoderStepper

__all__ = ["AttentionWeights", "DecoderStepper", "Memory", "StepWeights", "attention_decoder"]
