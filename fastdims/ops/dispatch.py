"""Which implementation of an op runs, and how an op is made known to torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

Backend = Literal["auto", "torch", "triton"]

_LIBRARY = torch.library.Library("fastdims", "DEF")
_SHARED_MEMORY_WITHOUT_GPU = 227 * 1024  # the interpreter stands in for an H100
forced: Backend = "auto"


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Force the PyTorch path or the kernels, in every thread. On the CPU these need TRITON_INTERPRET=1."""
    global forced
    if backend not in ("auto", "torch", "triton"):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', not {backend!r}")
    previous, forced = forced, backend
    try:
        yield
    finally:
        forced = previous


def shared_memory(tensor: Tensor) -> int:
    """The bytes that one program of a kernel can have on the tensor's GPU."""
    if not tensor.is_cuda:
        return _SHARED_MEMORY_WITHOUT_GPU
    properties: Any = torch.cuda.get_device_properties(tensor.device)
    return properties.shared_memory_per_block_optin


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, the tensors in its type, as a matrix product would take them."""
    device_type = tensors[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors)


def accumulator_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def custom_op(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as `torch.ops.fastdims.<its name>`, opaque to torch.compile and to autocast.

    `fake` makes its outputs without computing them. Pass the result to `torch.library.register_autograd`
    for a gradient. Unlike `torch.library.custom_op`, the first call does not import the compiler.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")

        def run(*arguments: Any) -> Any:
            device_type = arguments[0].device.type
            if not torch.is_autocast_enabled(device_type):
                return function(*arguments)
            with torch.autocast(device_type, enabled=False):
                return function(*arguments)

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdims::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.fastdims, name).default

    return register
