import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastdims.errors import InputError
from fastdims.settings import Decoding
from fastdims.text.passages import passages
from fastdims.text.phrases import without_unfinished_end
from fastdims.writers.bart_attention import shared_by_beams
from fastdims.writers.pretrained import (
    SPAN,
    TextSummarizer,
)
from fastdims.writers.writer import MAX_CHARACTERS
from tests.pretrained.tiny import BART_CONTEXT, IDS, prose


@pytest.fixture
def summarizer(bart, device):
    return TextSummarizer(bart, device, dtype=torch.float32)


@given(st.text("ab .!\n好。", max_size=300), st.integers(1, 40))
def test_passages_fit_and_lose_nothing(text, limit):
    parts = passages(text, len, limit)
    assert all(0 < len(part) <= limit for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())


def test_passages_are_even_and_end_between_sentences():
    parts = passages(prose(10), lambda text: len(text.split()), 54)
    assert [len(part.split()) for part in parts] == [30, 30]


@pytest.mark.parametrize("beams", [1, 3])
def test_texts_that_fit_get_the_summaries_of_plain_transformers(bart, beams):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(bart)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bart)
    texts = [prose(count, seed=count) for count in (8, 6, 7)]
    rows = [model.generate(**tokenizer(text, return_tensors="pt"), num_beams=beams)[0] for text in texts]
    expected = tokenizer.batch_decode(rows, skip_special_tokens=True)
    assert len(set(expected)) > 1
    assert TextSummarizer(bart, "cpu", Decoding(beams), torch.float32)(texts) == expected


def test_bfloat16_attention_with_padding_and_shared_beams_is_as_exact_as_the_librarys(bart):
    ours = TextSummarizer(bart, "cpu", dtype=torch.bfloat16)
    inputs = ours.tokenizer([prose(8)] * 2 + [prose(2, 1)] * 2, padding=True, return_tensors="pt")
    inputs["decoder_input_ids"] = torch.randint(4, 20, (4, 3))
    exact, rounded = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(bart, dtype=dtype)(**inputs).logits
        for dtype in (torch.float32, torch.bfloat16)
    )
    with shared_by_beams(ours.model, 2):
        assert (ours.model(**inputs).logits - exact).norm() < 2 * (rounded - exact).norm()


def test_other_architectures_search_as_in_plain_transformers(bart, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bart)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    prefix = {"task_specific_params": {"summarization": {"prefix": "now "}}, "decoder_start_token_id": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **prefix, **IDS)).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    row = model.generate(**tokenizer("now " + prose(8), return_tensors="pt"), num_beams=3, max_length=6)[0]
    summarizer = TextSummarizer(str(tmp_path), "cpu", Decoding(3, max_length=6), torch.float32)
    expected = without_unfinished_end(tokenizer.decode(row, skip_special_tokens=True))
    assert summarizer([prose(8)]) == [expected] != [""]


@pytest.mark.parametrize("sentences", [20, 100])
def test_every_token_of_a_long_text_is_encoded_and_the_decoder_stays_bounded(summarizer, sentences):
    text, encoded, attended = prose(sentences), [], []
    summarizer.model.get_encoder().register_forward_pre_hook(
        lambda _, args, kwargs: encoded.extend(kwargs["input_ids"].flatten().tolist()), with_kwargs=True
    )
    summarizer.model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: attended.append(kwargs["encoder_hidden_states"].shape[1]), with_kwargs=True
    )
    assert summarizer([text])[0]
    words = summarizer.reader.tokenize(text)
    assert sorted([token for token in encoded if token > 2][: len(words)]) == sorted(words)
    assert BART_CONTEXT < max(attended) <= (SPAN + 1) * BART_CONTEXT


@pytest.mark.parametrize(("sentences", "repeats"), [(2, 4), (5, 1)])
def test_a_prompt_opens_every_passage_unless_it_would_fill_them(summarizer, sentences, repeats):
    rows, text, prompt = [], prose(20), " ".join(["We add a red boat here."] * sentences)
    summarizer.model.get_encoder().register_forward_pre_hook(
        lambda _, args, kwargs: rows.extend(kwargs["input_ids"]), with_kwargs=True
    )
    summarizer([text], [prompt])
    read = [summarizer.tokenizer.decode(row, skip_special_tokens=True).replace(" .", ".") for row in rows]
    assert sum(part.startswith(prompt.lower()) for part in read) == repeats
    assert " ".join(part.removeprefix(prompt.lower()).strip() for part in read) == text.lower()


def test_a_text_too_short_to_shorten_is_its_own_summary(summarizer):
    assert summarizer([" The red\nboat. ", ""]) == ["The red boat.", ""]


def test_bad_requests_are_refused(summarizer, siglip):
    with pytest.raises(InputError, match="limit of 1,000,000"):
        summarizer(["a" * (MAX_CHARACTERS + 1)])
    with pytest.raises(InputError, match="not a sequence-to-sequence model"):
        TextSummarizer(siglip)
    with pytest.raises(InputError, match="beams must be from 1"):
        Decoding(beams=0)
