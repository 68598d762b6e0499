import gzip
import io
import json
import zipfile

import pytest

from fastdims.data.manifest import read_article, read_manifest
from fastdims.errors import InputError
from fastdims.io.articles import check_article

FIRST = "The mayor opened the new bridge on Monday, after four years of work & two floods on the river."
SECOND = "It's the longest in the county, and the first buses will cross it before the end of the month."
PROSE = f"{FIRST}\n\n{SECOND}"
PARAGRAPHS = f"<p>{FIRST.replace('&', '&amp;')}</p>\n<p>{SECOND}</p>".replace("new ", "<b>new</b>\n ")
PAGE = """<!DOCTYPE html><html><head><title>Daily News</title><style>p {{ color: red }}</style></head><body>
<nav><a href="/">Home</a> <a href="/sport">Sport</a></nav>{}<script>track("view");</script>
<footer>All rights reserved.</footer></body></html>"""
MARKDOWN = PROSE.replace("new bridge", "**new** [bridge](https://example.invalid/bridge)")


@pytest.mark.parametrize(
    "text",
    [PAGE.format(f"<article>{PARAGRAPHS}</article>"), PARAGRAPHS, MARKDOWN],
    ids=["page", "html", "md"],
)
def test_markup_is_parsed_in_a_file_in_a_cell_and_in_python(saved, text):
    [row] = read_manifest(saved(json.dumps({"content": text, "title": "<b>Bridge</b> &amp; bus"}), "a.jsonl"))
    assert read_article(saved(text)) == check_article(text) == row.content == PROSE
    assert row.title == "Bridge & bus"


def test_a_markdown_file_loses_its_front_matter_and_marks(saved):
    text = (
        "---\ntitle: Bridge\n---\nBridge\n======\n\n> It *opened* ![a view](b.png)on\nMonday.\n\n- One\n- Two"
    )
    assert read_article(saved(text, "a.md")) == "Bridge\n\nIt opened on Monday.\n\nOne\n\nTwo"


@pytest.mark.parametrize(
    "text",
    [
        "Return a List<String> when a <b and c> d holds, or use the <html> tag.",
        "#话题#张**和李**说：3 < 5。",
        "AT&T said 2 * 3 * 4 is [sic] (see ?a=1&copy=2).",
        "He saved it as notes.txt",
    ],
)
def test_prose_that_looks_like_markup_is_unchanged(text):
    assert check_article(text) == text


@pytest.mark.parametrize(
    "body",
    ["", "<div>Loading...</div>", '<div id="root"></div><noscript>Please enable JavaScript.</noscript>'],
)
def test_a_page_with_no_article_gives_one_line(saved, body):
    with pytest.raises(InputError, match=r"^[^\n]*a\.html: the web page holds no article[^\n]*$"):
        read_article(saved(PAGE.format(body), "a.html"))


def archive(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, PROSE)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "format"),
    [
        ("a.rtf", rb"{\rtf1\ansi {\fonttbl\f0\fswiss Helvetica;} \f0 The mayor opened it.}", "RTF"),
        ("a.txt", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "PDF"),
        ("a.docx", archive("[Content_Types].xml", "word/document.xml"), "DOCX"),
        ("a.xlsx", archive("[Content_Types].xml", "xl/workbook.xml"), "XLSX"),
        ("a.jsonl.gz", gzip.compress(json.dumps({"content": PROSE}).encode(), mtime=0), "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(tmp_path, name, data, format):
    (path := tmp_path / name).write_bytes(data)
    for read in (read_article, lambda path: list(read_manifest(path))):
        with pytest.raises(InputError, match=f": .*{format}"):
            read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r"{\rtf1 Hello}", "RTF"),
        ('<?xml version="1.0"?><nitf>Hello</nitf>', "XML"),
        ("https://example.invalid/story", "only a link"),
        ("story.txt", "only the name of a file"),
        ("<p></p>", "empty"),
    ],
)
def test_text_that_is_no_article_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        check_article(text)
