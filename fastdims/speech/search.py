"""Greedy decoding of a batch of windows, and the time of each token."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastdims.speech.whisper import Decoder

POSITION_SECONDS = 0.02
"""What one position of the encoder stands for."""

_LOOP_REPEATS = 4
_LOOP_TOKENS = 24  # fewer are no loop, since people do say "no, no, no, no"


@dataclass
class Hypothesis:
    """What Whisper wrote for a window."""

    tokens: list[int] = field(default_factory=list)
    """Without the end mark. A loop is left at its first round."""
    attention: list[Tensor] = field(default_factory=list)
    """[positions] for each token, and then for the end mark."""
    log_probabilities: list[float] = field(default_factory=list)
    """Likewise."""
    finished: bool = False
    """False if it was stopped in a loop or at the model's longest text."""

    def boundaries(self, seconds: float) -> np.ndarray:
        """Aligns it with a window of this length.

        Returns:
            [tokens + 1], in seconds: when each token starts, and when the last ends.
        """
        positions = max(round(seconds / POSITION_SECONDS), 1)
        attention = torch.stack(self.attention)[:, :positions].cpu().numpy()
        shares = attention / np.linalg.norm(attention, axis=0).clip(min=1e-12)
        return best_partition(shares) * POSITION_SECONDS


def best_partition(scores: np.ndarray) -> np.ndarray:
    """Gives each row a run of columns, in order, so that the sum of their scores is largest.

    Args:
        scores: [rows, columns].

    Returns:
        [rows], the first column of each run. A run may be empty.

    Example:
        >>> best_partition(np.array([[1, 1, 0], [0, 0, 1]]))
        array([0, 2])
    """
    sums = np.pad(scores.cumsum(axis=1, dtype=np.float64), ((0, 0), (1, 0)))
    gains = np.zeros_like(sums)  # of starting a row at each column, apart from the sum up to its end
    best = sums[0]
    for row in range(1, len(sums)):
        gains[row] = best - sums[row]
        best = np.maximum.accumulate(gains[row]) + sums[row]
    starts, end = np.zeros(len(sums), int), scores.shape[1]
    for row in range(len(sums) - 1, 0, -1):
        starts[row] = end = int(gains[row, : end + 1].argmax())
    return starts


def greedy_search(decoder: Decoder, prompt: list[int], end: int, banned: Tensor) -> list[Hypothesis]:
    """Writes the likeliest token until each window is done.

    Args:
        decoder: One that has read nothing yet.
        prompt: The tokens that every row starts from.
        end: The end mark. Those after it are marks too, and are never written.
        banned: The ids of other tokens that are never written.

    Returns:
        A hypothesis for each of the decoder's rows.
    """
    hypotheses = [Hypothesis() for _ in decoder.windows]
    active = hypotheses
    tokens = torch.tensor([prompt] * len(active), device=banned.device)
    for _ in range(decoder.whisper.config.max_target_positions - len(prompt)):
        step = decoder(tokens)
        logits = step.logits[:, : end + 1].index_fill_(1, banned, -torch.inf)
        log_probabilities, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
        written = zip(tokens[:, 0].tolist(), log_probabilities[:, 0].tolist(), step.attention, strict=True)
        going = [row for row, token in enumerate(written) if _extend(active[row], *token, end=end)]
        if not going:
            break
        if len(going) < len(active):
            rows = torch.tensor(going, device=tokens.device)
            decoder.keep(rows)
            active, tokens = [active[row] for row in going], tokens[rows]
    for hypothesis in hypotheses:
        if not hypothesis.finished:  # its last token stands in for the end mark
            hypothesis.tokens.pop()
    return hypotheses


def _extend(hypothesis: Hypothesis, token: int, log_probability: float, attention: Tensor, end: int) -> bool:
    """Whether it goes on after this token."""
    hypothesis.attention.append(attention)
    hypothesis.log_probabilities.append(log_probability)
    if token == end:
        hypothesis.finished = True
        return False
    hypothesis.tokens.append(token)
    if repeated := _repeated_tail(hypothesis.tokens):
        kept = len(hypothesis.tokens) - repeated + 1
        del hypothesis.tokens[kept:], hypothesis.attention[kept:], hypothesis.log_probabilities[kept:]
    return not repeated


def _repeated_tail(tokens: list[int]) -> int:
    """If the tokens end in a loop, how many come after its first round. Else 0."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        if tokens[-1] == tokens[-1 - period]:
            length = max(period * _LOOP_REPEATS, _LOOP_TOKENS)
            if length <= len(tokens) and tokens[period - length :] == tokens[-length:-period]:
                while length < len(tokens) and tokens[-length - 1] == tokens[period - length - 1]:
                    length += 1
                return length - period
    return 0
