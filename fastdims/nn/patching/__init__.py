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
    """Both tables go from a module's path to a line of text."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    """Modules with a known class name that were not changed, and why."""

    def __str__(self) -> str:
        lines = [f"swapped {path}: {text}" for path, text in self.swapped.items()]
        lines += [f"left {path}: {text}" for path, text in self.left.items()]
        return "\n".join(lines) or "found no module that fastdims knows"


def patch(model: object) -> PatchReport:
    """Swap the known modules in `model`, which is a module or an object with modules as attributes.

    A module keeps its identity, parameters, hooks and state-dict keys: only its class changes, to a subclass.
    It is swapped only if a copy of it gives the same outputs and gradients both ways on a trial input.
    """
    report = PatchReport()
    for path, module in _modules(model):
        names = {ancestor.__name__ for ancestor in type(module).__mro__}
        if isinstance(module, FastForm):
            report.left[path] = "it is already patched"
        elif forms := [form for form in _FORMS if form.replaces in names]:
            try:
                form = matching_form(module, forms)
            except Mismatch as reason:
                report.left[path] = str(reason)
            else:
                module.__class__ = with_form(type(module), form)
                report.swapped[path] = form.description
    return report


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
