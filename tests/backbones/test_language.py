from contextlib import nullcontext

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fastdims.backbones import language
from fastdims.backbones.language import Reader, foreign_language
from fastdims.errors import InputError
from fastdims.writers.pretrained import TextSummarizer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Le télescope a été lancé hier soir.", "fr"),
        ("Das Teleskop wurde gestern gestartet.", "de"),
        ("Телескоп был запущен вчера вечером.", "ru"),
        (
            "NASA says the Webb telescope is ready. 这台望远镜将于明年从法属圭亚那发射升空，并且飞往深空。",
            "zh",
        ),
        ("President Xi Jinping (习近平) met Beyoncé and José in São Paulo on Monday, officials said.", None),
        ("THE TELESCOPE WAS LAUNCHED LAST NIGHT", None),
        ("add eggs", None),
        ("2024", None),
        ("", None),
    ],
)
def test_only_clearly_foreign_text_is_named(text, expected):
    assert foreign_language(text) == expected


def test_an_english_model_refuses_french_before_its_weights_load(bart, monkeypatch):
    tokenizer = TextSummarizer(bart).tokenizer
    own = len(tokenizer), tuple(tokenizer.convert_tokens_to_ids(["the", "of"]))
    monkeypatch.setattr(language, "ENGLISH_VOCABULARIES", {own})
    summarizer = TextSummarizer(bart)
    with pytest.raises(InputError, match=r"not in English \(fr\).*--summarizer.*fastdims train"):
        summarizer(["Le télescope a été lancé hier soir."])
    assert "model" not in vars(summarizer)


def test_any_model_refuses_text_that_it_has_no_tokens_for(bart):
    with pytest.raises(InputError, match="has no tokens for much of the text"):
        TextSummarizer(bart)(["望远镜 昨天 发射"])


@pytest.mark.parametrize(("words", "english"), [({8: "the", 13: "of"}, True), ({8: "de", 13: "que"}, False)])
def test_a_vocabulary_of_t5s_size_is_english_only_if_it_is_t5s(words, english):
    pieces = [f"piece{index}" for index in range(32_100)]
    pieces[2] = "<unk>"
    if not english:  # any large vocabulary has some English in it
        words |= {9000: "the", 9001: "of"}
    vocabulary = {words.get(index, piece): index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    reader = Reader.of("a T5", transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    with pytest.raises(InputError, match="not in English") if english else nullcontext():
        reader.check("O telescópio foi lançado ontem à noite, disse a agência espacial.")
