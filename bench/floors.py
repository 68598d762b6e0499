"""The least work of each job at a workload's true lengths, for its distance from the hardware's limit."""

import torch

from bench.measure import Work
from fastdims.model.batch import Batch
from fastdims.model.config import PAD, DIMSConfig

BACKWARD = 3  # a product's gradient is two more of its size


def projection(tokens: int, width: int, vocabulary: int, dtype: torch.dtype, passes: int = 1) -> Work:
    return Work(
        2 * tokens * width * vocabulary * passes,
        (tokens + vocabulary) * width * dtype.itemsize * min(passes, 2),
    )


def bilstm(tokens: int, inputs: int, hidden: int) -> int:
    return 2 * tokens * 8 * hidden * (inputs + hidden)


def encoders(batch: Batch, config: DIMSConfig) -> int:
    size, words, frames = config.hidden_size, int(batch.source_length.sum()), int(batch.frame_count.sum())
    features = 2 * frames * config.frame_feature_size * 2 * size
    recurrences = bilstm(words, config.embedding_size, size) + bilstm(frames, 2 * size, size)
    return recurrences + features


def decoder(steps: torch.Tensor, batch: Batch, config: DIMSConfig) -> int:
    """For `steps` [B] of each article: with its keys, without the projection onto the vocabulary."""
    size = config.hidden_size
    weights = 4 * size * (config.embedding_size + 3 * size) + 4 * size * size
    keys = 4 * size * size * batch.source_length
    return 2 * int((keys + steps * (weights + 3 * size * batch.source_length)).sum())


def training_step(batch: Batch, config: DIMSConfig, dtype: torch.dtype) -> Work:
    """The bytes are Adagrad's: the output matrix and its sums of squares, read and written in fp32."""
    steps, matrix = (batch.target != PAD).sum(1), config.hidden_size * config.vocab_size
    output = projection(int(steps.sum()), config.hidden_size, config.vocab_size, dtype, BACKWARD)
    return Work(
        output.operations + BACKWARD * (encoders(batch, config) + decoder(steps, batch, config)),
        output.bytes + 16 * matrix,
    )


def search(batch: Batch, config: DIMSConfig, beams: int, length: int, dtype: torch.dtype) -> Work:
    """Each step needs the last one's words, so each reads the output matrix anew. The first has one beam."""
    articles, size, vocabulary = len(batch.source), config.hidden_size, config.vocab_size
    beam_steps = 1 + beams * (length - 1)
    steps = torch.full_like(batch.source_length, beam_steps)
    scans = projection(articles * beam_steps, size, vocabulary, dtype).operations
    return Work(
        scans + encoders(batch, config) + decoder(steps, batch, config),
        length * projection(articles * beams, size, vocabulary, dtype).bytes,
    )
