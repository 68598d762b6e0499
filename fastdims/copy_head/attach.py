"""Gives a model a copy head, and finds the class that loads one."""

import os
from typing import Any

from torch import nn

from fastdims.backbones.loading import load_part, optional
from fastdims.copy_head.model import CopyHeadMixin, class_with_copy_head


def with_copy_head(
    model: nn.Module | str | os.PathLike[str], *, label_smoothing: float | None = None, **loading: Any
) -> Any:
    """Makes an encoder-decoder of transformers a pointer-generator, which can copy tokens of its input.

    The model gives the same loss and text as before until it is trained. Its `forward` and `generate` also
    take `source_ids` [B, S], which are needed only where there are no `input_ids`. In training mode, a call
    with `labels` makes no logits, unless it says `skip_logits=False`.

    Args:
        model: A model such as BART, T5, mBART or Pegasus, which is changed in place. Or a folder or a Hub
            name, which is loaded with its copy head if it was saved with one.
        label_smoothing: The share of the loss that goes to the whole vocabulary, as in `F.cross_entropy`.
            By default 0, or what the model was saved with.
        **loading: For a folder or a Hub name, the options of `from_pretrained`, such as `dtype`.

    Returns:
        The model, still an instance of its own class, with the new weights in `copy_head`.

    Raises:
        ValueError: The model cannot take a copy head, or was loaded without the one that it was saved with.

    Example:
        >>> model = fastdims.with_copy_head(AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-base"))
        >>> model(**tokenizer(article, text_target=title, return_tensors="pt")).loss.backward()
        >>> model.save_pretrained("headlines")
        >>> model = fastdims.with_copy_head("headlines")
    """
    if label_smoothing is not None and not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    if loading and isinstance(model, nn.Module):
        raise TypeError(f"{', '.join(loading)}: only for a model that is given by its folder or Hub name")
    loaded: Any = model if isinstance(model, nn.Module) else _load(os.fspath(model), loading)
    if not isinstance(loaded, CopyHeadMixin):
        _check(loaded)
        loaded.__class__ = class_with_copy_head(loaded.__class__)
        loaded.add_copy_head()
    if label_smoothing is not None:
        loaded.config.copy_head["label_smoothing"] = label_smoothing
    return loaded


def has_copy_head(config: Any) -> bool:
    """Says whether a model has a copy head, or was saved with one.

    Args:
        config: The model's transformers config.

    Returns:
        True if the model needs `source_ids` beside `encoder_outputs`.

    Example:
        >>> has_copy_head(with_copy_head("facebook/bart-base").config)
        True
    """
    return hasattr(config, "copy_head")


def model_class(config: Any) -> Any:
    """Finds the class that loads a saved encoder-decoder, with its copy head if it has one.

    Args:
        config: The saved transformers config.

    Returns:
        A class with `from_pretrained`, which runs no code from the model's folder.

    Example:
        >>> model = model_class(AutoConfig.from_pretrained("headlines")).from_pretrained("headlines")
    """
    transformers = optional("transformers")
    if not has_copy_head(config):
        return transformers.AutoModelForSeq2SeqLM
    return class_with_copy_head(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)])


def _load(name: str, options: dict[str, Any]) -> Any:
    config = options.get("config") or load_part(optional("transformers").AutoConfig, name, **options)
    return load_part(model_class(config), name, **options)


def _check(model: Any) -> None:
    """Refuses, before anything is changed, a model whose loss or text the head would get wrong."""
    config = getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        reason = "it is not an encoder-decoder of transformers that reads tokens"
    elif type(layer := getattr(model, "lm_head", None)) is not nn.Linear or layer.bias is not None:
        reason = "it has no lm_head that is a plain nn.Linear with no bias"
    elif not getattr(config, "share_encoder_decoder_embeddings", True):
        reason = "its source and its target have different vocabularies"
    elif hasattr(config, "num_experts") or hasattr(config, "ngram"):
        reason = "its loss has other terms than that of the next token"
    elif "forward" in vars(model):
        reason = "its forward has been wrapped. Add the head before a Trainer or a device map takes the model"
    elif has_copy_head(config):
        reason = (
            "it was saved with one, which its loader left out. "
            f"Load it with fastdims.with_copy_head({config.name_or_path!r})"
        )
    else:
        return
    raise ValueError(f"{type(model).__name__} cannot take a copy head: {reason}")
