"""Loading pretrained models: one at a time, with no code fetched, and with other threads left undisturbed."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdims.errors import InputError
from fastdims.io.keys import model_state

T = TypeVar("T")

LOADING = threading.RLock()
"""Held while timm, transformers or open_clip is imported or builds a model: none of that is thread-safe."""

_RANDOM_FILLS = {Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}
_RANDOM_FACTORIES = {torch.rand, torch.randn}


class loaded_once(cached_property[T]):
    """A `cached_property` for a model. Threads that ask for it together get the same one."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        with LOADING:  # once the value is stored, Python no longer calls this
            return super().__get__(instance, owner)


class without_random_weights(TorchFunctionMode):
    """Within it, this thread's new modules start from zeros and draw nothing from torch's generator.

    It is for networks whose weights are about to be replaced. The meta device would lose their computed
    buffers, and `fork_rng` would rewind the generator under other threads.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS:
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        if func in _RANDOM_FACTORIES:
            return torch.zeros(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
        return func(*args, **kwargs)


def optional(module: str) -> Any:
    """Imports a package of the `concepts` extra, or raises an InputError that says how to install it."""
    try:
        with LOADING:
            return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"this needs {error.name}: install fastdims with its [concepts] extra") from error


@contextmanager
def loading(name: str, kind: str) -> Iterator[Any]:
    """Holds `LOADING`, keeps transformers quiet, and turns its page-long errors into one line.

    Args:
        name: The model's folder or Hub name, for the message.
        kind: What it is wanted as, such as "a summariser".

    Yields:
        The transformers module.
    """
    with LOADING, _quiet(transformers := optional("transformers")):
        try:
            yield transformers
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load {name} as {kind}: {cause}") from error


def load_part(auto_class: Any, name: str, **options: Any) -> Any:
    """A config, tokenizer or processor. One that needs code from the model's repository is refused."""
    if "@" in str(name) and not Path(name).exists():
        name, _, options["revision"] = name.partition("@")
    return auto_class.from_pretrained(name, trust_remote_code=False, **options)


def state_before_use(name: str) -> Any:
    """The `model_state` of a model that is downloaded when it is first needed, which may be never.

    Its config is fetched now, or its state would change at that first use.
    """
    if model_state(name) is None:
        with suppress(InputError), loading(name, "a model") as transformers:
            load_part(transformers.AutoConfig, name)
    return model_state(name)


def load_tokenizer(name: str) -> Any:
    """A tokenizer that threads can share, as long as no call asks it to pad or truncate: see `tokenized`."""
    tokenizer = load_part(optional("transformers").AutoTokenizer, name)
    tokenizer("")  # the first call turns off any padding or truncation that its file sets
    return tokenizer


def tokenized(tokenizer: Any, texts: list[str], length: int | None = None) -> Any:
    """Token ids and their mask, padded to `length` or to the longest text.

    Asking the tokenizer itself to pad would change its state under other threads.
    """
    padding = "max_length" if length else "longest"
    return tokenizer.pad(tokenizer(texts), padding=padding, max_length=length, return_tensors="pt")


def load_whole(auto_class: Any, name: str, dtype: torch.dtype) -> Any:
    """A transformers model with all of its weights. Call it within `loading`.

    Args:
        auto_class: Such as `transformers.AutoModel`.
        name: A folder or a Hub name.
        dtype: The floating type of its weights.

    Returns:
        The model, on the CPU.
    """
    config = load_part(optional("transformers").AutoConfig, name)
    if getattr(config, "quantization_config", None):  # several quantizers fetch their kernels
        raise InputError(f"{name} is quantized: name the model that it was made from")
    model, report = load_part(
        auto_class,
        name,
        config=config,
        # transformers makes this type the default of the whole process while it builds the model.
        dtype=torch.promote_types(dtype, torch.get_default_dtype()),
        # Either could otherwise fetch a kernel from the Hub.
        use_kernels=False,
        attn_implementation=None,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:  # transformers fills them in at random, with no error
        raise InputError(f"{name} lacks {len(missing)} weights of its model, such as {min(missing)}")
    _cast(model, dtype)
    return model


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Leaves in float32 what transformers would: rotary frequencies, and the layers that the model lists."""
    exact = ["inv_freq", *(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        exact += model._keep_in_fp32_modules or ()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and not any(part in name for part in exact):
            tensor.data = tensor.data.to(dtype)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hides this thread's warnings and, off a terminal, its progress bars. Other threads keep theirs."""
    thread, chatter = threading.get_ident(), transformers.utils.logging

    def shows(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    def make_bar(factory: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
        if threading.get_ident() == thread and not sys.stderr.isatty():
            return factory(*args, **options | {"disable": True})
        return users_hook(factory, args, options) if users_hook else factory(*args, **options)

    with ExitStack() as undo:
        for handler in chatter.get_logger().handlers:
            handler.addFilter(shows)
            undo.callback(handler.removeFilter, shows)
        users_hook = None  # another thread may make a bar before the next line has returned
        users_hook = chatter.set_tqdm_hook(make_bar)
        undo.callback(chatter.set_tqdm_hook, users_hook)
        yield
