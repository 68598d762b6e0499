"""From words to the ids that the model reads, and back."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fastdims.io.files import reading
from fastdims.model.config import BOS, EOS, PAD, UNK
from fastdims.settings import TextSettings

SPECIAL = {PAD: "<pad>", UNK: "<unk>", BOS: "<s>", EOS: "</s>"}


class Texts(NamedTuple):
    """Articles and titles as indices into their own list of words, so they suit any vocabulary.

    Example:
        >>> Texts.of([["rain", "fell"]], [["rain"]]).content
        array([0, 1], dtype=int32)
    """

    words: list[str]
    content: np.ndarray
    """int32: all the articles, one after another."""
    content_length: np.ndarray
    title: np.ndarray
    title_length: np.ndarray

    @classmethod
    def of(cls, contents: Sequence[Sequence[str]], titles: Sequence[Sequence[str]]) -> Self:
        """From the words of each article and of each title."""
        words = list(dict.fromkeys(chain(*contents, *titles)))
        index_of = {word: index for index, word in enumerate(words)}.__getitem__
        return cls(
            words=words,
            content=np.fromiter(map(index_of, chain(*contents)), np.int32),
            content_length=np.fromiter(map(len, contents), np.int32),
            title=np.fromiter(map(index_of, chain(*titles)), np.int32),
            title_length=np.fromiter(map(len, titles), np.int32),
        )

    def padded(self, source_width: int, target_width: int) -> tuple[np.ndarray, np.ndarray]:
        """The first words of each article and title, then -1."""
        source = _pad(self.content, self.content_length, source_width)
        return source, _pad(self.title, self.title_length, target_width)


class Vocabulary:
    """Letter case does not tell words apart. Each word is kept in its most common spelling.

    Args:
        words: By id, starting with the four special ones.

    Example:
        >>> vocabulary = Vocabulary.build(prepared.texts(), TextSettings())
        >>> source, target = vocabulary.encode(texts, source_width=160, target_width=30)
    """

    def __init__(self, words: list[str]):
        self.words = words
        self._ids = {word.lower(): number for number, word in enumerate(words)}

    def __len__(self) -> int:
        return len(self.words)

    @classmethod
    def build(cls, corpus: Iterable[Texts], settings: TextSettings) -> Self:
        """Of the common words among those that the model will read."""
        spellings: Counter[str] = Counter()
        for texts in corpus:
            read = np.hstack(texts.padded(settings.source_length, settings.target_length))
            seen = np.bincount(read[read >= 0], minlength=len(texts.words))
            spellings.update(dict(zip(texts.words, seen.tolist(), strict=True)))
        counts: Counter[str] = Counter()
        usual: dict[str, str] = {}
        for word, count in spellings.most_common():
            counts[usual.setdefault(word.lower(), word)] += count
        floor = settings.min_count_for(counts.total())
        common = counts.most_common(settings.max_vocabulary - len(SPECIAL))
        return cls([*SPECIAL.values(), *(word for word, count in common if count >= floor)])

    @classmethod
    def load(cls, path: Path) -> Self:
        """From a model's `vocabulary.json`."""
        with reading(path):
            return cls(json.loads(path.read_bytes()))

    def serialised(self) -> bytes:
        """The content of the file that `load` reads."""
        return json.dumps(self.words, ensure_ascii=False, indent=0).encode()

    def encode(self, texts: Texts, source_width: int, target_width: int) -> tuple[np.ndarray, np.ndarray]:
        """`Batch.source` [rows, source_width] and `Batch.target` [rows, target_width + 1], as int32."""
        size, unknown = len(self), dict[str, int]()
        ids = [
            self._ids.get(word) or unknown.setdefault(word, size + len(unknown))
            for word in map(str.lower, texts.words)
        ]
        table = np.array([*ids, PAD], np.int32)
        source, target = texts.padded(source_width, target_width)
        # With each title after its article, an unknown word's first position says whether it can be copied.
        both = table[np.hstack([source, target, np.full((len(source), 1), -1)])]
        row, column = np.nonzero(both >= size)
        row_and_word = row * (size + len(unknown)) + both[row, column]
        _, first, same = np.unique(row_and_word, return_index=True, return_inverse=True)
        is_first = np.zeros(both.shape, bool)
        is_first[row[first], column[first]] = True
        number, origin = is_first.cumsum(axis=1) - 1, column[first][same]
        both[row, column] = np.where(origin < source_width, size + number[row, origin], UNK)
        both[np.arange(len(both)), source_width + np.minimum(texts.title_length, target_width)] = EOS
        return both[:, :source_width], both[:, source_width:]

    def known_share(self, words: Sequence[str]) -> float:
        """Of the words that have letters."""
        known = [word.lower() in self._ids for word in words if word[0].isalpha()]
        return sum(known) / len(known) if known else 1.0

    def decode(self, ids: Iterable[int], article: Sequence[str]) -> list[str]:
        """The words of a summary, with those that only the article has."""
        unknown: dict[str, str] = {}
        for word in article:
            if word.lower() not in self._ids:
                unknown.setdefault(word.lower(), word)
        extra, size = list(unknown.values()), len(self)
        return [self.words[n] if n < size else extra[n - size] for n in ids if n not in SPECIAL]


def _pad(flat: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    column = np.arange(width)
    offsets = (lengths.cumsum() - lengths)[:, None] + column
    return np.concatenate([flat, [-1]])[np.where(column < lengths[:, None], offsets, -1)]
