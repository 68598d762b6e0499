import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.text.phrases import as_headline, count_words, shorten, without_unfinished_end
from fastdims.text.tenses import present_forms
from fastdims.text.terms import split_terms

ENGLISH = (
    'Mr. Kim Jong-un told the Bank of England on Monday that the "new river deal" (signed in New York) is '
    "worth $5.2 million, and the union's 1 500 staff called it 'a fair price' for all of them."
)
CHINESE = (
    "据报道，俄罗斯总统普京在莫斯科的会议上宣布了《国家能源发展规划》，"
    "将在今年向东部地区投入233.3万元和1300多台设备。"
)


@pytest.mark.parametrize(
    ("text", "limit", "expected"),
    [
        ("A bridge opened in the north of the city.", 8, "A bridge opened"),
        (
            "The river rose overnight, closing roads in the north of the county.",
            8,
            "The river rose overnight",
        ),
        ("It fits, as it is", 6, "It fits, as it is"),
        (
            "Drei Menschen starben bei einem Brand in der Altstadt von Köln.",
            8,
            "Drei Menschen starben bei einem Brand",
        ),
        ("Three people in the old town die when a fire spreads", 8, "Three people in the old town die"),
        ("大桥今天正式通车，沿线的市民纷纷前来参观。", 7, "大桥今天正式通车"),
        ('"We will fight on in the north until the very end," he said.', 7, '"We will fight"'),
        ("today i 'm making fried chicken with a lot of salt", 9, "today i 'm making fried chicken"),
        ("of the and", 2, "of the"),
    ],
)
def test_a_text_is_cut_at_its_best_break(text, limit, expected):
    assert shorten(text, limit) == expected


@pytest.mark.parametrize("limit", range(6, 50))
def test_no_limit_leaves_a_dangling_end(limit):
    english, chinese = shorten(ENGLISH, limit), shorten(CHINESE, limit)
    assert not re.search(r"(\b(the|of|on|in|that|is|and|a|for|Bank|New|Kim|Jong|'s|1|5\.2)|[,$(-])$", english)
    assert not re.search(r"([的在将向和，《\d万多])$", chinese)
    assert english.count('"') % 2 == english.count("(") - english.count(")") == 0
    assert ("'a" in english) == ("price'" in english)
    assert chinese.count("《") == chinese.count("》")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"\"'(),.。-$ 的三万カ", " of", " New", "5", "北京", "go"])), st.integers(1, 12)
)
def test_any_text_gives_a_piece_of_itself_that_fits(pieces, limit):
    text = "".join(pieces).strip()
    for result in (shorten(text, limit), as_headline(text, limit)):
        assert text.startswith(result.rstrip("\"')"))
        assert count_words(result) <= limit
        assert bool(result) == bool(text)
    assert text.startswith(without_unfinished_end(text).rstrip("\"')"))


def test_the_limit_can_be_in_any_unit():
    assert shorten("Floods close roads in the north of Wales", 25, count=len) == "Floods close roads"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It rained. The river rose by", "It rained."),
        ('It rained. He said "run."', 'It rained. He said "run."'),
        ('It rained and he said "Go. Run', 'It rained and he said "Go."'),
        ("The river rose two metres near Shrews", "The river rose two metres"),
        ("大桥今天通车，沿线的", "大桥今天通车"),
        ("Floods", "Floods"),
        ("", ""),
    ],
)
def test_what_a_search_broke_off_is_mended(text, expected):
    assert without_unfinished_end(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A bridge opened. Crowds came.", "A bridge opened"),
        ("Storms hit the U.S.", "Storms hit the U.S."),
        ("Is it safe? Nobody knows.", "Is it safe?"),
        ("Nobody knew what it was for.", "Nobody knew what it was for"),
        ("today we make pasta with the", "today we make pasta"),
        ("大桥今天通车。市民前来参观。", "大桥今天通车"),
    ],
)
def test_a_headline_is_one_line_with_no_full_stop(text, expected):
    assert as_headline(text) == expected


@pytest.mark.parametrize(
    ("text", "term"),
    [
        ("It fell to -5 overnight", "-5"),
        ("They won 3-1 at home", "3-1"),
        ("Some two hundred twenty thousand came", "two hundred twenty thousand"),
        ("Une hausse de 2 % du salaire", "2 %"),
        ("Il y a 1 500 places", "1 500"),
        ("共有1300多家企业参展", "1300多家"),
        ("第七届博览会开幕", "第七届"),
        ("会议于5月22日举行", "5月22日"),
        ("ウクライナの首都で会議が開かれた", "ウクライナ"),
    ],
)
def test_a_number_or_a_name_is_one_term(text, term):
    assert term in [each.text for each in split_terms(text)]


@pytest.mark.parametrize(
    ("past", "present"),
    [("voted", "votes"), ("banned", "bans"), ("killed", "kills"), ("died", "dies"), ("denied", "denies"),
     ("launched", "launches"), ("won", "wins"), ("warned", "warn")],
)  # fmt: skip
def test_the_present_tense_is_among_the_guesses(past, present):
    assert present in present_forms(past)
