import pytest
import torch

from fastdims.inference.parts import Options
from fastdims.writers import auto
from fastdims.writers.auto import AutoWriter
from fastdims.writers.headline import HeadlineWriter
from fastdims.writers.pretrained import TextSummarizer
from tests.pretrained.tiny import prose
from tests.writers.test_headline import lines, story
from tests.writers.tiny import CHINESE, ENGLISH, RUSSIAN

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def tiny_defaults(monkeypatch, bart, instructed):
    monkeypatch.setattr(auto, "DEFAULT_SUMMARIZER", bart)
    monkeypatch.setattr(auto, "DEFAULT_HEADLINE_MODEL", instructed)


def test_each_story_goes_to_the_writer_of_its_language(bart, instructed):
    writer, russian = AutoWriter.load(Options(CPU)), story(RUSSIAN)
    identity = writer.identity
    assert lines(writer, russian) == ["Телескоп был запущен вчера вечером с космодрома."]
    assert russian.notes == ["No default model writes this language (ru), so this is the lead sentence."]
    english = lines(writer, story(prose(8)))
    assert english == TextSummarizer(bart)([prose(8)])
    assert "instructed" not in vars(writer)
    chinese = lines(HeadlineWriter(instructed), story(CHINESE))
    assert lines(writer, story(CHINESE), story(prose(8))) == chinese + english
    assert writer.identity == identity


def test_headlines_need_no_bart(instructed):
    options = Options(CPU, headline=True, search={"max_length": 5})
    writer = AutoWriter.load(options)
    [english, russian] = lines(writer, story(ENGLISH), story(RUSSIAN))
    assert [english] == lines(HeadlineWriter(instructed, decoding=writer.decoding), story(ENGLISH))
    assert russian == "Телескоп был запущен вчера вечером"
    assert "pretrained" not in vars(writer)
    assert writer.identity != AutoWriter.load(Options(CPU, search=options.search)).identity


def test_a_named_model_gets_the_writer_of_its_kind(bart, instructed):
    assert type(AutoWriter.load(Options(CPU, summarizer=bart))) is TextSummarizer
    assert type(AutoWriter.load(Options(CPU, summarizer=instructed))) is HeadlineWriter
