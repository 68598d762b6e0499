"""A folder that was saved with a copy head serves as `--summarizer`."""

import json
import shutil

import pytest
import torch
import transformers

import fastdims
from fastdims.cli import main
from fastdims.errors import InputError
from fastdims.writers.pretrained import TextSummarizer
from tests.copy_head.tiny import open_gate
from tests.pretrained.tiny import prose, save_bart


@pytest.fixture(scope="module")
def plain_folder(tmp_path_factory):
    return save_bart(tmp_path_factory.mktemp("bart"))


@pytest.fixture
def save(plain_folder, tmp_path):
    def run(model):
        folder = shutil.copytree(plain_folder, tmp_path / "model")
        model.save_pretrained(folder)
        return str(folder)

    return run


def test_a_batch_gets_what_generate_gives_each_article(plain_folder, save):
    model = open_gate(fastdims.with_copy_head(plain_folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain_folder)
    articles = [prose(8, seed=1), prose(6, seed=2), prose(7, seed=3)]
    rows = [model.generate(tokenizer(text, return_tensors="pt").input_ids)[0] for text in articles]
    summaries = TextSummarizer(save(model), "cpu", dtype=torch.float32)(articles)
    assert summaries == tokenizer.batch_decode(rows, skip_special_tokens=True)
    assert summaries != TextSummarizer(plain_folder, "cpu", dtype=torch.float32)(articles)


def test_the_command_copies_from_every_passage_of_a_long_article(plain_folder, save, tmp_path, capsys):
    """The head only copies, from all positions alike, so it writes the article's commonest word."""
    model = fastdims.with_copy_head(plain_folder)
    torch.nn.init.constant_(model.copy_head.gate_bias, 1000)
    article = tmp_path / "article.txt"
    article.write_text(f"{prose(12)} " + "The boat boat boat boat boat. " * 10)  # 154 tokens, in 3 passages
    with pytest.raises(SystemExit, match="0"):
        main(["summarize", "--article", str(article), "--summarizer", save(model), "--json"])
    assert set(json.loads(capsys.readouterr().out)["summary"].split()) == {"boat"}


def test_a_folder_that_lost_its_heads_weights_is_refused(plain_folder, save):
    model = fastdims.with_copy_head(plain_folder)
    del model.copy_head
    with pytest.raises(InputError, match=r"lacks 3 weights of its model, such as copy_head\."):
        TextSummarizer(save(model))([prose(8)])
