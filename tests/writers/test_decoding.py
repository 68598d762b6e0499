"""A checkpoint searches by its own settings, wherever it keeps them, unless the user says otherwise."""

import shutil

import pytest
import torch
import transformers

from fastdims.settings import Decoding
from fastdims.writers.pretrained import TextSummarizer
from tests.pretrained.tiny import IDS, prose


@pytest.fixture
def tokenizer(bart):
    return transformers.AutoTokenizer.from_pretrained(bart)


def saved(model, tokenizer, folder):
    model.generation_config.suppress_tokens = [0, 1, 3]
    model.eval().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def summary(name, text, **settings):
    return TextSummarizer(name, "cpu", Decoding(**settings), torch.float32)([text])[0]


def test_t5_searches_as_its_config_says_to_summarise(tokenizer, tmp_path):
    search = {"num_beams": 4, "no_repeat_ngram_size": 3, "length_penalty": 2.0, "early_stopping": True}
    search |= {"min_length": 8, "max_length": 30}
    task = {"summarization": search | {"prefix": "now "}}
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, **IDS, task_specific_params=task, decoder_start_token_id=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.generation_config.bad_words_ids = [[tokenizer.convert_tokens_to_ids(".")]]
    name, inputs = saved(model, tokenizer, tmp_path), tokenizer("now " + prose(8), return_tensors="pt")

    def library(**settings):
        return tokenizer.decode(model.generate(**inputs, **search | settings)[0], skip_special_tokens=True)

    assert summary(name, prose(8)) == library() != library(num_beams=1, no_repeat_ngram_size=0)
    assert summary(name, prose(8), no_repeat_ngram=0) == library(no_repeat_ngram_size=0) != library()


@pytest.mark.parametrize(("settings", "words"), [({}, 18), ({"max_length": 7}, 4), ({"max_length": 30}, 27)])
def test_the_users_limit_wins_over_max_new_tokens(bart, tmp_path, settings, words):
    name = shutil.copytree(bart, tmp_path / "bart")
    config = transformers.GenerationConfig.from_pretrained(name)
    config.update(max_new_tokens=19, min_new_tokens=40, suppress_tokens=[0, 1, 3, 12])  # 12 is the full stop
    config.save_pretrained(name)
    # Of the tokens, one is the start mark and one the end mark. The user's limit also costs the last word,
    # which it may have cut in half.
    assert len(summary(str(name), prose(30), **settings).split()) == words


def test_led_reads_its_real_length_at_once(tokenizer, tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "attention_window": 8, "init_std": 0.3}
    sizes |= {f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")}
    lengths = {"max_encoder_position_embeddings": 2048, "max_decoder_position_embeddings": 12}
    model = transformers.LEDForConditionalGeneration(transformers.LEDConfig(**sizes, **lengths, **IDS))
    model.generation_config.update(min_length=12, bad_words_ids=[[tokenizer.convert_tokens_to_ids(".")]])
    name, text = saved(model, tokenizer, tmp_path), prose(200)
    inputs = tokenizer(text, return_tensors="pt")
    inputs["global_attention_mask"] = (inputs.input_ids == tokenizer.bos_token_id).long()
    summarizer = TextSummarizer(name, "cpu", dtype=torch.float32)
    torch.testing.assert_close(
        summarizer.encode(text).states, model.get_encoder()(**inputs).last_hidden_state[0]
    )
    expected = model.generate(**inputs, min_length=11, max_length=12)[0]
    assert summarizer([text]) == [tokenizer.decode(expected, skip_special_tokens=True)] != [""]
