"""Ends a text on a whole phrase: not on "of the", a comma, half a name or number, or inside a quotation."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple

from fastdims.text.grammar import NAME_PARTICLES, Grammar, grammar_of
from fastdims.text.sentences import split_sentences
from fastdims.text.terms import Kind, Term, is_wide, split_terms
from fastdims.text.words import split_words

HEADLINE_WORDS = 20
"""The most words and punctuation marks in a headline, unless `max_length` says otherwise."""

CLOSING = dict(zip('"‘“„«「『《(（[【', '"’”“»」』》)）]】', strict=True))
"""The mark that closes each quotation mark and bracket."""
SENTENCE_STOPS = frozenset(".!?。！？")
PAUSES = frozenset(",:;，、：；،")

_LONGEST_WORD = 64  # in characters; it bounds how much of a long text is looked at
_SINGLE_QUOTATION = re.compile(r"(?<!\S)'(?!(?:s|m|d|re|ll|ve|\d0s)\b)")  # not "we 're" or "the '90s"
_FULL_STOP = re.compile(r"(?<!\.[A-Za-z])[.。।]+$")  # not that of U.S.


class _Break(IntEnum):
    """How well a text ends at some point."""

    WORD = 0
    NOUN = 1
    PHRASE = 2
    CLAUSE = 3


class _Cut(NamedTuple):
    offset: int
    strength: _Break
    closers: str
    """The marks that close the quotations and brackets that are open there."""

    def of(self, text: str) -> str:
        return text[: self.offset] + self.closers


def count_words(text: str) -> int:
    """The number of words and punctuation marks."""
    return len(split_words(text))


def shorten(text: str, limit: int, count: Callable[[str], int] = count_words) -> str:
    """Cuts a text to a length, at the end of a clause if one is near, or else of a phrase.

    Args:
        text: Text that `clean` returned.
        limit: The most that `count` may give for the result.
        count: Measures a text.

    Returns:
        The start of the text, or all of it if it fits. A long quotation is cut too, and closed. Where not
        even one phrase fits, the words that do.

    Example:
        >>> shorten("A bridge opened in the north of the city.", limit=8)
        'A bridge opened'
    """
    opening = text[: _LONGEST_WORD * (limit + 2)]
    if opening == text and count(text) <= limit:
        return text
    room = bisect_right(range(1, len(opening) + 1), limit, key=lambda end: count(opening[:end]))
    cuts = [cut for cut in _cuts(opening) if cut.offset <= room and count(cut.of(opening)) <= limit]
    return _at_best(opening, cuts, room) or _whole_words(opening, limit, count)


def without_unfinished_end(text: str) -> str:
    """Mends a text that a search broke off at its length limit, perhaps inside a word.

    Args:
        text: What the search wrote.

    Returns:
        Its finished sentences or, if there is none, its whole phrases. If there is none of those, the text.

    Example:
        >>> without_unfinished_end("The river rose by two metres in the")
        'The river rose by two metres'
    """
    cuts, kept = list(_cuts(text)), without_unfinished_sentence(text)
    if _ends_sentence(kept) and any(cut.offset == len(kept) and not cut.closers for cut in cuts):
        return kept
    return _at_best(text, [cut for cut in cuts if cut.offset < len(text)], len(text)) or text


def without_unfinished_sentence(text: str) -> str:
    """Drops the last of several sentences if it has no stop.

    Args:
        text: What a search wrote before it came to its length limit.

    Returns:
        The rest, or all of the text.

    Example:
        >>> without_unfinished_sentence("It rained. The river rose by")
        'It rained.'
    """
    sentences = split_sentences(text)
    return text if len(sentences) < 2 or _ends_sentence(text) else text.removesuffix(sentences[-1]).strip()


def as_headline(text: str, max_words: int | None = HEADLINE_WORDS) -> str:
    """Makes a headline of a text's first sentence.

    Args:
        text: Text that `clean` returned.
        max_words: The most words and punctuation marks, or None for any number.

    Returns:
        The start of that sentence, with no full stop.

    Example:
        >>> as_headline("A bridge opened. Crowds came.")
        'A bridge opened'
    """
    sentence = next(iter(split_sentences(text)), "")
    line = _FULL_STOP.sub("", sentence).rstrip() or sentence
    if max_words and (shorter := shorten(line, max_words)) != line:
        return shorter
    cuts = list(_cuts(sentence))
    is_whole = cuts and cuts[-1].offset == len(sentence) and not cuts[-1].closers
    if is_whole:
        return line
    fitting = [cut for cut in cuts if not max_words or count_words(cut.of(line)) <= max_words]
    return _at_best(line, fitting, len(line)) or line


def can_end(term: Term) -> bool:
    """Whether a phrase can end on it."""
    if term.kind is Kind.MARK:
        return term.text in SENTENCE_STOPS or term.text in CLOSING.values() or term.text in "'।"
    return term.kind is not Kind.FUNCTION


def awaited_after(awaited: str, term: str) -> str:
    """The closing marks that are owed after one more term, innermost last."""
    return awaited[:-1] if awaited and term == awaited[-1] else awaited + CLOSING.get(term, "")


def _ends_sentence(text: str) -> bool:
    """Whether it ends in a stop, with or without closing marks after that."""
    return text.rstrip("'" + "".join(CLOSING.values()))[-1:] in SENTENCE_STOPS


def _cuts(text: str) -> Iterator[_Cut]:
    """Every point at which the text could end."""
    grammar, awaited = grammar_of(split_words(text)), ""
    terms = split_terms(text, grammar)
    for index, (last, following) in enumerate(zip_longest(terms, terms[1:])):
        opens_single_quote = last.text == "'" and _SINGLE_QUOTATION.match(text, last.start)
        is_inches = last.text == '"' and not awaited and text[last.start - 1 : last.start].isdigit()
        depth = len(awaited)
        if not is_inches:
            awaited = awaited + "'" if opens_single_quote else awaited_after(awaited, last.text)
        has_just_opened = last.kind is Kind.MARK and len(awaited) > depth
        if not has_just_opened and can_end(last) and not _is_inside_name(terms, index):
            strength = _Break.CLAUSE if following is None else _strength(last, following, grammar)
            yield _Cut(last.end, strength, closers=awaited[::-1])


def _is_inside_name(terms: list[Term], index: int) -> bool:
    """After New in New York, or Bank in Bank of England."""
    last, *ahead = terms[index : index + 3]
    if len(ahead) == 2 and ahead[0].text in NAME_PARTICLES:
        del ahead[0]
    return last.kind is Kind.NAME and bool(ahead) and ahead[0].kind is Kind.NAME


def _strength(last: Term, following: Term, grammar: Grammar) -> _Break:
    word = following.text.lower()
    is_gap = is_wide(last.text[-1]) and following.start > last.end
    if last.text in SENTENCE_STOPS or is_gap or word in (PAUSES | SENTENCE_STOPS | {"—", "–"}) - {"、"}:
        return _Break.CLAUSE
    if word in grammar.openers or word in ("(", "（", "、"):
        return _Break.PHRASE
    if last.tag:
        ends_noun = "n" in last.tag and "n" not in following.tag and word != "的"
    else:
        ends_noun = following.kind is Kind.FUNCTION or last.kind is Kind.MARK
    return _Break.NOUN if ends_noun else _Break.WORD


def _at_best(text: str, cuts: list[_Cut], room: int) -> str:
    """A stronger break is worth a shorter text, down to a share of the room."""
    outside = [cut for cut in cuts if not cut.closers]
    wishes = (
        (outside, _Break.CLAUSE, 1 / 2),
        (outside, _Break.PHRASE, 1 / 3),
        (outside, _Break.NOUN, 1 / 3),
        (cuts, _Break.NOUN, 1 / 3),
        (outside, _Break.WORD, 1 / 3),
        (cuts, _Break.WORD, 0),
    )
    for among, strength, share in wishes:
        if good := [cut for cut in among if cut.strength >= strength and cut.offset >= share * room]:
            return good[-1].of(text)
    return ""


def _whole_words(text: str, limit: int, count: Callable[[str], int]) -> str:
    """The last resort, where the limit is too small for any phrase."""
    for term in reversed(split_terms(text)[:limit]):
        if term.kind is not Kind.MARK and can_end(term) and count(text[: term.end]) <= limit:
            return text[: term.end]
    end = 0
    for word in split_words(text):
        further = text.index(word, end) + len(word)
        if end and count(text[:further]) > limit:
            break
        end = further
    return text[:end]
