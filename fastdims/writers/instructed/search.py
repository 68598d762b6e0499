"""Beam search within a lexicon."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from fastdims.writers.instructed.lexicon import START, Lexicon, State
from fastdims.writers.instructed.tree import Path, Tree

_TOKENS_A_PASS = 8  # a pass over the weights takes little longer for this many tokens than for one
_MARGIN = 3.0  # in nats: a beam this far behind the best is dropped, and its room goes to guesses


class Beam(NamedTuple):
    """Some tokens of an answer."""

    tokens: Path
    state: State
    log_prob: float
    """Less the lexicon's costs."""

    @property
    def text(self) -> str:
        return self.state[0].text


class Search:
    """Finds the answer with the highest log-probability over `tokens ** length_penalty`.

    Args:
        tree: The prompt, with the lexicon's vocabulary.
        lexicon: What may be written. It must limit the length.
        beams: The most unfinished answers that are kept.
        length_penalty: Higher values favour longer answers.
    """

    def __init__(self, tree: Tree, lexicon: Lexicon, beams: int, length_penalty: float) -> None:
        self._tree, self._lexicon, self._source = tree, lexicon, lexicon.source_tokens
        self._beams, self._length_penalty = beams, length_penalty
        self._visited: list[Beam] = []

    def best(self) -> str | None:
        """The best text, or None if the lexicon let none end."""
        answers = self.answers()
        if not answers or self._lexicon.is_full(answers[0].state):
            # The limit ended it, and the model may rather have stopped at some earlier word.
            answers += self._endings()
        return max(answers, key=self._score).text if answers else None

    def answers(self, prune: bool = True) -> list[Beam]:
        """Runs the search.

        Args:
            prune: Whether to drop beams that are far behind. Without that, this finds just what transformers'
                `generate` does with `early_stopping=True`.

        Returns:
            The answers that ended, best first.
        """
        live = [Beam((), START, 0.0)]
        answers: list[Beam] = []
        while live and len(answers) < self._beams:
            self._feed(live)
            extensions, live = self._extensions(live), []
            for rank, beam in enumerate(extensions):
                if prune and live and beam.log_prob < live[0].log_prob - _MARGIN:
                    break
                if beam.tokens[-1] != self._lexicon.end:
                    live.append(beam)
                elif rank < self._beams:
                    answers.append(beam)
                if len(live) == self._beams:
                    break
            if prune and answers:
                to_beat = max(map(self._score, answers))
                live = [beam for beam in live if self._score(beam, more_tokens=1) > to_beat]
        return sorted(answers, key=self._score, reverse=True)

    def _score(self, beam: Beam, more_tokens: int = 0) -> float:
        return beam.log_prob / (len(beam.tokens) + more_tokens) ** self._length_penalty

    def _feed(self, live: list[Beam]) -> None:
        """Where earlier guesses cover every beam, the model does not run."""
        self._visited += live
        if unread := [beam.tokens for beam in live if beam.tokens not in self._tree.log_probs]:
            depth = max(1, _TOKENS_A_PASS // len(unread))
            self._tree.grow(path for start in unread for path in islice(_guesses(start, self._source), depth))

    def _totals(self, beam: Beam) -> np.ndarray:
        """[vocabulary]: the log-probability of the beam with each next token."""
        return (
            beam.log_prob + self._tree.log_probs[beam.tokens] - self._lexicon.costs(beam.state, beam.tokens)
        )

    def _extensions(self, live: list[Beam]) -> Iterator[Beam]:
        """The allowed ones, best first. The lexicon is asked only about those that the search comes to."""
        totals = np.stack([self._totals(beam) for beam in live])
        for flat in np.argsort(-totals, axis=None, kind="stable").tolist():
            row, column = divmod(flat, totals.shape[1])
            beam, token = live[row], self._lexicon.vocabulary[column]
            if state := self._lexicon.advance(beam.state, token):
                yield Beam((*beam.tokens, token), state, float(totals[row, column]))

    def _endings(self) -> Iterator[Beam]:
        """Every beam so far, ended where the lexicon allows."""
        end = self._lexicon.end
        column = self._lexicon.vocabulary.index(end)
        for beam in self._visited:
            if state := self._lexicon.advance(beam.state, end):
                yield Beam((*beam.tokens, end), state, float(self._totals(beam)[column]))


def _guesses(path: Path, source: Sequence[int]) -> Iterator[Path]:
    """The path, then longer ones that go on as the source does after its longest match (prompt lookup)."""

    def matched(end: int) -> int:
        pairs = zip(reversed(path), reversed(source[: end + 1]), strict=False)
        return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(path))

    yield path
    if ends := [index for index, token in enumerate(source) if token == path[-1]]:
        for token in source[max(ends, key=matched) + 1 :]:
            yield (path := (*path, token))
