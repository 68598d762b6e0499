"""What a patched module becomes: an instance of a subclass of its own class and of a fast form."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from torch import nn


class Mismatch(Exception):
    """Why a module or a trainer is left as it is."""


class FastForm(nn.Module):
    """A method for another repository's class, written against that class's attributes."""

    replaces: ClassVar[str]
    """The name of that class."""
    inside: ClassVar[str | None] = None
    """The name of the class that must hold the module, where its own name says too little."""
    method: ClassVar[str] = "forward"
    """The method that it overrides, and that the trial calls."""
    description: ClassVar[str]
    """Its line in the report."""
    required_layers: ClassVar[dict[str, type[nn.Module]]] = {}
    """The children that it needs, with their exact types."""
    settings: ClassVar[dict[str, object]] = {}
    """Attributes that must have these values."""

    @classmethod
    def _check(cls, module: Any) -> None:
        """Raises `Mismatch` for what `required_layers` and `settings` cannot express."""

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        """Small random arguments for the method, on the CPU. `self` is a copy, which it may change."""
        raise NotImplementedError

    def _results(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """What a trial compares of a call, as nested tensors."""
        return method(*arguments)

    def _adapt(self, class_names: Collection[str]) -> None:
        """Called after the swap, with the class names of all the modules of the patched model."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        form, original = type(self).__bases__  # pickle could not find the joint class by its name
        return _new, (original, form), self.__getstate__()


_JOINT_CLASSES: dict[tuple[type, type], Any] = {}


def with_form(original: type, form: type) -> Any:
    """The subclass of both, made once for each pair."""
    if (bases := (form, original)) not in _JOINT_CLASSES:
        _JOINT_CLASSES[bases] = type(f"Fast{original.__name__}", bases, {})
    return _JOINT_CLASSES[bases]


def _new(original: type, form: type) -> FastForm:
    return object.__new__(with_form(original, form))
