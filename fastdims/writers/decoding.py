"""How a pretrained summariser searches: by the user's settings, or else by the checkpoint's own."""

from typing import Any

from fastdims.settings import Decoding

_PLACEHOLDER_LENGTH = 20  # transformers' default, which checkpoints hold if they were not tuned to summarise
_USUAL_LENGTH = 142  # BART's for news


def generation_options(wanted: Decoding, own: Any, longest: int) -> dict[str, Any]:
    """The keywords of `generate`, given the model's generation config and its decoder's length."""
    min_length, max_length = own.min_length or 0, own.max_length or _USUAL_LENGTH
    if wanted.min_length is not None:  # the user's minimum wins over the checkpoint's maximum
        min_length, max_length = wanted.min_length, max(max_length, wanted.min_length + 1)
    max_length = min(wanted.max_length or max_length, longest)
    options = {
        "num_beams": wanted.beams or own.num_beams or 1,
        "min_length": min(min_length, max_length - 1),
        "max_length": max_length,
        "length_penalty": wanted.length_penalty,
        "no_repeat_ngram_size": wanted.no_repeat_ngram,
        "do_sample": False,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }
    if options["num_beams"] == 1:  # transformers complains of any other values
        options |= {"early_stopping": False, "length_penalty": 1}
    return {name: value for name, value in options.items() if value is not None}


def task_settings(config: Any) -> dict[str, Any]:
    """What a model's config says of summarising. T5 keeps its prefix and its whole search there."""
    return (getattr(config, "task_specific_params", None) or {}).get("summarization", {})


def gather_own_settings(model: Any) -> None:
    """Puts all that a checkpoint says of its search in its generation config, with lengths said one way."""
    own = model.generation_config
    if own.max_length == _PLACEHOLDER_LENGTH:
        own.max_length = None
    # These would override any length that the user asks for. They leave out the start mark.
    if own.max_new_tokens is not None:
        own.max_length, own.max_new_tokens = own.max_new_tokens + 1, None
    if own.min_new_tokens is not None:
        own.min_length, own.min_new_tokens = own.min_new_tokens + 1, None
    for name, value in task_settings(model.config).items():
        if hasattr(own, name) and getattr(own, name) is None:
            setattr(own, name, value)
