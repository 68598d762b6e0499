"""Splits text into terms: the pieces that lose their meaning if they are cut, such as `$5 million`."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import zip_longest

from fastdims.text.grammar import MULTIPLIERS, NUMBER_WORDS, Grammar, grammar_of
from fastdims.text.words import HAN, WIDE, split_words

NUMERALS = "〇零一二两三四五六七八九十百千万亿"
_IS_NUMBER = re.compile(rf".*\d|第?[{NUMERALS}]+[多余]?$|[第{NUMERALS}][{NUMERALS}]|百分之").match
_LACKS_UNIT = re.compile(rf"[\d{NUMERALS}多余第之]$").search
_IS_HAN = re.compile(f"[{HAN}]").match
_KANA = re.compile("[\u3041-\u30ff]")
_IS_WIDE = re.compile(f"[{WIDE}]").match
_JAPANESE_RUN = re.compile(f"[{HAN}々]+|[\u30a1-\u30ff]+|[\u3041-\u309f]+").fullmatch
_SIGNS = frozenset("$£€¥₹#@+-−")
_JOINERS = frozenset("-‐–/.·・&@_+")
_TITLES = frozenset({"Mr", "Mrs", "Ms", "Dr", "St", "Jr", "Gen", "Gov", "Sen", "Rep", "Prof"})
_PERSON_TAGS = ("nr", "nrt", "nrfg")
_NAME_TAGS = (*_PERSON_TAGS, "ns", "nt", "nz")


class Kind(Enum):
    """What a term is."""

    WORD = auto()
    FUNCTION = auto()
    """One of its language's `Grammar`."""
    NAME = auto()
    """It has a capital, or is a proper noun to jieba."""
    NUMBER = auto()
    MARK = auto()


@dataclass(frozen=True)
class Term:
    """One or more words of a text that stay together."""

    text: str
    start: int
    """Its offset in the text."""
    kind: Kind
    tag: str = ""
    """For a Chinese word, jieba's part of speech."""

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def is_wide(character: str) -> bool:
    """Whether it belongs to a script that is written without spaces."""
    return bool(_IS_WIDE(character))


def split_terms(text: str, grammar: Grammar | None = None) -> list[Term]:
    """Splits text as `split_words` does, but keeps whole each number with its unit, and each compound.

    Args:
        text: Text that `clean` returned.
        grammar: By default the text's own.

    Returns:
        The terms in order.

    Example:
        >>> [term.text for term in split_terms("Jong-un paid $5 million.")]
        ['Jong-un', 'paid', '$5 million', '.']
    """
    words = split_words(text)
    grammar = grammar or grammar_of(words)
    is_japanese = len(_KANA.findall(text)) > len(text) // 10
    singles, offset = [], 0
    for word in words:
        offset = text.index(word, offset)
        tag = _part_of_speech(word) if _IS_HAN(word) and not is_japanese else ""
        singles.append(Term(word, offset, _kind(word, tag, grammar), tag))
        offset += len(word)

    terms: list[Term] = []
    for term, following in zip_longest(singles, singles[1:]):
        if terms and _continues(terms[-1], term, following, is_japanese):
            terms[-1] = _merged(terms[-1], term, text, grammar)
        else:
            terms.append(term)
    return terms


def _part_of_speech(word: str) -> str:
    """A word that is in no dictionary is most often a name."""
    import rjieba

    (_, tag), *others = rjieba.tag(word, hmm=False)
    return "nr" if others else tag


def _kind(word: str, tag: str, grammar: Grammar) -> Kind:
    lower = word.lower()
    if _IS_NUMBER(word) or lower in NUMBER_WORDS or lower in MULTIPLIERS:
        return Kind.NUMBER
    if lower in grammar and word != "May" and not (len(word) > 1 and word.isupper()):  # not WHO
        return Kind.FUNCTION
    if not any(map(str.isalnum, word)):
        return Kind.MARK
    return Kind.NAME if word != lower or tag in _NAME_TAGS else Kind.WORD


def _continues(left: Term, right: Term, following: Term | None, is_japanese: bool) -> bool:
    """Whether `right` is part of the term before it."""
    if left.kind is Kind.NUMBER and right.text in ("%", "€") and right.start <= left.end + 1:
        return True
    if left.end < right.start:
        both_numbers = left.kind is right.kind is Kind.NUMBER
        in_thousands = left.text[-1].isdigit() and re.match(r"\d{3}\b", right.text)  # 1 500
        is_spelled = right.text.lower() in MULTIPLIERS or (left.text[-1] + right.text).isalpha()
        return right.start == left.end + 1 and both_numbers and bool(in_thousands or is_spelled)
    if right.kind is Kind.MARK:
        leads_on = following is not None and following.start == right.end and following.kind is not Kind.MARK
        if right.text == "." and (left.text in _TITLES or (len(left.text) == 1 and left.text.isupper())):
            return True
        is_sign = right.text in "$£€%％‰°℃" and not is_wide(left.text[-1])
        return left.kind is not Kind.MARK and (is_sign or (right.text in _JOINERS and leads_on))
    if left.kind is Kind.MARK:
        return left.text in _SIGNS and right.kind is Kind.NUMBER
    if left.text[-1] in _JOINERS | _SIGNS or left.text == "第":
        return True
    if left.kind is Kind.NUMBER and _LACKS_UNIT(left.text) and _IS_HAN(right.text):
        return right.kind is not Kind.FUNCTION
    if is_japanese:
        return bool(_JAPANESE_RUN(left.text + right.text))
    if left.kind is right.kind is Kind.NUMBER:
        return left.text[-1] in "年月时点"  # a date or a time
    return left.tag in _PERSON_TAGS and right.tag in _PERSON_TAGS


def _merged(left: Term, right: Term, text: str, grammar: Grammar) -> Term:
    whole = text[left.start : right.end]
    kinds = (left.kind, right.kind)
    kind = next((kind for kind in (Kind.NUMBER, Kind.NAME) if kind in kinds), None)
    return replace(left, text=whole, kind=kind or _kind(whole, left.tag, grammar))
