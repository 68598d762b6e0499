"""`patch` gives other repositories' modules a faster forward pass, without importing those repositories."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from fastdims.nn.patching import opennmt, pointer_summarizer
from fastdims.nn.patching.fast_form import FastForm, with_form
from fastdims.nn.patching.matching import Mismatch, matching_form

__all__ = ["PatchReport", "patch"]

_FORMS = (*opennmt.FORMS, *pointer_summarizer.FORMS)


@dataclass
class PatchReport:
    """What `patch` did. Printed, it has a line for each module.

    Attributes:
        swapped: From the path of each swapped module to what it was taken for.
        left: From the path of each module with a known class name that was not swapped to the reason.

    Example:
        >>> assert not fastdims.patch(model).left
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"swapped {path}: {text}" for path, text in self.swapped.items()]
        lines += [f"left {path}: {text}" for path, text in self.left.items()]
        return "\n".join(lines) or "found no module that fastdims knows"


def patch(model: object) -> PatchReport:
    """Gives the modules of OpenNMT-py and pointer_summarizer in `model` a fused forward pass, in place.

    A module keeps its identity, parameters, hooks and state-dict keys: only its class changes, to a subclass.
    It is swapped only if a copy of it gives the same outputs and gradients both ways on a trial input.

    Args:
        model: A module, or an object with modules as attributes.

    Returns:
        Which modules were swapped, and which were left and why.

    Example:
        >>> print(fastdims.patch(model))
        swapped generator: OpenNMT-py 2 CopyGenerator
    """
    report, modules = PatchReport(), dict(_modules(model))
    class_names = {type(module).__name__ for module in modules.values()}
    for path, module in modules.items():
        try:
            swapped = _swap(module)
        except Mismatch as reason:
            report.left[path] = str(reason)
            swapped = False
        if isinstance(module, FastForm):  # also one that was patched earlier, apart from its model
            module._adapt(class_names)
            if swapped:
                report.swapped[path] = module.description
    return report


def _swap(module: nn.Module) -> bool:
    """False for a module of no known name."""
    if isinstance(module, FastForm):
        raise Mismatch("it is already patched")
    names = {ancestor.__name__ for ancestor in type(module).__mro__}
    forms = [form for form in _FORMS if form.replaces in names]
    if forms:
        module.__class__ = with_form(type(module), matching_form(module, forms))
    return bool(forms)


def _modules(model: object) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(model, nn.Module):
        return ((path or type(model).__name__, module) for path, module in model.named_modules())
    roots = {
        name: part for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, nn.Module)
    }
    if not roots:
        raise TypeError(
            f"model must be a torch.nn.Module or hold some as attributes, not {type(model).__name__}"
        )
    seen: set[nn.Module] = set()
    return (found for name, root in roots.items() for found in root.named_modules(seen, name))
