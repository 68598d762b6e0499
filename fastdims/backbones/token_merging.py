"""A quicker and rougher embedding from SigLIP's image encoder, by merging patches that look alike.

The method is Token Merging (Bolya et al., ICLR 2023). It needs no training.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MERGED_AT = {1 / 12: 0.3, 2 / 12: 0.3, 4 / 12: 0.28, 6 / 12: 0.28, 8 / 12: 0.25}
"""By depth in the encoder, the share of the remaining tokens that go."""


def roughly_pooled(vision_model: Any, pixels: Tensor) -> Tensor:
    """Run the encoder on fewer and fewer tokens, in under half of its usual time.

    Args:
        vision_model: A `SiglipVisionModel` of transformers.
        pixels: [N, 3, side, side], preprocessed.

    Returns:
        [N, D]: close to its `pooler_output`.

    Example:
        >>> roughly_pooled(model.vision_model, processor(images=images, return_tensors="pt").pixel_values)
    """
    layers = vision_model.encoder.layers
    shares = {round(depth * len(layers)): share for depth, share in _MERGED_AT.items()}
    tokens = vision_model.embeddings(pixels)
    patch_count = tokens.shape[1]
    sizes, bias = torch.ones(tokens.shape[:2], device=tokens.device), None
    for depth, layer in enumerate(layers):
        if depth and depth in shares:
            tokens, sizes = _merged(tokens, sizes, count=int(shares[depth] * tokens.shape[1]))
            bias = sizes.log().to(tokens.dtype)[:, None, None]  # a token is attended to as its patches were
        tokens = layer(tokens, bias)
    # The pooling head takes no such bias, so each token is repeated for its patches.
    patches = tokens.flatten(0, 1).repeat_interleave(sizes.flatten().long(), dim=0)
    return vision_model.head(vision_model.post_layernorm(patches.unflatten(0, (-1, patch_count))))


def _merged(tokens: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Adds `count` of the even tokens [N, L, C] to the odd ones most like them. `sizes` are in patches."""
    centred = F.normalize(tokens - tokens.mean(1, keepdim=True), dim=2)
    likeness, partner = (centred[:, ::2] @ centred[:, 1::2].mT).max(2)
    order = likeness.argsort(dim=1, descending=True, stable=True)
    going, staying = order[:, :count], order[:, count:]
    sums = torch.cat([tokens * sizes[..., None], sizes[..., None]], dim=2)
    rows = torch.arange(len(tokens), device=tokens.device)[:, None]
    even, odd = sums[:, ::2], sums[:, 1::2]
    targets = partner[rows, going][..., None].expand(-1, -1, sums.shape[2])
    sums = torch.cat([even[rows, staying], odd.scatter_add(1, targets, even[rows, going])], dim=1)
    return (sums[..., :-1] / sums[..., -1:]).to(tokens.dtype), sums[..., -1]
