"""Splitting Chinese and English into words."""

import re
import unicodedata

TOKENIZER = "jieba-words-1"
"""Names the rules of `split_words` and `split_title`. Models and prepared data record it, so a change to
those rules needs a new name."""

GAP = " "
"""The word for a space between Chinese phrases, which headlines use as punctuation."""

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""Chinese characters, as the inside of a regular expression's character class."""
_UNSPACED = f"{HAN}\u3040-\u30ff"
WIDE = f"{_UNSPACED}\u3000-\u303f\uff00-\uffef"
"""The same for all that is written without spaces: Chinese, Japanese and their punctuation."""

_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0eff"  # \w leaves these out
_LETTERS = rf"[^\W{_UNSPACED}]+(?:[{_MARKS}]++[^\W{_UNSPACED}]*+)*+"
_WORD = re.compile(
    rf"([{HAN}]+)|((?:[A-Za-z]\.){{2,}}|(?<=\w)['’][sS]\b"
    rf"|{_LETTERS}(?:(?:['’](?![sS]\b)|(?<=\d)[.,:](?=\d)){_LETTERS})*%?|\S)"
)
_PHRASE_GAP = re.compile(rf"(?<=[{WIDE}])\s+|(?<=\S)\s+(?=[{WIDE}])")
_WORD_GAP = re.compile(rf"(?<=[{WIDE}]) (?=\S)|(?<=\S) (?=[{WIDE}])|(?<=\d) (?=%)")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ufeff\ud800-\udfff]")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HAS_HAN = re.compile(f"[{HAN}]").search
_HAN_RUN = re.compile(f"[{HAN}]+")


def clean(text: str) -> str:
    """Removes invisible characters, colour codes and outer white space, and composes accents (NFC).

    Args:
        text: Any text.

    Returns:
        The text as the other functions of this package expect it.

    Example:
        >>> clean(" news ")
        'news'
    """
    if "\x1b" in text:
        text = _TERMINAL_COLOUR.sub("", text)
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).strip()


def split_words(text: str) -> list[str]:
    """Splits text into words and punctuation marks, as written. Only white space is left out.

    Args:
        text: Text that `clean` returned.

    Returns:
        The words in order. Chinese is cut by jieba.

    Example:
        >>> split_words("It costs $1,200.")
        ['It', 'costs', '$', '1,200', '.']
    """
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
    """Splits a title as `split_words` does, with a `GAP` for each space between Chinese phrases.

    Args:
        text: Text that `clean` returned.

    Returns:
        The words in order.

    Example:
        >>> split_title("大雨 停课")
        ['大雨', ' ', '停课']
    """
    return [word for phrase in _PHRASE_GAP.split(text) for word in (GAP, *split_words(phrase))][1:]


def rejoin_title(title: str, article: str) -> str:
    """Removes the spaces from a Chinese title that was already cut into words.

    Args:
        title: A title, cut or not.
        article: Its article. If that is cut into words, a title of two short pieces is too.

    Returns:
        The title as its author wrote it. A headline whose spaces part phrases is unchanged.

    Example:
        >>> rejoin_title("香港 失业率 创 新高", "")
        '香港失业率创新高'
    """
    if " " not in title or not _HAS_HAN(title):
        return title
    runs = _HAN_RUN.findall(title)
    has_short_runs = sum(map(len, runs)) < 4 * len(runs)  # unlike phrases, or a slogan of idioms
    if _is_cut_article(article):
        is_cut = has_short_runs or _is_single_words(title)
    else:
        is_cut = has_short_runs and _is_single_words(title)
    if is_cut:
        # A word cutter leaves a run of spaces where the headline had a gap of its own.
        return " ".join(_WORD_GAP.sub("", title).split())
    return title


def _is_cut_article(article: str) -> bool:
    opening = article[:80]
    return opening.count(" ") > max(4, len(opening) // 5) and len(_HAN_RUN.findall(opening)) > 4


def _is_single_words(title: str) -> bool:
    """Whether nearly all of three or more pieces are single words."""
    pieces = [piece for piece in title.split() if _HAS_HAN(piece)]
    return len(pieces) >= 3 and sum(len(split_words(piece)) == 1 for piece in pieces) >= 0.7 * len(pieces)
