"""What the model may write: whole terms of the article and a few more words, one token at a time.

The text is put together from those terms and never decoded from tokens, so pieces of words cannot be
assembled into a name or a number.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastdims.settings import Decoding
from fastdims.text.grammar import grammar_of
from fastdims.text.phrases import CLOSING, PAUSES, awaited_after, can_end
from fastdims.text.terms import Kind, Term, is_wide, split_terms
from fastdims.text.words import split_words
from fastdims.writers.instructed.facts import Facts


@dataclass(frozen=True, eq=False)
class Spelling:
    """One way to write a term."""

    text: str
    """The term's own, or that with a capital to start the text."""
    term: Term
    spaced: bool
    tokens: tuple[int, ...]
    words: tuple[str, ...]
    """In lower case, as lengths and repeats count them."""


class Parse(NamedTuple):
    """One way to read the tokens so far."""

    text: str = ""
    terms: tuple[Term, ...] = ()
    words: tuple[str, ...] = ()
    awaited: str = ""
    """The closing marks that are owed."""
    just_opened: bool = False
    """Whether the last term opens a quotation or a bracket."""
    owed: tuple[int, ...] = ()
    """The tokens that the last term still lacks."""

    def then(self, new: Spelling) -> "Parse":
        """This, after the first token of `new`."""
        awaited = awaited_after(self.awaited, new.text)
        return Parse(
            text=f"{self.text} {new.text}" if new.spaced and self.text else self.text + new.text,
            terms=(*self.terms, new.term),
            words=self.words + new.words,
            awaited=awaited,
            just_opened=len(awaited) > len(self.awaited),
            owed=new.tokens[1:],
        )


State = tuple[Parse, ...]
START: State = (Parse(),)


