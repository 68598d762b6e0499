"""What loading any pretrained model needs: the optional packages, a device, a precision and short errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from safetensors import SafetensorError

from fastdims.errors import InputError


def optional(module: str) -> Any:
    """Imports a package of the `concepts` extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"this needs {error.name}: install fastdims with its [concepts] extra") from error


def load_whole(model_class: Any, name: str, dtype: torch.dtype) -> Any:
    """transformers fills in missing weights at random, which would give nonsense with no error."""
    model, report = model_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise InputError(f"{name} lacks {len(missing)} weights of its model, such as {min(missing)}")
    return model


@contextmanager
def loading(name: str, kind: str) -> Iterator[Any]:
    """Yields transformers, kept quiet, and turns its page-long complaints about a model into one line."""
    transformers = optional("transformers")
    chatter = transformers.utils.logging
    verbosity, bars = chatter.get_verbosity(), chatter.is_progress_bar_enabled()
    chatter.set_verbosity_error()
    if not sys.stderr.isatty():
        chatter.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {name} as {kind}: {cause}") from error
    finally:
        chatter.set_verbosity(verbosity)
        if bars:
            chatter.enable_progress_bar()
