"""What a patched module becomes: an instance of a subclass of its own class and of a fast form."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn


class FastForm(nn.Module):
    """A `forward` for another repository's class, written against that class's attributes."""

    replaces: ClassVar[str]
    description: ClassVar[str]
    layers: ClassVar[dict[str, type[nn.Module]]] = {}
    """The children that it needs, with their exact types."""
    settings: ClassVar[dict[str, object]] = {}
    """Attributes that must have these values."""

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        """Small random arguments for `forward`, on the CPU."""
        raise NotImplementedError

    def _veto(self, original: Callable[..., Any]) -> bool:
        """Whether the original `forward` differs in a way that the trials cannot show."""
        return False

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        form, original = type(self).__bases__  # pickle could not find the joint class by its name
        return _new, (original, form), self.__getstate__()


_JOINT_CLASSES: dict[tuple[type, type], type[FastForm]] = {}


def with_form(original: type, form: type) -> type[FastForm]:
    if (bases := (form, original)) not in _JOINT_CLASSES:
        _JOINT_CLASSES[bases] = type(f"Fast{original.__name__}", bases, {})
    return _JOINT_CLASSES[bases]


def _new(original: type, form: type) -> FastForm:
    return object.__new__(with_form(original, form))


def with_epsilon(loss: Tensor, epsilon: float) -> Tensor:
    """`-log(p + epsilon)` from `-log(p)`."""
    return -(-loss).logaddexp(loss.new_full((), math.log(epsilon))) if epsilon else loss
