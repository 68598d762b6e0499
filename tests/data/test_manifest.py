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
    "wrapped.json": json.dumps({"tags": ["news"], "data": ROWS}, ensure_ascii=False),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "split.json": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "by_id.json": json.dumps({row["id"]: row for row in ROWS}, indent=1),
    "trailing.csv": "id,content,title\n" + table(end=",\n").partition("\n")[2],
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_long_plain_start_does_not_garble_the_rest(tmp_path, encoding):
    plain = json.dumps({"content": "the plain words of an article " * 20_000}) + "\n"
    assert read(tmp_path, "a.jsonl", 3 * plain + LINES, encoding)[-1].content == ROWS[-1]["content"]


def test_a_character_that_was_cut_short_costs_only_its_row(tmp_path):
    *good, bad = read(tmp_path, "a.csv", (table() + "c,特区政府").encode()[:-1])
    assert [row.content for row in good] == [row["content"] for row in ROWS]
    assert "another encoding" in bad.cause


def test_an_array_as_python_writes_it(tmp_path):
    """NaN, large numbers and half an emoji are not strict JSON, or not what every parser takes."""
    rows = [{"id": 2**70 + n, "content": 'x": NaN, y', "title": float("nan")} for n in range(3000)]
    *read_rows, last = read(tmp_path, "a.json", json.dumps([*rows, {"content": "Wow \ud83d"}]))
    assert [(row.id, row.content, row.title) for row in read_rows] == [
        (str(row["id"]), row["content"], "") for row in rows
    ]
    assert last.content.startswith("Wow")


def test_quotes_in_different_rows_of_a_tsv_do_not_join_them(tmp_path):
    contents = ['"We will win, the coach said', "Second.", "Third.", 'The screen measures 27"', "Fifth."]
    text = "id\ttitle\tcontent\n" + "".join(f"{n}\tT\t{content}\n" for n, content in enumerate(contents))
    assert [row.content for row in read(tmp_path, "a.tsv", text)] == contents
    [row] = read(tmp_path, "b.tsv", 'title\tcontent\nT\t"One.\n\tTwo."\n')
    assert row.content == "One.\n\tTwo."


@pytest.mark.parametrize("others", ["", "T,Text,\n"])
def test_a_split_cell_is_named_even_if_the_last_cell_is_empty(tmp_path, others):
    bad, *_ = read(tmp_path, "a.csv", f"title,content,source\nPrices rise, bank says,The text,\n{others}")
    assert bad.number == 2 and "too many cells" in bad.cause


def test_a_cell_may_name_the_file_of_its_article(tmp_path):
    (tmp_path / "my story.txt").write_text("The mayor opened the bridge.\n")
    found, missing = read(tmp_path, "a.csv", "id,article\n1,my story.txt\n2,other.txt\n")
    assert found.content == "The mayor opened the bridge."
    assert "name of a file, other.txt" in missing.cause


def test_one_list_alone_is_ambiguous(tmp_path):
    with pytest.raises(InputError, match="paragraphs, or articles"):
        read(tmp_path, "a.json", '{"content": ["One.", "Two."]}')
    [row] = read(tmp_path, "a.json", '{"content": ["One.", "Two."], "title": "T"}')
    assert row.content == "One.\nTwo."


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("video_file,cover_index", "a.mp4,3", "--column video=video_file"),
        ("source,cover", "a.MOV,a.jpg", "--column video=source"),
        ("frame_list,cover_index", "a.jpg|b.jpg,1", "--column frames=frame_list"),
        ("video,cover_index", ",3", "no row has a video"),
    ],
)
def test_covers_with_no_video_column_are_refused(tmp_path, columns, cells, message):
    text = f"content,{columns}\nText,{cells}\n"
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.csv", text)
    assert read(tmp_path, "a.csv", text, need_media=False) == [Row(2, "1", "Text", frames=[])]


def test_a_row_with_a_cover_and_no_video_may_stand_beside_others(tmp_path):
    rows = read(tmp_path, "a.csv", "content,video,cover_index\nOne,,3\nTwo,a.mp4,3\n")
    assert [row.cover_index for row in rows] == [-1, 3]


def test_a_title_that_is_already_cut_gives_the_uncut_target(tmp_path):
    [row] = read(tmp_path, "a.csv", "content,title\n香港失业率升至新高。,香港 失业率 创 新高\n")
    assert row.title == ROWS[0]["title"]


def test_the_files_of_the_vmsmo_crawler(tmp_path):
    post = {"id": "A", "video_url": "无", "image_url": "无", "publish_tool": "无"}
    posts = [post | {"content": "【#大雨#来袭】全市中小学停课。"}, post | {"content": "早安。"}]
    text = json.dumps({"user": {"id": "1", "nickname": "新闻"}, "weibo": posts}, ensure_ascii=False)
    titled, untitled = read(tmp_path, "a.json", text, need_title=True)
    assert titled == Row(1, "A", "全市中小学停课。", "大雨来袭", frames=[])
    assert untitled.cause == "the title is empty"
