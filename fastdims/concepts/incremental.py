"""A summary that grows as a feed's segments arrive."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdims.concepts.dataset import as_prose
from fastdims.concepts.model import Concept
from fastdims.settings.concepts import FRAMES_PER_SEGMENT
from fastdims.writers.pretrained import ALREADY_SHORT, SPAN, Encoded

if TYPE_CHECKING:
    from fastdims.concepts.summarizer import ConceptSummarizer

_RECENT_CHARACTERS = 2000


class IncrementalSummary:
    """The summary of one feed. Each segment is encoded once; only the decoder runs over all that came before.

    Args:
        parent: Has the models. Many feeds may share one.

    Example:
        >>> so_far = summarizer.incremental()
        >>> for frames, said in live_feed:
        ...     print(so_far.add(frames, said))
    """

    def __init__(self, parent: "ConceptSummarizer") -> None:
        self._model, self._summarizer, self._top = parent.model, parent.encoder_decoder, parent.top or 1
        self.summary = ""
        self.concepts: list[list[Concept]] = []
        """Of each segment so far."""
        self._named: set[str] = set()
        self._encoded: list[Encoded] = []
        self._recent = ""

    @torch.no_grad()
    def add(self, frames: Tensor | None = None, transcript: str = "") -> str:
        """Takes in the next segment. One that is refused leaves the summary as it was.

        Args:
            frames: uint8 RGB [N, 3, H, W], of which the middle three are looked at.
            transcript: What is said in it, in whole sentences.

        Returns:
            The summary so far, which is empty until something has been said or seen.

        Example:
            >>> so_far.add(frames, "Now chop the onions.")
        """
        summarizer = self._summarizer
        summarizer.checked(f"{self._recent} {transcript}", "the transcript")  # a few words tell no language
        concepts = []
        if frames is not None:
            first = max(0, (len(frames) - FRAMES_PER_SEGMENT + 1) // 2)
            [concepts] = self._model.predict([frames[first : first + FRAMES_PER_SEGMENT]], self._top)
        self.concepts.append(concepts)
        prompt = as_prose(concept.text for concept in concepts if concept.text not in self._named)
        self._named.update(concept.text for concept in concepts)
        if not (text := f"{prompt} {transcript}".strip()):
            return self.summary
        encoded = summarizer.encode(transcript, prompt)
        if self._encoded and sum(map(len, self._encoded)) + len(encoded) > SPAN * summarizer.limit:
            self._encoded = [summarizer.encode(self.summary)]  # bounds a step's cost in an endless stream
        self._encoded.append(encoded)
        self._recent = f"{self._recent} {text}"[-_RECENT_CHARACTERS:].strip()
        if summarizer.reader.count(self._recent) < ALREADY_SHORT:
            self.summary = self._recent
        else:
            self.summary = summarizer.decode(self._encoded)
        return self.summary
