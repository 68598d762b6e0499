"""The one reader of articles. Markup is parsed, or refused by name, and never read as prose."""

import html
import re
import warnings
from pathlib import Path

from fastdims.errors import InputError
from fastdims.io.text import MAX_TEXT_BYTES, read_text
from fastdims.text.words import clean

MAX_ARTICLE = 1_000_000
"""In characters, once markup is removed."""

_MARKDOWN_SUFFIXES = (".md", ".markdown")
PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
READ_SUFFIXES = (".txt", ".text", *_MARKDOWN_SUFFIXES, *PAGE_SUFFIXES)
REFUSED_SUFFIXES = (".rtf", ".pdf", ".doc", ".docx", ".odt")
"""Of articles too, but reading one gives an error that says how to convert it."""
_FILE_SUFFIXES = (*READ_SUFFIXES, *REFUSED_SUFFIXES)

_BLOCKS = (
    "p|div|h[1-6]|li|ul|ol|dd|dt|tr|table|blockquote|pre|article|section|header|footer|figure|figcaption"
)
_INLINE = "a|b|i|u|em|strong|span|font|sub|sup|small|code|td|th|script|style"
# A tag counts if it closes an element or could not be prose: "List<String>" and "a <b and c> d" do not.
_HTML_TAG = re.compile(
    rf"</(?:{_BLOCKS}|{_INLINE})\s*>|<(?:br|hr)\s*/?>|<(?:img|iframe|div|p|a)\s+[\w-]+=|^<p>", re.IGNORECASE
)
_PAGE = re.compile(r"<!doctype\s+html|<html[\s>]|<head>|<body[\s>]", re.IGNORECASE)
_MARKDOWN = re.compile(r"\A#{1,3} [^#\n]+\n|\[[^\[\]\n]*\]\(https?://")
_ENTITY = re.compile(r"&#?\w{1,32};")
_FRONT_MATTER = re.compile(r"\A---\n\w[\w-]*:.*?\n---\n", re.DOTALL)
_REFUSED = re.compile(
    r"(?P<RTF>\{\\rtf)|(?P<PDF>%PDF-)|(?P<XML><\?xml|<(?:rss|feed)[\s>])|(?P<LaTeX>\\documentclass)"
    r"|(?P<MIME>MIME-Version:|From: <Saved by )"
)


def check_article(text: str) -> str:
    """Gives the prose of an article that may be plain text, HTML or Markdown.

    Args:
        text: The article. Of a whole web page only the article is kept.

    Returns:
        Clean text. `InputError` says why if it is empty, too long, in another format, or a mere link.

    Example:
        >>> check_article("<p>Salt &amp; pepper.</p><p>Stir.</p>")
        'Salt & pepper.\\n\\nStir.'
    """
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"the article is longer than the limit of {MAX_ARTICLE:,} characters")
    text = clean(text)
    if text.startswith("<") and _PAGE.search(text):
        text = _page_text(text)
    elif refused := _REFUSED.match(text):
        raise InputError(f"the article is {refused.lastgroup} markup; save it as plain text")
    elif (text.startswith("#") or "](http" in text) and _MARKDOWN.search(text):
        text = _markdown_text(text)
    else:
        text = strip_html(text)
    if len(text) > MAX_ARTICLE:
        raise InputError(f"the article is longer than the limit of {MAX_ARTICLE:,} characters")
    if not text:
        raise InputError("the article is empty")
    if text.startswith(("http://", "https://")) and len(text.split()) == 1 and text.isascii():
        raise InputError(f"the article is only a link, {text:.100}; give its text or the saved page")
    if names_a_file(text) and " " not in text:
        raise InputError(f"the article is only the name of a file, {text}, which was not found or not read")
    return text


def read_article_file(path: Path | str) -> str:
    """Reads an article from plain text, a saved web page or Markdown.

    Args:
        path: The file.

    Returns:
        Its prose, as `check_article` gives it.

    Example:
        >>> read_article_file("story.html")  # doctest: +SKIP
        'The mayor opened the bridge on Monday.'
    """
    text, suffix = read_text(path), Path(path).suffix.lower()
    try:
        if suffix in _MARKDOWN_SUFFIXES:
            text = _markdown_text(text)
        elif suffix in PAGE_SUFFIXES and _PAGE.search(text):
            text = _page_text(text)
        return check_article(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def names_a_file(text: str) -> bool:
    """Tells whether a cell may hold the path of an article, in place of its text.

    Args:
        text: The cell, without outer white space.

    Returns:
        Whether it is one short line that ends as a document's name does.

    Example:
        >>> names_a_file("stories/1.txt"), names_a_file("It rained.")
        (True, False)
    """
    return len(text) < 256 and text[-9:].lower().endswith(_FILE_SUFFIXES) and "\n" not in text


def strip_html(text: str) -> str:
    """Gives all the text of a piece of HTML, with a blank line between paragraphs.

    Args:
        text: HTML, or plain text, in which only entities change.

    Returns:
        The text.

    Example:
        >>> strip_html("<b>Rain</b> &amp; wind"), strip_html("a <b and c> d")
        ('Rain & wind', 'a <b and c> d')
    """
    if "<" in text and _HTML_TAG.search(text):
        return _fragment_text(text)
    return unescape(text)


def unescape(text: str) -> str:
    """Decodes HTML entities. Unlike `html.unescape`, it leaves those with no semicolon, as in a link.

    Args:
        text: Any text.

    Returns:
        The text with the entities' characters.

    Example:
        >>> unescape("It&#39;s at ?a=1&copy=2")
        "It's at ?a=1&copy=2"
    """
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def _page_text(page: str) -> str:
    warnings.filterwarnings("ignore", "SOCKS support in urllib3")  # trafilatura imports it, to fetch pages
    import trafilatura

    # The library falls back on any text at all, so a page of menus must lose them first.
    furniture = ["//nav", "//footer", "//noscript", "//button", "//*[@role='navigation']"]
    text = trafilatura.extract(page, include_comments=False, include_tables=False, prune_xpath=furniture)
    if not text or not re.search(r"[^.][.!?](?!\.)|[。！？।؟]|.{200}", text):  # not one sentence
        raise InputError("the web page holds no article; if a script loads it, copy its text from a browser")
    return clean("\n\n".join(filter(None, map(str.strip, text.splitlines()))))


def _markdown_text(markdown: str) -> str:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return _fragment_text(parser.render(_FRONT_MATTER.sub("", markdown)))


def _fragment_text(fragment: str) -> str:
    from lxml import etree
    from lxml.html import HTMLParser

    # In HTML a line end is only a space, but text with a few tags in it still parts paragraphs by lines.
    if re.search(r"</p>|<br", fragment, re.IGNORECASE):
        fragment = " ".join(fragment.split())
    root = etree.fromstring(f"<html><body>{fragment}", HTMLParser(remove_comments=True, huge_tree=True))
    etree.strip_elements(root, "script", "style", "template", with_tail=False)
    for element in root.iter(etree.Element):
        if re.fullmatch(f"{_BLOCKS}|hr", element.tag):
            element.text, element.tail = f"\n\n{element.text or ''}", f"\n\n{element.tail or ''}"
        elif element.tag in ("br", "td", "th"):
            element.tail = ("\n" if element.tag == "br" else " ") + (element.tail or "")
    lines = (" ".join(line.split()) for line in "".join(root.itertext()).splitlines())
    return clean(re.sub(r"\n{3,}", "\n\n", "\n".join(lines)))
