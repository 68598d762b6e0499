"""With the same weights, the model is the textbook one."""

import pytest
import torch

from bench.baseline.model import TextbookDIMS
from bench.baseline.search import predict
from fastdims import DIMSConfig, InputError
from fastdims.model.config import BOS, EOS, PAD, UNK
from fastdims.model.predictor import Predictor
from fastdims.settings import SearchSettings
from tests.oracle import assert_near, gradient_of
from tests.tiny import VARIANTS, in_float64, mixed_batch, twins

SEARCH = SearchSettings(beams=3, min_length=2, max_length=5, no_repeat_ngram=2, n_best=2)
ON_KERNELS = ("default", "paper", "coverage", "no-video")  # the other variants launch nothing new


def skip_repeats(variant, backend):
    if backend == "triton" and variant not in ON_KERNELS:
        pytest.skip("its kernels are those of another variant")


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_every_gradient(variant, backend, device):
    skip_repeats(variant, backend)
    (model, textbook), batch = twins(variant, device), mixed_batch(device)
    if variant == "coverage":  # attention must move, or one rounding flips the coverage loss's minimum
        model.decoder.score.data *= 3
        model.decoder.query.weight.data *= 3
        textbook.load_state_dict(model.state_dict())
    actual, expected = model(batch).total, textbook(in_float64(batch))
    assert_near(actual, expected, torch.float32)
    (actual + expected).backward()
    for name, weight in model.named_parameters():
        assert_near(gradient_of(weight), gradient_of(textbook.get_parameter(name)), torch.float32, name)


def test_half_precision_loss_and_gradient(backend, device):
    (model, textbook), batch = twins("default", device), mixed_batch(device)
    textbook.load_state_dict(model.bfloat16().state_dict())
    actual, expected = model(batch).total, textbook(in_float64(batch))
    assert_near(actual, expected, torch.bfloat16)
    (actual + expected).backward()
    names = [name for name, _ in model.named_parameters()]
    ours, exact = (
        torch.cat([gradient_of(m.get_parameter(n)).flatten() for n in names]) for m in (model, textbook)
    )
    assert_near(ours, exact, torch.bfloat16)


@pytest.mark.parametrize("variant", [name for name, config in VARIANTS.items() if config.summary])
def test_beams_and_cover_scores(variant, backend, device):
    skip_repeats(variant, backend)
    (model, textbook), batch = twins(variant, device), mixed_batch(device).rows(slice(2))
    for twin in (model, textbook):
        twin.decoder.generator.bias.data[EOS] = 3.0
    words, scores, covers = predict(textbook.eval(), in_float64(batch), SEARCH)
    actual = Predictor(model, SEARCH, device, torch.float32)(batch)
    assert actual.tokens.tolist() == words.tolist()
    assert_near(actual.scores, scores, torch.float32)
    assert (actual.cover_scores is None) == (covers is None)
    if covers is not None:
        assert_near(actual.cover_scores, covers, torch.float32)


def test_a_result_does_not_depend_on_its_batch(device):
    model, batch = twins("coverage", device)[0], mixed_batch(device, rows=8)
    model.decoder.generator.bias.data[EOS] = 5.0  # articles end at different steps
    predictor = Predictor(
        model, SearchSettings(max_length=14, length_penalty=0.5, n_best=2), device, torch.float32
    )
    together = predictor(batch)
    assert len({int(count) for count in (together.tokens != PAD).sum(2).flatten()}) > 1
    for row in range(8):
        one = batch.rows(slice(row, row + 1))
        alone = predictor(one._replace(source=one.source[:, : one.source_length[0]]))
        assert alone.tokens[0].tolist() == together.tokens[row].tolist()
        assert_near(alone.cover_scores[0], together.cover_scores[row], torch.float32)


def test_special_words_are_never_written(device):
    model, batch = twins("default", device)[0], mixed_batch(device)
    model.decoder.generator.bias.data[[PAD, UNK, BOS]] = 20.0
    words = Predictor(model, SearchSettings(min_length=6, max_length=6, n_best=4), device)(batch).tokens
    assert words.min() > EOS


def test_no_frames_is_a_video_of_no_frames(device):
    model, batch = twins("default", device)[0], mixed_batch(device).rows(slice(2, 3))
    assert_near(model(batch._replace(frames=None, frame_count=None)).total, model(batch).total, torch.float32)


def test_cover_only_model_writes_no_summary(device):
    (model, textbook), batch = twins("cover-only", device), mixed_batch(device)
    actual = Predictor(model, SEARCH, device, torch.float32)(batch)
    assert actual.tokens is None
    assert_near(actual.cover_scores, textbook.encode(in_float64(batch))[2], torch.float32)


def test_explanation(device):
    model, batch = twins("default", device)[0], mixed_batch(device)
    batch.target[1, 0] = next(word for word in range(EOS + 1, 150) if word not in batch.source[1])
    copied, word_segment = model.explain(batch)
    assert copied[0, 0].item() == pytest.approx(1)  # a source-only word
    assert copied[1, 0] == 0
    assert_near(word_segment.sum(1), torch.ones(3, 2), torch.float32)


def test_the_baseline_is_the_same_packed_or_not(device):
    packed, batch = twins("paper", device)[1], in_float64(mixed_batch(device))
    padded = TextbookDIMS(packed.config, packed=False).to(device, torch.float64)
    padded.load_state_dict(packed.state_dict())
    assert_near(padded(batch), packed(batch), torch.float64)


@pytest.mark.parametrize("variant", ["paper", "coverage"])
def test_the_whole_model_compiles(variant, device):
    model, batch = twins(variant, device)[0], mixed_batch(device)
    losses = [run(batch).total for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True))]
    expected, actual = (torch.autograd.grad(loss, model.frame_encoder.weight)[0] for loss in losses)
    assert_near(actual, expected, torch.float32)


@pytest.mark.parametrize(
    "changes", [{"dropout": 1.0}, {"hidden_size": 0}, {"attention_heads": 7}, {"co_attention": "sum"}]
)
def test_a_bad_setting_is_named(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        DIMSConfig(**changes)
