"""Which implementation of an op runs, and how an op is made known to torch."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fastdims import native

Function = TypeVar("Function", bound=Callable[..., Any])
Backend = Literal["auto", "torch", "triton"]

_LIBRARY = torch.library.Library("fastdims", "DEF")
_SHARED_MEMORY_WITHOUT_GPU = 227 * 1024  # the interpreter stands in for an H100
forced: Backend = "auto"


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Forces the PyTorch path or the Triton kernels, in every thread.

    Args:
        backend: "torch", "triton", or "auto" for the default choice, which on the CPU is the C++ kernels.
            There, "triton" needs `TRITON_INTERPRET=1`.

    Returns:
        A context manager.

    Example:
        >>> with use_backend("torch"):
        ...     overlap = fastdims.ops.coverage_loss(torch.rand(2, 4, 9))
    """
    global forced
    if backend not in ("auto", "torch", "triton"):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', not {backend!r}")
    previous, forced = forced, backend
    try:
        yield
    finally:
        forced = previous


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Traced by the compiler of torch 2.11, torch's own function says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def runs_natively(tensor: Tensor) -> bool:
    """Whether the C++ kernels take work on this tensor: float32 on the CPU, with no backend forced."""
    if is_exporting():  # the exported graph must run without fastdims
        return False
    return forced == "auto" and tensor.is_cpu and tensor.dtype == torch.float32 and native.is_loaded()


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

    `fake` makes its outputs without computing them, from those of the arguments that it names. See
    `register_gradient`. Unlike `torch.library.custom_op`, the first call does not import the compiler.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")

        def run(*arguments: Any) -> Any:
            device_type = arguments[0].device.type
            if not torch.is_autocast_enabled(device_type):
                return function(*arguments)
            with torch.autocast(device_type, enabled=False):
                return function(*arguments)

        def run_fake(*arguments: Any) -> Any:
            named, wanted = dict(zip(_parameters(function), arguments, strict=True)), _parameters(fake)
            if not named.keys() >= set(wanted):
                return fake(*arguments)
            return fake(**{parameter: named[parameter] for parameter in wanted})

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdims::{name}", run_fake, lib=_LIBRARY)
        return getattr(torch.ops.fastdims, name).default

    return register


def register_gradient(
    op: Any, backward: Callable[..., Any], *, outputs: Sequence[str], gradients: Sequence[str] = ()
) -> None:
    """Makes `backward` the gradient of a custom op, with everything matched by name.

    Args:
        op: From `custom_op`.
        backward: A function or a custom op. Each of its parameters is one of these:
            an input or output of `op`, which is then saved;
            `d_<output>`, that output's gradient, or None where nothing used it;
            `needs_<input>`, whether that input needs a gradient.
            An output with no `d_<output>` is not differentiable.
        outputs: The names of what `op` returns.
        gradients: The inputs whose gradients `backward` returns, in its order. Leave it out if `backward`
            returns a dict by input. Those that are not needed are dropped.
    """
    input_names, parameters = _parameters(op), _parameters(backward)
    known = {*input_names, *outputs}
    known |= {f"d_{name}" for name in outputs} | {f"needs_{name}" for name in input_names}
    if unknown := set(parameters) - known:
        raise ValueError(f"{op} has nothing for the gradient's parameters {sorted(unknown)}")

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = dict(zip(outputs, [output] if isinstance(output, Tensor) else output, strict=True))
        named = dict(zip(input_names, inputs, strict=True)) | results
        _save_by_name(ctx, {name: named[name] for name in parameters if name in named})
        constant = [result for name, result in results.items() if f"d_{name}" not in parameters]
        ctx.mark_non_differentiable(*tree_leaves(constant))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        needs = dict(zip(input_names, ctx.needs_input_grad, strict=True))
        available = _saved_by_name(ctx)
        available |= {f"d_{name}": gradient for name, gradient in zip(outputs, upstream, strict=True)}
        available |= {f"needs_{name}": any(tree_leaves(needed)) for name, needed in needs.items()}
        results = backward(**{name: available[name] for name in parameters})
        if not isinstance(results, Mapping):
            results = dict(zip(gradients, [results] if isinstance(results, Tensor) else results, strict=True))
        return tuple(results.get(name) if needed else None for name, needed in needs.items())

    torch.library.register_autograd(op, differentiate, setup_context=save)


def _parameters(function: Any) -> list[str]:
    if hasattr(function, "_schema"):
        return [argument.name for argument in function._schema.arguments]
    return list(inspect.signature(function).parameters)


def _save_by_name(ctx: Any, values: dict[str, Any]) -> None:
    """Tensors, also those in lists, go through `save_for_backward`, so that its hooks and checks apply."""
    leaves, ctx.structure = tree_flatten(values)
    ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _saved_by_name(ctx: Any) -> dict[str, Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return tree_unflatten(
        [constant if tensor is None else tensor for tensor, constant in pairs], ctx.structure
    )
