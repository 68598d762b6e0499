"""The copy head's weights and arithmetic.

With h the decoder's state after a layer norm, e the encoder's states and z the model's own logits,

    attention = softmax(e Q h / sqrt(D)),    odds = (g . h + b)^2,
    P(w) = (softmax(z)_w + odds * sum_i attention_i [source_i = w]) / (1 + odds).

This is the mixture of See et al. (2017) with p_gen = 1 / (1 + odds). A sigmoid gate that starts shut is
saturated, and can stay shut for good. A square is shut at zero, from where a step either way opens it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims import ops

IGNORED_LABEL = -100

_INITIAL_GATE_BIAS = 1e-6  # odds of 1e-12 are lost in rounding, but exactly 0 would have no gradient
_LOG_2 = math.log(2)


class Pointer(NamedTuple):
    """Where each step of the decoder would copy from, and how much it wants to."""

    attention: Tensor
    """[B, T, S], zero on padding."""
    odds: Tensor
    """[B, T], of copying against generating."""
    source_ids: Tensor
    """[B, S]."""

    def loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, label_smoothing: float
    ) -> Tensor:
        """The summed loss of `labels` [B, T] under an output layer, with no [B, T, V] tensor."""
        total = ops.pointer_generator_loss(
            hidden,
            weight,
            bias,
            **self._even_mixture(),
            target=labels,
            ignore_index=IGNORED_LABEL,
            reduction="sum",
            label_smoothing=label_smoothing,
        )
        log_total_mass = (self.odds.log1p() - _LOG_2).where(labels != IGNORED_LABEL, 0)
        return total + (1 - label_smoothing) * log_total_mass.sum()

    def mix(self, logits: Tensor) -> Tensor:
        """Logits [B, T, V] of the mixture. Tokens that are not in the source keep theirs.

        Log-probabilities would not do: a repetition penalty depends on a logit's sign and size.
        """
        mixed = ops.copy_distribution(logits, **self._even_mixture(), extended_size=logits.shape[2])
        return mixed + (logits.to(mixed.dtype).logsumexp(2, keepdim=True) + _LOG_2)

    def _even_mixture(self) -> dict[str, Tensor]:
        """The ops' arguments for P(w) (1 + odds) / 2.

        The odds scale the attention, whose gradient is exact. That of a gate logit is a difference of two
        probabilities, which both round to 1 while the gate is shut.
        """
        return {
            "gate_logit": torch.zeros_like(self.odds),
            "attention": self.attention * self.odds[..., None],
            "source_ids": self.source_ids,
        }


class CopyHead(nn.Module):
    """One head of attention and a gate. Its keys are the encoder's states, so a search caches nothing."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.query_weight = nn.Parameter(torch.empty(width, width, device=device, dtype=dtype))
        self.gate_weight = nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.gate_bias = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.query_weight)
        nn.init.zeros_(self.gate_weight)
        nn.init.constant_(self.gate_bias, _INITIAL_GATE_BIAS)

    def forward(
        self, hidden: Tensor, encoder_states: Tensor, source_ids: Tensor, source_mask: Tensor | None
    ) -> Pointer:
        """From hidden [B, T, D], encoder_states [B, S, D], and ids and mask [B, S]."""
        width, exact = hidden.shape[2], torch.promote_types(hidden.dtype, torch.float32)
        # Autocast would round the gate, and copy the encoder's states at each step of a search.
        with torch.autocast(hidden.device.type, enabled=False):
            # Normalised, the head learns at one pace however the model scales its states.
            features = F.layer_norm(hidden.to(exact), [width])
            odds = (features @ self.gate_weight.to(exact) + self.gate_bias).square()
            query = F.linear(features.to(self.query_weight.dtype), self.query_weight) / math.sqrt(width)
            scores = (query.to(encoder_states.dtype) @ encoder_states.mT).to(exact)
        if source_mask is not None:
            scores = scores.masked_fill(source_mask[:, None] == 0, torch.finfo(exact).min)
        return Pointer(attention=scores.softmax(2), odds=odds, source_ids=source_ids)
