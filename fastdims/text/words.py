"""Splitting Chinese and English into words, and joining words as the article wrote them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

TOKENIZER = "jieba-words-1"
"""Names the rules below. Models and prepared data record it: a change to the rules needs a new name."""

GAP = " "
"""The word for a space between Chinese phrases, which headlines use as punctuation."""

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_UNSPACED = f"{_HAN}\u3040-\u30ff"
_WIDE = f"{_UNSPACED}\u3000-\u303f\uff00-\uffef"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0eff"  # \w leaves these out
_LETTERS = rf"[^\W{_UNSPACED}]+(?:[{_MARKS}]++[^\W{_UNSPACED}]*+)*+"
_WORD = re.compile(
    rf"([{_HAN}]+)|((?:[A-Za-z]\.){{2,}}|(?<=\w)['’][sS]\b"
    rf"|{_LETTERS}(?:(?:['’](?![sS]\b)|(?<=\d)[.,:](?=\d)){_LETTERS})*%?|\S)"
)
_PHRASE_GAP = re.compile(rf"(?<=[{_WIDE}])\s+|(?<=\S)\s+(?=[{_WIDE}])")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ufeff\ud800-\udfff]")
_HAS_HAN = re.compile(f"[{_HAN}]").search
_IS_WIDE = re.compile(f"[{_WIDE}]").match
_SENTENCE_END = re.compile(
    r"[。！？]+[”’」』）]*|(?<![A-Z]\.[A-Z])(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)"
    r"(?<![.!?])[.!?]++[\"'”’)]*+(?=\s+[^\sa-z])"
    rf"|(?<![!?])[!?]++(?=[{_HAN}])|\n\s*\n"
)
_TAKES_NO_SPACE_BEFORE = {*".,;:!?%)]}”’-/…", "'s", "’s", "'S", "’S"}
_TAKES_NO_SPACE_AFTER = set("([{“‘-/$£€¥#@")


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).strip()


def split_words(text: str) -> list[str]:
    """The words and punctuation marks of cleaned text, as written. Only white space is left out."""
    found = _WORD.findall(text)
    if not _HAS_HAN(text):
        return [other for _, other in found]
    import rjieba

    words = []
    for chinese, other in found:
        if chinese:
            words += rjieba.cut(chinese)
        else:
            words.append(other)
    return words


def split_title(text: str) -> list[str]:
    return [word for phrase in _PHRASE_GAP.split(text) for word in (GAP, *split_words(phrase))][1:]


def split_sentences(text: str) -> list[str]:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    sentences = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [sentence for sentence in sentences if sentence]


class Article:
    """An article's first words, which remember their letter case and the spaces between them."""

    def __init__(self, text: str, max_words: int):
        text = clean(text)
        words = split_words(text)
        self.length = len(words)
        self.words = words[:max_words]
        self.spaced: list[bool] = []
        self._places: dict[str, list[int]] = defaultdict(list)
        end = 0
        for place, word in enumerate(self.words):
            start = text.index(word, end)
            self.spaced.append(start > end)
            self._places[word.lower()].append(place)
            end = start + len(word)

    def spell(self, words: Sequence[str]) -> list[str]:
        """Gives each word the article's letter case and any space before it, ready to be concatenated."""
        pieces: list[str] = []
        previous, in_quote = "", False
        for word in words:
            places = self._places.get(word.lower(), [])
            runs = [at for at in places if at and self.words[at - 1].lower() == previous.lower()]
            word = self._spelling(word, runs + places)
            if not pieces:
                space = False
                if word.islower() and self._first_letter().isupper():
                    word = word[0].upper() + word[1:]
            elif GAP in (previous, word):
                space = False
            elif runs:
                space = self.spaced[runs[0]] and not (_IS_WIDE(previous[-1]) and _IS_WIDE(word[0]))
            else:
                space = self._needs_space(previous, word, in_quote)
            pieces.append(" " * space + word)
            previous, in_quote = word, in_quote ^ (word == '"')
        return pieces

    def _first_letter(self) -> str:
        return next((word[0] for word in self.words if word[0].isalpha()), "")

    def _spelling(self, word: str, places: list[int]) -> str:
        for at in places:
            # A capital that only opens a sentence says nothing of the word.
            opens_sentence = at == 0 or self.words[at - 1] in ".!?"
            if not (opens_sentence and word.islower() and self.words[at] == word.capitalize()):
                return self.words[at]
        return word

    def _needs_space(self, previous: str, word: str, in_quote: bool) -> bool:
        if _IS_WIDE(previous[-1]) or _IS_WIDE(word[0]):
            return False
        if (word == '"' and in_quote) or (previous == '"' and in_quote):
            return False
        return word not in _TAKES_NO_SPACE_BEFORE and previous not in _TAKES_NO_SPACE_AFTER
