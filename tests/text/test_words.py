import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdims.data.vocabulary import SPECIAL, Texts, Vocabulary
from fastdims.model.config import EOS, PAD, UNK
from fastdims.settings import TextSettings
from fastdims.text.sentences import split_sentences
from fastdims.text.spelling import Article
from fastdims.text.words import clean, rejoin_title, split_title, split_words
from fastdims.training.metrics import rouge


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("NASA's U.S. team won't pay $1,200.50.", "NASA|'s|U.S.|team|won't|pay|$|1,200.50|."),
        ("香港失业率升至5.2%，iPhone15涨价", "香港|失业率|升至|5.2%|，|iPhone15|涨价"),
        ("Café naïve, Привет हिन्दी", "Café|naïve|,|Привет|हिन्दी"),
    ],
)
def test_words(text, words):
    assert split_words(text) == words.split("|")


@given(st.text())
def test_splitting_loses_only_white_space(text):
    assert "".join(split_words(clean(text))) == "".join(clean(text).split())


def test_terminal_colours_are_not_words():
    assert clean("\x1b[38;5;71mRain\x1b[0m") == "Rain"


def test_sentences():
    text = "Dr. Li joined the U.S. Army. It paid 5.2 dollars! 他说：“好。”再见"
    assert split_sentences(text) == [
        "Dr. Li joined the U.S. Army.",
        "It paid 5.2 dollars!",
        "他说：“好。”",
        "再见",
    ]


@pytest.mark.parametrize(
    ("article", "summary"),
    [
        ("The agency said NASA's iPhone-based probe failed.", "NASA's iPhone-based probe failed"),
        ("The probe hit a rock - and sank.", 'Probe, says the chief, was "lost" (for $5)'),
        ("Prices of COVID-19 tests fell - again", "COVID-19 tests fell - again"),
        ("应习近平邀请，总统将访华。", "应习近平邀请 总统将访华"),
        ("苹果发布iPhone 15 Pro手机，涨价5%", "iPhone 15 Pro涨价5%"),
        ("mix the eggs", "eggs, mixed"),
    ],
)
def test_words_join_as_a_person_would_write_them(article, summary):
    assert "".join(Article(article, 100).spell([word.lower() for word in split_title(summary)])) == summary


@pytest.mark.parametrize(
    ("words", "summary"),
    [
        ("trial show ' to ' ' ' show '", "Trial show 'to' show"),
        ("' fair ' trial , says ' judge '", "'Fair' trial, says 'judge'"),
        ("trial ' trial ends", "Trial ends"),
        ('judge " calls \' time " ”', 'Judge "calls time"'),
        ("players ' union ' ends ' trial", "Players' union 'ends' trial"),
        ("trial of the ' 90s", "Trial of the '90s"),
        ("“ 大雨 ” 停课 《 通知", "“大雨”停课通知"),
    ],
)
def test_quotes_close_and_touch_their_words(words, summary):
    pieces = Article("The players' union said: 'the trial is fair'.", 100).spell(words.split())
    assert ("".join(pieces), len(pieces)) == (summary, len(words.split()))


@pytest.mark.parametrize(
    ("cut", "uncut"),
    [
        ("香港 失业率 升至 5.2 % ， 创 新高", "香港失业率升至5.2%，创新高"),
        ("苹果 发布 iPhone 15 手机", "苹果发布iPhone 15手机"),
        ("大雨 来袭   学校 停课", "大雨来袭 学校停课"),
    ],
)
def test_a_title_that_is_already_cut_is_rejoined(cut, uncut):
    assert rejoin_title(cut, "") == uncut


def test_a_short_title_is_cut_if_its_article_is():
    assert rejoin_title("学校 停课", "今天 全市 普降 大雨 ， 中小学 停课 一天 。") == "学校停课"


@pytest.mark.parametrize(
    "title",
    [
        "学校 停课",
        "稳增长 促改革 惠民生",
        "人才辈出 人尽其才 才尽其用",
        "大雨来袭 学校停课 航班取消",
        "A b c",
    ],
)
def test_a_headline_keeps_its_gaps(title):
    assert rejoin_title(title, "今天全市普降大雨，中小学停课一天。") == title


@pytest.mark.parametrize(("word", "other"), [("दिल", "दाल"), ("ดี", "ดู"), ("ကို", "ကူ")])
def test_vowel_signs_count_in_character_rouge(word, other):
    shared = len(set(word) & set(other))
    precision, recall, _ = rouge([word], [other + "!"], "character")[0, 0]
    assert (precision, recall) == (shared / len(other), shared / len(word))


def test_the_vocabulary_counts_across_letter_case_and_keeps_the_usual_spelling():
    texts = Texts.of([["NASA", "nasa", "rare", "unread"], ["NASA", "a", "a", "unread"]], [["b"], ["b"]])
    vocabulary = Vocabulary.build([texts], TextSettings(source_length=3, min_count=2))
    assert vocabulary.words[4:] == ["NASA", "a", "b"]
    assert len(Vocabulary.build([texts], TextSettings(max_vocabulary=5, min_count=1))) == 5


sentences = st.lists(st.sampled_from(["a", "A", "b", "x", "X", "y", "z"]), min_size=1, max_size=9)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=5))
def test_ids_equal_those_of_a_word_by_word_loop(rows):
    vocabulary = Vocabulary([*SPECIAL.values(), "a", "b"])
    source, target = vocabulary.encode(Texts.of(*zip(*rows, strict=True)), 6, 4)
    for index, (article, title) in enumerate(rows):
        ids = {"a": 4, "b": 5}
        expected = [ids.setdefault(word.lower(), len(ids) + 4) for word in article[:6]]
        assert source[index].tolist() == (expected + [PAD] * 6)[:6]
        wanted = [ids.get(word.lower(), UNK) for word in title[:4]]
        assert target[index].tolist() == [*wanted, EOS, *[PAD] * 4][:5]
        restored = vocabulary.decode(source[index].tolist(), article[:6])
        assert np.array_equal(np.char.lower(restored), np.char.lower(article[:6]))
