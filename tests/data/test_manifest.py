import csv
import io
import json

import pytest

from fastdims.data.manifest import BadRow, Row, read_article, read_manifest
from fastdims.errors import InputError

ROWS = [
    {
        "id": "007",
        "content": '香港失业率升至5.2%, 专家说:"形势严峻"。\n第二段; 完',
        "title": "香港失业率创新高",
    },
    {"id": "b", "content": "特区政府统计处今天公布了最新的数据。", "title": "政府公布数据"},
]


def table(delimiter=",", header=("id", "content", "title"), end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows([header, *(r.values() for r in ROWS)])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines.jsonl": LINES,
    "lines.json": "\n" + LINES.replace("}\n", "}\r\n\r\n"),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "objects.json": "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS),
    "plain.csv": table(),
    "excel.csv": "sep=;\r\n" + table(";", end="\r\n") + ";;\r\n\r\n",
    "tabs.tsv": table("\t"),
    "titled.csv": "Text\nNews, January 2026\n\n" + table(),
    "renamed.csv": table(header=(" ID", "Article", "SUMMARY ")),
}


def read(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return list(read_manifest(tmp_path / name, **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name, encoding):
    rows = read(tmp_path, name, FORMS[name], encoding)
    assert [{"id": row.id, "content": row.content, "title": row.title} for row in rows] == ROWS


def test_an_array_longer_than_the_buffer(tmp_path):
    rows = [{"content": "x" * size} for size in (200_000, *range(1, 900))]
    assert [row.content for row in read(tmp_path, "a.json", json.dumps(rows))] == [r["content"] for r in rows]


def test_columns_by_option(tmp_path):
    text = table(header=("id", "Story Text", "Head"))
    rows = read(tmp_path, "a.csv", text, columns={"content": "story text", "title": "Head"})
    assert [row.title for row in rows] == [row["title"] for row in ROWS]
    with pytest.raises(InputError, match="--column content=NAME"):
        read(tmp_path, "a.csv", text)
    with pytest.raises(InputError, match="no column is called clip"):
        read(tmp_path, "a.csv", table(), columns={"video": "clip"})


def test_paths_are_relative_to_the_manifest(tmp_path):
    text = 'content,frames,cover_index\na,x.jpg|d\\y.jpg,1.0\nb,"[""x.jpg"", ""d/y.jpg""]",\n'
    rows = read(tmp_path, "a.csv", text)
    assert [row.frames for row in rows] == [[str(tmp_path / "x.jpg"), str(tmp_path / "d/y.jpg")]] * 2
    assert [row.cover_index for row in rows] == [1, -1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"content": "a", "title": ', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"content": " \\u200b", "title": "t"}', "article is empty"),
        ('{"content": "a", "title": null}', "title is empty"),
        ('{"story": "a"}', "no content among story"),
        ('{"content": {"a": 1}, "title": "t"}', "not text"),
        ('{"content": "a", "title": "t", "video": "https://example.invalid/v.mp4"}', "is a link"),
        ('{"content": "a", "title": "t", "video": "v", "frames": ["f"]}', "more than one"),
        ('{"content": "a", "title": "t", "frames": ["f"], "cover_index": 1}', "count from 0"),
        ('{"content": "a", "title": "t", "frames": ["f"], "cover_index": 0.5}', "whole number"),
        pytest.param(json.dumps({"content": "a" * 1_000_001, "title": "t"}), "limit", id="too long"),
    ],
)
def test_a_bad_row_is_reported_with_its_number_and_costs_no_other(tmp_path, line, cause):
    *good, bad, last = read(tmp_path, "a.jsonl", f"{LINES}\n{line}\n{json.dumps(ROWS[0])}", need_title=True)
    assert all(isinstance(row, Row) for row in (*good, last))
    assert (type(bad), bad.number) == (BadRow, 4)
    assert cause in bad.cause


def test_stray_quotes_and_commas_cost_only_their_row(tmp_path):
    rows = read(tmp_path, "a.csv", 'content,title\n"open,t\nsecond,t\nwith, comma,t\n"fourth",t\n')
    assert [(row.number, getattr(row, "content", None)) for row in rows] == [
        (2, None),
        (3, "second"),
        (4, None),
        (5, "fourth"),
    ]
    rows = read(tmp_path, "a.tsv", 'content\ttitle\n"Yes" he said\tt\n"open\tt\nlast\tt\n')
    assert [row.content for row in rows] == ['"Yes" he said', '"open', "last"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("[]", "no rows"),
        (json.dumps(ROWS)[:-1], "row 3.*cut short"),
        (bytes(range(256)) * 9, "text"),
    ],
    ids=["empty", "empty array", "cut short", "binary"],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "a.json", text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_article_files(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(ROWS[0]["content"].replace("\n", "\r\n").encode(encoding))
    (tmp_path / "a.json").write_bytes(json.dumps(ROWS[0], ensure_ascii=False).encode(encoding))
    assert read_article(tmp_path / "a.txt") == read_article(tmp_path / "a.json") == ROWS[0]["content"]


def test_a_long_plain_start_or_one_stray_byte_does_not_garble_the_rest(tmp_path):
    plain = json.dumps({"content": "the plain words of an article " * 40_000}) + "\n"
    assert read(tmp_path, "a.jsonl", plain + LINES)[-1].content == ROWS[-1]["content"]
    bad, *rest = read(tmp_path, "b.jsonl", b'{"content": "\xff"}\n' + 20 * LINES.encode())
    assert "another encoding" in bad.cause
    assert [row.content for row in rest] == 20 * [row["content"] for row in ROWS]
