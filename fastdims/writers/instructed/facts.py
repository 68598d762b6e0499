"""Keeps a source's terms from being put together into names, numbers and claims that it lacks."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fastdims.text.grammar import NAME_PARTICLES, NEGATIONS, Grammar
from fastdims.text.tenses import present_forms
from fastdims.text.terms import NUMERALS, Kind, Term, is_wide, split_terms

_FIGURES = re.compile(rf"[\d{NUMERALS}]+(?:[.,:：点比][\d{NUMERALS}]+)*")
_FUTURE = frozenset({"to", "will", "would"})
_REACH = 3  # in terms: how far "not" or "will" is taken to govern what follows


class Facts:
    """What a source says about which of its terms go together.

    Args:
        source: The text.
        terms: Its terms.
        grammar: Its language's.
    """

    def __init__(self, source: str, terms: Sequence[Term], grammar: Grammar) -> None:
        self._source, self._grammar = source, grammar
        self._figures = set(_FIGURES.findall(source))
        self._pairs = {(left.text, right.text) for left, right in pairwise(terms)}
        self._name_ends: set[str] = set()
        self._future: set[str] = set()
        denied: set[str] = set()
        affirmed: set[str] = set()
        for index, term in enumerate(terms):
            before = terms[max(0, index - _REACH) : index]
            if len(before) > 1 and term.kind is before[-1].kind is before[-2].kind is Kind.NAME:
                self._pairs.add((before[-2].text, term.text))  # President Joe Biden is President Biden
            if is_wide(term.text[-1]) or all(
                ahead.kind is not Kind.NAME for ahead in terms[index + 1 : index + 2]
            ):
                self._name_ends.add(term.text)
            governors = _governors(before)
            if any(governor.text in _FUTURE for governor in governors):
                self._future.add(term.text)
            (denied if any(map(_negates, governors)) else affirmed).update(
                [term.text, *present_forms(term.text)]
            )
        self._only_denied = denied - affirmed

    def allow(self, written: Sequence[Term], new: Term, spaced: bool) -> bool:
        """Whether `new` can come next, with or without a space before it."""
        if new.kind is Kind.WORD and new.text in self._only_denied and not any(map(_negates, written)):
            return False
        if not written:
            return True
        last = written[-1]
        if new.kind is Kind.WORD:  # "Minister to resign" is not "Minister resigns"
            return last.text not in _FUTURE or new.text in self._future
        if new.kind not in (Kind.NAME, Kind.NUMBER):
            return True
        if last.text in NAME_PARTICLES and len(written) > 1 and written[-2].kind is new.kind is Kind.NAME:
            return f"{written[-2].text} {last.text} {new.text}" in self._source
        if last.kind not in (Kind.NAME, Kind.NUMBER):
            return True
        if (is_wide(last.text[-1]) or is_wide(new.text[0])) and (spaced or last.kind is not new.kind):
            return True
        # Tony Blair and Gordon Brown must not give Tony Brown, nor Apollo 11 and 13 days Apollo 13.
        return (last.text, new.text) in self._pairs

    def is_half_a_name(self, term: Term) -> bool:
        """Whether the source always goes on to more of the name, as after the New of New York."""
        return term.kind is Kind.NAME and term.text not in self._name_ends

    def hold_for(self, text: str) -> bool:
        """Whether the source has every number and Chinese name of a finished text.

        Where no spaces part words, two harmless terms can run together into one of those.
        """
        terms = split_terms(text, self._grammar)
        numbers = [term.text for term in terms if term.kind is Kind.NUMBER]
        names = [self._bare(term.text) for term in terms if term.kind is Kind.NAME and term.tag]
        has_all = all(fact.lower() in self._source.lower() for fact in numbers + names)
        return has_all and self._figures.issuperset(_FIGURES.findall(text))

    def _bare(self, name: str) -> str:
        """jieba takes a name and a function word beside it, such as 俄称, for one unknown word."""
        return name.strip("".join(character for character in name if character in self._grammar))


def _negates(term: Term) -> bool:
    return term.text.lower() in NEGATIONS or term.text.endswith(("n't", "n’t"))


def _governors(before: Sequence[Term]) -> Sequence[Term]:
    """The last word with meaning, and the function words after it."""
    starts = [index for index, term in enumerate(before) if term.kind is not Kind.FUNCTION]
    return before[starts[-1] :] if starts else before