class Lexicon:
    """The texts that may be written about one source, as an automaton over tokens.

    Args:
        source: What the model read.
        extra_words: Those that it may use though the source lacks them.
        encode: Gives the tokens of each of many pieces of text.
        end: The token that ends an answer.
        limits: Its lengths and repeats count words and punctuation marks.
        jump_cost: In nats, for going on otherwise than the source does.

    Attributes:
        vocabulary: Every token that can be written, in order.
        source_tokens: Those of the source.
        facts: The source's.
    """

    def __init__(
        self,
        source: str,
        extra_words: Sequence[str],
        encode: Callable[[list[str]], list[list[int]]],
        end: int,
        limits: Decoding,
        jump_cost: float = 0,
    ) -> None:
        self.end, self._limits = end, limits
        self._grammar = grammar_of(split_words(source))
        terms = split_terms(source, self._grammar)
        self.facts = Facts(source, terms, self._grammar)
        self._counts = Counter(term.text.lower() for term in terms)

        forms = self._forms(terms, extra=split_terms(" ".join(extra_words), self._grammar))
        choices = [(text, spaced) for text in forms for spaced in (False, True)]
        encoded = encode([f" {text}" if spaced else text for text, spaced in choices])
        self._starting_with: dict[int, list[Spelling]] = defaultdict(list)
        for (text, spaced), tokens in zip(choices, encoded, strict=True):
            if tokens and end not in tokens:
                words = tuple(split_words(text.lower()))
                self._starting_with[tokens[0]].append(
                    Spelling(text, forms[text], spaced, tuple(tokens), words)
                )
        self.vocabulary = sorted({end}.union(*encoded))

        [self.source_tokens] = encode([source])
        self._jump_cost, self._columns = jump_cost, {token: n for n, token in enumerate(self.vocabulary)}
        self._successors: dict[int, list[int]] = defaultdict(list)
        for token, following in pairwise(self.source_tokens):
            if following in self._columns:
                self._successors[token].append(following)

    def costs(self, state: State, tokens: Sequence[int]) -> np.ndarray:
        """[vocabulary]: what each token's log-probability loses after `tokens`, which led to `state`."""
        is_between_terms = tokens and not state[0].owed
        costs = np.full(len(self.vocabulary), self._jump_cost if is_between_terms else 0, dtype=np.float32)
        if is_between_terms:
            costs[[self._columns[token] for token in (self.end, *self._successors.get(tokens[-1], ()))]] = 0
        return costs

    def advance(self, state: State, token: int) -> State:
        """The state after one more token. It is empty if that token is not allowed."""
        parses = []
        for parse in state:
            if parse.owed:
                if parse.owed[0] == token:
                    parses.append(parse._replace(owed=parse.owed[1:]))
            elif token != self.end:
                spellings = self._starting_with.get(token, ())
                parses += [parse.then(new) for new in spellings if self._may_follow(parse, new)]
            elif self._is_complete(parse):
                parses.append(parse)
        return tuple({parse.text: parse for parse in parses}.values())

    def is_full(self, state: State) -> bool:
        """Whether the text has as many words as it may."""
        return len(state[0].words) == self._limits.max_length

    def _forms(self, terms: list[Term], extra: list[Term]) -> dict[str, Term]:
        """Each term as written, and with another first letter where a sentence's start decides its case."""
        marks = {*PAUSES, *CLOSING, *CLOSING.values()}
        forms = {
            term.text: term for term in extra + terms if term.kind is not Kind.MARK or term.text in marks
        }
        for previous, term in pairwise([None, *terms]):
            opens_sentence = previous is None or (previous.kind is Kind.MARK and previous.text != ",")
            if term and term.text.istitle() and opens_sentence and not self.facts.is_half_a_name(term):
                [lower, *_] = split_terms(term.text.lower(), self._grammar)
                forms.setdefault(lower.text, replace(lower, start=term.start))
        capitals = {text[0].upper() + text[1:]: term for text, term in forms.items() if text.islower()}
        return capitals | forms

    def _may_follow(self, parse: Parse, new: Spelling) -> bool:
        words = parse.words + new.words
        if len(words) > (self._limits.max_length or len(words)):
            return False
        if len(words) == self._limits.max_length and not self._is_whole(parse.then(new)):
            return False  # it could neither go on nor end
        is_written_right = self._may_punctuate if new.term.kind is Kind.MARK else self._may_spell
        return (
            is_written_right(parse, new)
            and self.facts.allow(parse.terms, new.term, new.spaced)
            and not self._repeats(parse, new, words)
        )

    def _may_punctuate(self, parse: Parse, mark: Spelling) -> bool:
        closes = parse.awaited.endswith(mark.text)
        if mark.text in CLOSING and not closes:
            return not parse.text or mark.spaced != is_wide(parse.text[-1])
        if (
            mark.spaced
            or not parse.text
            or parse.just_opened
            or (mark.text in CLOSING.values() and not closes)
        ):
            return False
        last = parse.terms[-1]
        return can_end(last) or (last.kind is Kind.FUNCTION and mark.text in PAUSES)

    def _may_spell(self, parse: Parse, new: Spelling) -> bool:
        """Whether its capital and the space before it are right."""
        is_possessive = new.text.startswith(("'", "’"))
        if not parse.text:
            return not is_possessive
        last = parse.terms[-1]
        if new.text != new.term.text:
            return False
        if parse.just_opened or is_possessive:
            return not new.spaced
        if is_wide(last.text[-1]) or is_wide(new.text[0]):  # there a space parts two clauses
            return not new.spaced or can_end(last)
        return new.spaced

    def _repeats(self, parse: Parse, new: Spelling, words: tuple[str, ...]) -> bool:
        """A word with meaning is used no more often than in the source."""
        if parse.words[-1:] == new.words:
            return True
        if new.term.kind not in (Kind.FUNCTION, Kind.MARK):
            lower = new.text.lower()
            if sum(term.text.lower() == lower for term in parse.terms) >= max(1, self._counts[lower]):
                return True
        size = self._limits.no_repeat_ngram or 0
        runs = list(zip(*(words[offset:] for offset in range(size)), strict=False))
        return len(set(runs)) < len(runs)

    def _is_whole(self, parse: Parse) -> bool:
        last = parse.terms[-1]
        return not parse.awaited and can_end(last) and not self.facts.is_half_a_name(last)

    def _is_complete(self, parse: Parse) -> bool:
        is_long_enough = len(parse.words) >= max(1, self._limits.min_length or 0)
        return is_long_enough and self._is_whole(parse) and self.facts.hold_for(parse.text)
