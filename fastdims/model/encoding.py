"""What the encoders hand to the two generators."""

from typing import NamedTuple

from torch import Tensor


class Encoding(NamedTuple):
    """A field is None where the batch, or an ablation, leaves it out."""

    mean_word: Tensor | None  # the mean of e(x_t) [B, E]
    previous: Tensor | None  # e(y_{t-1}) [B, T, E]
    words: Tensor  # h^x_t [B, S, 2H]
    article: Tensor  # h^x_{T_d} [B, 2H]
    frames: Tensor | None = None  # M^i_j [B, G, segment_length, 2H]
    segments: Tensor | None = None  # S^i_{T_f} [B, G, 2H]
    conditional_segments: Tensor | None = None  # S^c_i
    video_aware_words: Tensor | None = None  # eq. 9
    article_aware_segments: Tensor | None = None  # eq. 10
