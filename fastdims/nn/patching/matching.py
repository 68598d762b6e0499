"""Decides whether a fast form computes what a module computes. Forks change code and keep the names."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastdims.nn.patching.fast_form import FastForm, with_form
from fastdims.ops.dispatch import use_backend

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TOLERANCE = 1e-3  # of a tensor's largest value


class Mismatch(Exception):
    """Why a module is left as it is."""


def matching_form(module: nn.Module, forms: Sequence[type[FastForm]]) -> type[FastForm]:
    """The first of `forms` that agrees with `module`. They are versions of one class."""
    _check_structure(module, forms[0])
    names = list(inspect.signature(module.forward).parameters)
    forms = [form for form in forms if list(inspect.signature(form.forward).parameters) == ["self", *names]]
    if not forms:
        raise Mismatch(f"its forward takes ({', '.join(names)}), as no known version does")

    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        use_backend("torch"),
    ):
        torch.default_generator.manual_seed(0)
        failures = []
        for form in forms:
            try:
                if _agrees(_with_random_weights(module), form):
                    return form
            except Exception as error:  # another repository's code can raise anything
                failures.append(f"{type(error).__name__}: {error}".splitlines()[0])
    if len(failures) == len(forms):
        raise Mismatch(f"it could not be tried on the CPU ({failures[0]})")
    raise Mismatch("on a trial input, its outputs or gradients differ from those of every known version")


def _check_structure(module: nn.Module, form: type[FastForm]) -> None:
    if "forward" in vars(module):
        raise Mismatch("something else has replaced its forward")
    for name, required in form.settings.items():
        if (value := getattr(module, name, None)) != required:
            raise Mismatch(f"its {name} is {value!r}, not {required!r}")
    for name, kind in form.layers.items():
        if type(getattr(module, name, None)) is not kind:
            raise Mismatch(f"it has no plain torch.nn.{kind.__name__} called {name}")
    for name, child in module.named_children():
        is_layer = next(child.children(), None) is None
        if is_layer and ("forward" in vars(child) or any(getattr(child, hooks) for hooks in _HOOKS)):
            raise Mismatch(f"its {name} has hooks, which a fused op would pass by")


def _with_random_weights(module: nn.Module) -> Any:
    """A copy on the CPU. Real weights may start so small that they hide a nonlinearity."""
    stand_ins: dict[int, Any] = {
        id(weight): nn.Parameter(torch.empty(weight.shape).uniform_(-2, 2).mul_(weight.shape[-1] ** -0.5))
        for weight in module.parameters()
    }
    # The copy has no hooks: a trial must not call the user's.
    stand_ins |= {id(getattr(part, hooks)): OrderedDict() for part in module.modules() for hooks in _HOOKS}
    return deepcopy(module, stand_ins).cpu()


def _agrees(copy: Any, form: type[FastForm]) -> bool:
    original = copy.forward
    copy.__class__ = with_form(type(copy), form)
    for training in (True, False):
        for trial in copy.train(training)._trials():
            inputs = [value.requires_grad_() for value in tree_leaves(trial) if _is_floating(value)]
            leaves = [*copy.parameters(), *inputs]
            expected = _with_gradients(original(*trial), leaves)
            actual = _with_gradients(copy.forward(*trial), leaves)
            if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
                return False
    return True


def _with_gradients(outputs: Any, leaves: list[Tensor]) -> list[Any]:
    outputs = tree_leaves(outputs)
    varying = [output for output in outputs if _is_floating(output) and output.requires_grad]
    upstream = [torch.arange(output.numel()).cos().view(output.shape) for output in varying]
    return [*outputs, *torch.autograd.grad(varying, leaves, upstream, materialize_grads=True)]


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_close(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max() + 1e-7)
