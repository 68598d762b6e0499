import pytest

from fastdims.backbones import language
from fastdims.backbones.language import foreign_language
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
