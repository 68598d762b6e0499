"""One article and its video, on their way through a writer and a cover chooser."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.io.spool import Spool
from fastdims.io.transcripts import Cue, joined

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")


@dataclass
class Attention:
    """Figure 4 of the paper: how much each segment of the video attends to each word of the article."""

    words: list[str]
    """Each with any space before it."""
    weights: list[list[float]]
    """[segments][words]; a segment's weights sum to 1."""
    segments: list[list["Image"]]
    """Small pictures of each segment's frames."""
    labels: list[str]


@dataclass(eq=False)
class Story:
    """The inputs of one result, and what the pipeline's parts find out about them."""

    row: Row
    """The article, as `content`, and the files of its candidate frames."""
    transcript: Sequence[Cue] | None = None
    """What is said in the video, or None until that is known. It stands in for a missing article."""
    seen: str = ""
    """Sentences that say what the video shows."""
    explain: bool = False
    """Whether to work out what the page shows: copied words and attention."""
    notes: list[str] = field(default_factory=list)
    attention: Attention | None = None
    shared: dict[object, Any] = field(default_factory=dict)
    """Work that a writer and a chooser may both need, under the model that did it."""
    spool: Spool | None = None
    """Holds the video's file, where the video came as bytes."""

    @property
    def text(self) -> str:
        """What there is to summarise, besides `seen`."""
        return self.row.content or joined(self.transcript or ())

    def note(self, *notes: str) -> None:
        """Tells the result's reader something, once."""
        self.notes += [note for note in notes if note not in self.notes]


def each_or_error(work: Callable[..., T], *columns: Iterable[Any]) -> list[T | InputError]:
    """As `map`, but an InputError takes the place of its own result and costs no other."""
    results: list[T | InputError] = []
    for arguments in zip(*columns, strict=True):
        try:
            results.append(work(*arguments))
        except InputError as error:
            results.append(error.with_traceback(None))  # the traceback would keep its frames in memory
    return results
