"""Which class a stored model needs. A folder holds only the class's name, and nothing is imported for it."""

from collections.abc import Iterator
from pathlib import Path

from fastdims.errors import InputError
from fastdims.model.dims import DIMS


def architecture_of(model_class: type[DIMS]) -> str | None:
    """The name to store for a class, or None if it predicts as `DIMS` does.

    Example:
        >>> class Deeper(DIMS): ...
        >>> architecture_of(Deeper)
        '__main__.Deeper'
    """
    if not (isinstance(model_class, type) and issubclass(model_class, DIMS)):
        raise InputError(f"model_class must be DIMS or a subclass of it, not {model_class!r}")
    for ancestor in model_class.__mro__:
        if _changes_architecture(ancestor):
            return _full_name(ancestor)
    return None


def class_for(architecture: str | None, wanted: type[DIMS], folder: Path) -> type[DIMS]:
    """The class to load a folder with.

    Args:
        architecture: The name that the folder stores.
        wanted: The caller's class. It must be the stored one, a subclass of it or one of its bases.
        folder: For messages.

    Returns:
        `wanted`, or its subclass of that name among those that this program has defined.

    Example:
        >>> class_for("__main__.Deeper", DIMS, Path("model"))
    """
    architecture_of(wanted)
    if architecture is None:
        return wanted
    # A class's module changes when it moves, or when its script is imported and not run.
    name = class_name(architecture)
    if any(ancestor.__name__ == name for ancestor in filter(_changes_architecture, wanted.__mro__)):
        return wanted
    defined = filter(_changes_architecture, _subclasses(wanted))
    named = {_full_name(found): found for found in defined if found.__name__ == name}
    if architecture in named or len(named) == 1:
        return named.get(architecture) or next(iter(named.values()))
    raise InputError(
        f"{folder}: made by the class {architecture}. In Python, import that class, and call its "
        "from_pretrained or give it as model_class"
    )


def class_name(architecture: str | None) -> str | None:
    """A stored name without its module."""
    return architecture and architecture.rpartition(".")[2]


def _changes_architecture(kind: type) -> bool:
    is_ours = kind.__module__.partition(".")[0] == "fastdims"
    return issubclass(kind, DIMS) and not (is_ours or vars(kind).get("same_architecture"))


def _full_name(model_class: type) -> str:
    return f"{model_class.__module__}.{model_class.__name__}"


def _subclasses(base: type[DIMS]) -> Iterator[type[DIMS]]:
    """Oldest first, so that a class which was defined again has the last word."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
