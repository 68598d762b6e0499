"""Attention for BART and DistilBART, where most of a summary's time goes. The results are the library's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastdims.backbones.loading import optional

_NAME = "fastdims"


def install(model: Any) -> None:
    """Gives a BART this attention, and makes any model reorder less of its cache."""
    if model.config.model_type == "bart":
        transformers = optional("transformers")
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, transformers.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_NAME)
        _library_attention()  # imported now, so that no search waits for another thread's loading
    model._reorder_cache = _reorder_self_attention


@contextmanager
def shared_by_beams(model: Any, beams: int) -> Iterator[None]:
    """The search copies a text's states for each beam. This projects, stores and reads just one copy."""

    def one_copy(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"key_value_states": kwargs["key_value_states"][::beams]}

    with ExitStack() as hooks:
        for layer in model.get_decoder().layers if model.config.model_type == "bart" else ():
            hooks.enter_context(layer.encoder_attn.register_forward_pre_hook(one_copy, with_kwargs=True))
        yield


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """From [B, H, L, D] to [B, L, H, D]. The mask is true where a key counts."""
    rows, heads, length, width = query.shape
    if (beams := rows // len(key)) > 1:  # a text's beams become its queries
        query = query.unflatten(0, (-1, beams)).transpose(1, 2).flatten(2, 3)
        mask = None if mask is None else mask[::beams, :, :1]
    causal = module.is_causal and length > 1
    if query.is_cpu and query.dtype == torch.bfloat16 and not causal and not options.get("dropout"):
        # Here two plain products take from a half to a quarter of the time of torch's fused attention.
        scores = (query * options["scaling"]) @ key.mT
        if mask is not None:
            scores += torch.where(mask, 0, -torch.inf).to(scores.dtype)
        output = (scores.softmax(-1) @ value).transpose(1, 2)
    else:
        output, _ = _library_attention()(module, query, key, value, mask, **options)
    return output.reshape(rows, length, heads, width), None


@cache
def _library_attention() -> Any:
    return optional("transformers.integrations.sdpa_attention").sdpa_attention_forward


def _reorder_self_attention(past: Any, beams: Tensor) -> Any:
    """In any model, a text's beams have the same cross-attention keys and values, which can stay put."""
    past.self_attention_cache.reorder_cache(beams)
    return past
