"""What every writer does."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from fastdims.errors import InputError
from fastdims.inference.parts import Part
from fastdims.inference.story import Story


class Draft(NamedTuple):
    """A writer's part of a `Result`, whose fields of the same names say what these are."""

    summary: str
    alternatives: Sequence[str] = ()
    copied: list[tuple[str, float]] | None = None


class Writer(Part):
    """Writes summaries.

    Example:
        >>> class Shouting(Writer):
        ...     identity = "shouting"
        ...
        ...     def write(self, stories):
        ...         return [Draft(story.text[:60].upper()) for story in stories]
    """

    def check(self, story: Story) -> None:
        """Raises InputError for a story that it cannot summarise, before any slow work is done on it."""

    @abstractmethod
    def write(self, stories: Sequence[Story]) -> Sequence[Draft | InputError]:
        """Summarises a batch.

        Args:
            stories: At most `window` of them. Each has passed `check`, and has a `text` or a `seen`.

        Returns:
            For each story, its draft or else the error that it alone caused.
        """


def refuse_other_settings(search: Mapping[str, Any], known: Collection[str], writer: str) -> None:
    """Raises InputError for a setting that would otherwise be ignored."""
    if others := [name for name in search if name not in known]:
        raise InputError(f"{others[0]} is not a setting of the {writer} writer, which has {', '.join(known)}")
