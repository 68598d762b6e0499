"""`headline` and `max_length` on the routes whose models know nothing of them."""

from types import SimpleNamespace

import pytest
import torch

from fastdims.inference.parts import Options
from fastdims.inference.trained import Reading
from fastdims.settings import Settings
from fastdims.writers.dims import DIMSWriter
from fastdims.writers.lead import LeadWriter
from fastdims.writers.pretrained import TextSummarizer
from tests.writers.test_headline import lines, story

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("article", "headline", "search", "expected"),
    [
        ("A bridge opened in the north of the city. More.", False, {"max_length": 8}, "A bridge opened…"),
        ("A bridge opened in the north of the city. More.", True, {"max_length": 8}, "A bridge opened"),
        ("LEEDS, England (Wire) - A bridge opened. More.", True, {}, "A bridge opened"),
        ("NASA says -- again -- that it flew.", True, {}, "NASA says -- again -- that it flew"),
        ("据当地媒体报道，大桥今天通车。市民前来参观。", True, {}, "大桥今天通车"),
    ],
)
def test_the_lead(article, headline, search, expected):
    assert lines(LeadWriter.load(Options(CPU, headline=headline, search=search)), story(article)) == [
        expected
    ]


@pytest.mark.parametrize(
    ("written", "headline", "expected"),
    [
        ("the red boat crosses the river in the", False, "the red boat crosses the river"),
        ("the red boat crosses. We add", True, "the red boat crosses"),
    ],
)
def test_a_pretrained_summariser(bart, monkeypatch, written, headline, expected):
    options = Options(CPU, summarizer=bart, headline=headline, search={"max_length": 10})
    writer = TextSummarizer.load(options)
    tokens = writer.tokenizer(written, return_tensors="pt").input_ids
    monkeypatch.setattr(writer.model, "generate", lambda **_: tokens)
    monkeypatch.setattr(
        writer.tokenizer, "decode", lambda *_, **__: written
    )  # its vocabulary has no capitals
    assert lines(writer, story("the river " * 25)) == [expected]


def test_max_length_holds_for_a_text_too_short_for_the_summariser(bart):
    writer = TextSummarizer.load(Options(CPU, summarizer=bart, search={"max_length": 8}))
    assert writer(["The red boat crosses in the morning."]) == ["The red boat crosses"]


@pytest.mark.parametrize(
    ("written", "headline", "expected"),
    [
        ("Floods| close| roads| in| the", False, "Floods close roads"),
        ("Floods| close| roads|.", False, "Floods close roads."),
        ("Floods| close| roads|.", True, "Floods close roads"),
    ],
)
def test_dims_and_its_copied_words(written, headline, expected):
    words, article = written.split("|"), story("Floods close roads in the north.")
    reading = Reading(article, None, summaries=[words, words], copied=[(word, 1.0) for word in words])
    settings = Settings().change({"search.max_length": 5})
    model = SimpleNamespace(window=1, settings=settings, read=lambda _: [reading])
    [draft] = DIMSWriter(model, headline, is_limited=True).write([article])
    assert draft.summary == "".join(word for word, _ in draft.copied) == expected
    assert draft.alternatives == []
