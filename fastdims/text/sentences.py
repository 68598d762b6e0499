"""Splitting Chinese and English into sentences."""

import re

from fastdims.text.words import HAN

_SENTENCE_END = re.compile(
    r"[。！？]+[”’」』）]*|(?<![A-Z]\.[A-Z])(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)"
    r"(?<![.!?])[.!?]++[\"'”’)]*+(?=\s+[^\sa-z])"
    rf"|(?<![!?])[!?]++(?=[{HAN}])|\n\s*\n"
)


def split_sentences(text: str) -> list[str]:
    """Splits text at the ends of sentences and paragraphs, but not after initials or titles such as Dr.

    Args:
        text: Prose.

    Returns:
        The sentences in order, without outer white space.

    Example:
        >>> split_sentences("Dr. Li left. It rained.")
        ['Dr. Li left.', 'It rained.']
    """
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    sentences = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [sentence for sentence in sentences if sentence]
