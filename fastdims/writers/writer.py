"""What every writer does."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fastdims.errors import InputError
from fastdims.inference.parts import Part
from fastdims.inference.story import Story

MAX_CHARACTERS = 1_000_000
"""The longest text that a pretrained model is given: some 18 hours of speech."""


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


def text_name(story: Story) -> str:
    """What a message calls the story's text."""
    return "the article" if story.row.content else "the transcript"


def check_length(text: str, what: str) -> None:
    """Raises InputError, which names `what`, for a text of over `MAX_CHARACTERS`."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters")


def window_on(device: torch.device) -> int:
    """How many stories a pretrained model takes at once."""
    return 64 if device.type == "cuda" else 8
