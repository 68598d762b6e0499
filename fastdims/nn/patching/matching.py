"""Decides whether a fast form computes what a module computes. Forks change code and keep the names."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastdims.nn.patching.fast_form import FastForm, Mismatch, with_form
from fastdims.ops import use_backend

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TOLERANCE = 1e-3  # of a tensor's largest value


def named_modules(model: object) -> dict[str, nn.Module]:
    """The modules in `model` by their paths. Of a plain object, its attributes and those of its `model`."""
    if isinstance(model, nn.Module):
        return {path or type(model).__name__: module for path, module in model.named_modules()}
    parts = dict(getattr(model, "__dict__", {}))
    if not isinstance(inner := parts.get("model"), nn.Module):
        parts |= {f"model.{name}": part for name, part in getattr(inner, "__dict__", {}).items()}
    seen: set[nn.Module] = set()
    roots = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    return {path: module for name, root in roots.items() for path, module in root.named_modules(seen, name)}


def class_names(instance: object) -> set[str]:
    """The names of its class and of that class's ancestors."""
    return {ancestor.__name__ for ancestor in type(instance).__mro__}


def swap_modules(
    modules: Mapping[str, nn.Module], forms: Sequence[type[FastForm]]
) -> tuple[dict[str, str], dict[str, str]]:
    """Swaps those that a form matches. Returns the report's lines for the swapped and for the left."""
    holders = {child: class_names(module) for module in modules.values() for child in module.children()}
    swapped, left = {}, {}
    # Parts go first, because a form may need its parts swapped.
    for path, module in sorted(modules.items(), key=lambda item: len(list(item[1].modules()))):
        names, holder = class_names(module), holders.get(module, ())
        versions = [f for f in forms if f.replaces in names and (f.inside is None or f.inside in holder)]
        if not versions:
            continue
        try:
            module.__class__ = with_form(type(module), _matching_form(module, versions))
            swapped[path] = module
        except Mismatch as reason:
            left[path] = str(reason)

    present = {type(module).__name__ for module in modules.values()}
    present |= {module.replaces for module in modules.values() if isinstance(module, FastForm)}
    for module in modules.values():
        if isinstance(module, FastForm):  # also one that was patched earlier, apart from its model
            module._adapt(present)
    return (
        {path: str(swapped[path].description) for path in modules if path in swapped},
        {path: left[path] for path in modules if path in left},
    )


def _matching_form(module: nn.Module, forms: Sequence[type[FastForm]]) -> type[FastForm]:
    """The first of `forms` that agrees with `module`. They are versions of one class."""
    if isinstance(module, FastForm):
        raise Mismatch("it is already patched")
    _check_structure(module, forms[0])
    method = forms[0].method
    names = _parameters(getattr(type(module), method))
    forms = [form for form in forms if _parameters(getattr(form, method)) in (names, ["args", "kwargs"])]
    if not forms:
        raise Mismatch(f"its {method} takes ({', '.join(names)}), as no known version does")

    failures = []
    for form in forms:
        try:
            with trial_conditions():
                if _agrees(with_random_weights(module), form):
                    return form
        except Mismatch as failure:
            failures.append(failure)
    if len(failures) == len(forms):
        raise failures[0]
    raise Mismatch("on a trial input, its outputs or gradients differ from those of every known version")


def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


@contextmanager
def trial_conditions() -> Iterator[None]:
    """The CPU, fp32 and a random state of the trial's own. Any error inside becomes a `Mismatch`."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        use_backend("torch"),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Mismatch:
            raise
        except Exception as error:  # another repository's code can raise anything
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Mismatch(f"it could not be tried on the CPU ({failure})") from error


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)


def require_layers(module: nn.Module, layers: Mapping[str, type[nn.Module]]) -> None:
    """Raises `Mismatch` unless the module has children of these names and exact types."""
    for name, kind in layers.items():
        if type(getattr(module, name, None)) is not kind:
            raise Mismatch(f"it has no plain torch.nn.{kind.__name__} called {name}")


def _check_structure(module: nn.Module, form: type[FastForm]) -> None:
    if form.method in vars(module):
        raise Mismatch(f"something else has replaced its {form.method}")
    for name, required in form.settings.items():
        if (value := getattr(module, name, None)) != required:
            shown = f"a {type(value).__name__}" if isinstance(value, nn.Module) else repr(value)
            raise Mismatch(f"its {name} is {shown}, not {required!r}")
    require_layers(module, form.required_layers)
    for name, child in module.named_children():
        if next(child.children(), None) is None and has_hooks(child):
            raise Mismatch(f"its {name} has hooks, which a fused op would pass by")
    form._check(module)


def with_random_weights(model: object) -> Any:
    """A copy on the CPU. Real weights may start so small that they hide a nonlinearity."""
    modules = named_modules(model).values()
    weights = dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False))
    stand_ins: dict[int, Any] = {
        id(weight): nn.Parameter(torch.empty(weight.shape).uniform_(-2, 2).mul_(weight.shape[-1] ** -0.5))
        for weight in weights
    }
    # The copy has no hooks: a trial must not call the user's.
    stand_ins |= {id(getattr(module, hooks)): OrderedDict() for module in modules for hooks in _HOOKS}
    copy = deepcopy(model, stand_ins)
    for module in named_modules(copy).values():
        module.cpu()
    return copy


def _agrees(copy: Any, form: type[FastForm]) -> bool:
    original = getattr(copy, form.method)
    copy.__class__ = with_form(type(copy), form)
    for training in (True, False):
        for trial in copy.train(training)._trials():
            inputs = [value.requires_grad_() for value in tree_leaves(trial) if _is_floating(value)]
            leaves = [*copy.parameters(), *inputs]
            with torch.random.fork_rng(devices=[]):  # so that both draw the same dropout masks
                expected = _with_gradients(copy._results(original, trial), leaves)
            actual = _with_gradients(copy._results(getattr(copy, form.method), trial), leaves)
            if not all_close(actual, expected):
                return False
    return True


def _with_gradients(outputs: Any, leaves: list[Tensor]) -> list[Any]:
    outputs = tree_leaves(outputs)
    varying = [output for output in outputs if _is_floating(output) and output.requires_grad]
    upstream = [torch.arange(output.numel()).cos().view(output.shape) for output in varying]
    return [*outputs, *torch.autograd.grad(varying, leaves, upstream, materialize_grads=True)]


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def all_close(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether tensors agree within the trial's tolerance, and all else is identical."""
    return len(actual) == len(expected) and all(map(_is_close, actual, expected))


def _is_close(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max() + 1e-7)
