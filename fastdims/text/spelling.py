"""Joining a summary's words with the letter case and spacing of its article."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from fastdims.text.words import GAP, WIDE, clean, split_words

_IS_WIDE = re.compile(f"[{WIDE}]").match
_TAKES_NO_SPACE_BEFORE = {*".,;:!?%)]}-/…", "'s", "’s", "'S", "’S"}
_TAKES_NO_SPACE_AFTER = set("([{-/$£€¥#@")
_CLOSING_QUOTE = {"'": "'", '"': '"', "‘": "’", "“": "”", "«": "»", "「": "」", "『": "』", "《": "》"}
_QUOTES = {*_CLOSING_QUOTE, *_CLOSING_QUOTE.values()}


class _Quote(Enum):
    OPENS = auto()
    """Touches the word after it."""
    CLOSES = auto()
    """Touches the word before it."""
    LOOSE = auto()
    """Has no partner or encloses no word, and is left out."""


class Article:
    """An article's first words, which remember their letter case and the spaces between them.

    Args:
        text: The article.
        max_words: How many words the model reads.

    Attributes:
        words: The words that the model reads.
        length: The number of words in the whole article.
        spaced: For each of `words`, whether white space comes before it.

    Example:
        >>> Article("NASA's probe failed.", max_words=3).words
        ['NASA', "'s", 'probe']
    """

    def __init__(self, text: str, max_words: int):
        text = clean(text)
        words = split_words(text)
        self.length = len(words)
        self.words = words[:max_words]
        self.spaced: list[bool] = []
        self._positions: dict[str, list[int]] = defaultdict(list)
        end = 0
        for position, word in enumerate(self.words):
            start = text.index(word, end)
            self.spaced.append(start > end)
            self._positions[word.lower()].append(position)
            end = start + len(word)

    def spell(self, words: Sequence[str]) -> list[str]:
        """Gives each word the article's letter case and any space before it.

        Args:
            words: A summary's words, in any letter case.

        Returns:
            One piece for each word, ready to be concatenated. A loose quotation mark's piece is empty.

        Example:
            >>> Article("The NASA probe failed.", 100).spell(["nasa", "'", "failed", "'", "'"])
            ['NASA', " '", 'failed', "'", '']
        """
        quotes = self._quote_roles(words)
        pieces: list[str] = []
        previous, previous_quote, has_begun = "", None, False
        for index, word in enumerate(words):
            quote = quotes.get(index)
            repeats_across_quote = pieces[-1:] == [""] and word.lower() == previous.lower() and not quote
            if quote is _Quote.LOOSE or repeats_across_quote:
                pieces.append("")
                continue
            in_same_order = self._positions_after(previous, word)
            word = self._spelling(word, in_same_order + self._positions.get(word.lower(), []))
            if not has_begun and word.islower() and self._first_letter().isupper():
                word = word[0].upper() + word[1:]
            touches_quote = previous_quote is _Quote.OPENS or quote is _Quote.CLOSES
            if not previous or GAP in (previous, word) or touches_quote:
                spaced = False
            elif in_same_order and not (quote or previous_quote):
                is_chinese = _IS_WIDE(previous[-1]) and _IS_WIDE(word[0])
                spaced = self.spaced[in_same_order[0]] and not is_chinese
            else:
                spaced = _needs_space(previous, word)
            pieces.append(f" {word}" if spaced else word)
            previous, previous_quote, has_begun = word, quote, has_begun or not quote
        return pieces

    def _quote_roles(self, words: Sequence[str]) -> dict[int, _Quote]:
        """The role of each quotation mark, by its index in `words`."""
        roles: dict[int, _Quote] = {}
        unclosed: list[int] = []
        for index, word in enumerate(words):
            if word not in _QUOTES:
                continue
            roles[index] = _Quote.LOOSE
            previous, following = words[index - 1] if index else "", "".join(words[index + 1 : index + 2])
            opening = next((start for start in unclosed if _CLOSING_QUOTE[words[start]] == word), None)
            if opening is not None:
                del unclosed[unclosed.index(opening) :]
                if any(character.isalnum() for character in "".join(words[opening:index])):
                    roles[opening], roles[index] = _Quote.OPENS, _Quote.CLOSES
            elif self._is_possessive(previous, word):
                roles[index] = _Quote.CLOSES
            elif word in "'’" and re.fullmatch(r"\d0s", following):  # the '90s
                roles[index] = _Quote.OPENS
            elif word in _CLOSING_QUOTE:
                unclosed.append(index)
        return roles

    def _is_possessive(self, previous: str, mark: str) -> bool:
        """Whether the article has the same plural with an apostrophe, as in "the players' union"."""
        is_plural = mark in "'’" and previous.lower().endswith("s")
        return is_plural and any(not self.spaced[found] for found in self._positions_after(previous, mark))

    def _positions_after(self, previous: str, word: str) -> list[int]:
        """Where the article has `word` right after `previous`."""
        positions = self._positions.get(word.lower(), [])
        return [found for found in positions if found and self.words[found - 1].lower() == previous.lower()]

    def _first_letter(self) -> str:
        return next((word[0] for word in self.words if word[0].isalpha()), "")

    def _spelling(self, word: str, positions: list[int]) -> str:
        for position in positions:
            # A capital that only opens a sentence says nothing of the word.
            opens_sentence = position == 0 or self.words[position - 1] in ".!?"
            if not (opens_sentence and word.islower() and self.words[position] == word.capitalize()):
                return self.words[position]
        return word


def _needs_space(previous: str, word: str) -> bool:
    if _IS_WIDE(previous[-1]) or _IS_WIDE(word[0]):
        return False
    return word not in _TAKES_NO_SPACE_BEFORE and previous not in _TAKES_NO_SPACE_AFTER
