import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.settings import Decoding
from fastdims.writers.headline import HeadlineWriter
from fastdims.writers.instructed.lexicon import START, Lexicon
from tests.writers.tiny import CHINESE, ENGLISH

END = 0


def by_character(source, extra=("to", "of", ",", "称"), **limits):
    """One token a character: no vocabulary has pieces that assemble more freely."""

    def encode(texts):
        return [[ord(character) for character in text] for text in texts]

    return Lexicon(source, extra, encode, END, Decoding(**limits))


def accepts(lexicon, text):
    state = START
    for token in [*map(ord, text), END]:
        state = lexicon.advance(state, token)
    return bool(state)


def random_text(lexicon, seed):
    """What a model with no sense might write, or None at a dead end."""
    generator, state, tokens = random.Random(seed), START, []
    while True:
        choices = generator.sample(lexicon.vocabulary, len(lexicon.vocabulary))
        token = next((token for token in choices if lexicon.advance(state, token)), None)
        if token is None:
            return None
        state = lexicon.advance(state, token)
        if token == lexicon.end:
            return state[0].text, tokens
        tokens.append(token)


@pytest.mark.parametrize(
    "text",
    [
        "Tony Blair paid $5 million for Apollo 11",
        "Blair met Brown at Bank of England",
        'The "red boat" did not sink',
        "People from New York to cross",
    ],
)
def test_what_the_source_supports_can_be_written(text):
    assert accepts(by_character(ENGLISH), text)


@pytest.mark.parametrize(
    "text",
    [
        "Tony Brown paid",
        "Bank of France paid",
        "Alana paid",
        "Apollo 3",
        "Blair paid $5",
        "153 people",
        "3,15 people",
        "Blair to sink",
        "The boat did sink",
        "Blair met the",
        "Blair met,",
        "People from New",
        'The "red boat',
        "Blair met Blair",
    ],
)
def test_new_facts_and_loose_ends_cannot(text):
    assert not accepts(by_character(ENGLISH), text)


def test_chinese_is_held_to_the_same():
    lexicon = by_character(CHINESE)
    assert accepts(lexicon, "普京宣布建设《三号大桥》 115人参加")
    for text in (
        "普京王明参加",
        "普京投入233万元",
        "普京投入115万元",
        "普京建设《三号大桥",
        "普京在",
        "比分改变",
    ):
        assert not accepts(lexicon, text), text


def test_lengths_and_repeats_count_words():
    lexicon = by_character("We go on and on and on, we go", min_length=3, max_length=7, no_repeat_ngram=2)
    assert accepts(lexicon, "We go on and go")
    assert not accepts(lexicon, "We go")
    assert not accepts(lexicon, "We go and we go")
    assert not accepts(by_character(ENGLISH, max_length=4), "Blair paid $5 million")


def test_leaving_the_sources_order_costs_but_ending_does_not():
    lexicon = Lexicon(
        "甲，乙", [], lambda texts: [list(map(ord, text)) for text in texts], END, Decoding(), jump_cost=2
    )
    first = [ord("甲")]
    costs = dict(zip(lexicon.vocabulary, lexicon.costs(lexicon.advance(START, *first), first), strict=True))
    assert costs == {END: 0, ord("，"): 0, ord("乙"): 2, ord("甲"): 2, ord(" "): 2}
    assert not lexicon.costs(START, []).any()


NAMES = st.sampled_from(["Al", "Alan Bell", "Ann Lee", "Bell", "Lee Annal", "McAl"])
NUMBERS = st.sampled_from(["1", "15", "1.5", "1,500", "500", "5 million", "15 billion", "3-1"])
JOINERS = st.sampled_from([" met ", ", an ", " paid a ", " and "])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(JOINERS, NAMES | NUMBERS), min_size=3, max_size=8), st.integers(0, 1000))
def test_no_walk_writes_a_name_or_a_number_that_the_source_lacks(parts, seed):
    source = "they" + "".join(joiner + fact for joiner, fact in parts)
    facts = {fact for _, fact in parts}
    lexicon = by_character(source, extra=(",", ":"), max_length=8)
    for text, tokens in filter(None, (random_text(lexicon, seed + walk) for walk in range(5))):
        assert "".join(map(chr, tokens)).strip() == text
        text = re.sub(r"^(They|Met|An|Paid|A|And)\b", lambda first: first[0].lower(), text)
        assert set(re.findall(r"\d+(?:[-.,: ]?\d+)*(?: [mb]illion)?", text)) <= facts
        for name in re.findall(r"\w*[A-Z]\w*(?: [A-Z]\w*)*", text):
            assert any(re.search(rf"\b{name}\b", fact) for fact in facts), text


def test_no_walk_over_byte_tokens_writes_a_chinese_number_that_the_source_lacks(instructed):
    chat = HeadlineWriter(instructed).chat
    lexicon = Lexicon(CHINESE, ["比", "点"], chat.encode, chat.end, Decoding(max_length=6))
    texts = [text for text, _ in filter(None, (random_text(lexicon, seed) for seed in range(150)))]
    numbers = {number for text in texts for number in re.findall(r"[\d三十万](?:[.点比]?[\d三十万])*", text)}
    assert numbers == {"22", "233.3万", "三", "十", "115"}
