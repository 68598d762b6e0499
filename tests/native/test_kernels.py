"""Each build of each kernel against a float64 oracle, at sizes that leave every kind of remainder."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bench.baseline.pointer import pointer_generator_loss as textbook_loss
from bench.baseline.search import predict
from fastdims import native
from fastdims.model.config import EOS
from fastdims.model.predictor import Predictor
from fastdims.ops import additive_attention, pointer_generator_loss, pointer_generator_topk
from fastdims.ops.bilstm import bilstm
from fastdims.ops.dropout import dropout
from fastdims.ops.linear import _Product
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.optimizer import FlatOptimizer
from tests.nn.test_bilstm import check as check_bilstm
from tests.ops.attention_cases import additive_attention as additive_case
from tests.ops.attention_cases import co_attention, self_attention
from tests.ops.decoder.test_sequence import check as check_decoder
from tests.ops.pointer.test_topk import check as check_topk
from tests.ops.pointer_inputs import pointer_inputs, scattered
from tests.oracle import assert_near, assert_same_function
from tests.tiny import in_float64, mixed_batch, twins


@pytest.fixture(autouse=True, params=[1, 3], ids=["alone", "shared"])
def _threads(request, use_threads, instruction_set, all_jobs_shared):
    use_threads(request.param)


LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.mT.contiguous().mT,
    "scattered": scattered,
}


def product(left, right, bias=None, real=None):
    return _Product.apply(left, right, bias, real)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (7, 0, 5), (13, 19, 83), (30, 290, 301), (1001, 37, 66), (50, 530, 270)],
)
def test_products(rows, depth, columns, layout):
    left, right = (LAYOUTS[layout](torch.randn(shape)) for shape in [(rows, depth), (depth, columns)])
    inputs = {"left": left, "right": right, "bias": torch.randn(columns)}
    assert_same_function(product, lambda a, b, bias: a @ b + bias, inputs, torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("real_share", [0.0, 0.5, 0.98])
def test_products_read_no_padding(real_share, layout):
    real = torch.rand(1101) < real_share
    left, right = torch.randn(1101, 70).where(real[:, None], torch.nan), torch.randn(70, 37)
    inputs = {"left": LAYOUTS[layout](left), "right": LAYOUTS[layout](right), "bias": torch.randn(37)}

    def on_zeros(left, right, bias, real):
        return left.where(real[:, None], 0) @ right + bias

    assert_same_function(product, on_zeros, inputs, torch.float32, real=real)


def test_batched_products():
    inputs = {"left": torch.randn(5, 70, 90).mT, "right": torch.randn(70, 77).expand(5, -1, -1)}
    assert_same_function(product, torch.bmm, inputs, torch.float32)


@pytest.mark.parametrize(("rows", "inputs", "hidden"), [(1, 1, 1), (5, 16, 32), (110, 23, 37)])
def test_bilstm(rows, inputs, hidden):
    check_bilstm("cpu", torch.float32, [9, *torch.randint(10, (rows - 1,)).tolist()], inputs, hidden)


def test_tanh_and_sigmoid_keep_their_precision_at_any_scale():
    """An LSTM of one unit and one step gives sigmoid(x) tanh(x) as its cell."""
    x = torch.logspace(-12, 1.85, 400) * torch.tensor([-1.0, 1.0])[:, None]
    x = torch.cat([x.flatten(), torch.tensor([0.0, -1e30, 1e30, -torch.inf, torch.inf])])
    direction = [torch.ones(4, 1), torch.zeros(4, 1), torch.zeros(4), torch.zeros(4)]
    _, _, cell = bilstm(x.view(-1, 1, 1), None, direction * 2)
    exact = x.double().sigmoid() * x.double().tanh()
    torch.testing.assert_close(cell[:, 0, 0].double(), exact, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("versions", "coverage"), [(1, False), (1, True), (2, False), (2, True)])
def test_decoder(versions, coverage):
    lengths, source_lengths = (
        [4, 0, *torch.randint(5, (13,)).tolist()],
        [0, 37, *torch.randint(38, (13,)).tolist()],
    )
    check_decoder("cpu", torch.float32, lengths, source_lengths, 35, 70, 21, versions, coverage)


@pytest.mark.parametrize("lengths", [(150,), (150, 4, 0, 77)])
@pytest.mark.parametrize("coverage", [False, True])
def test_additive_attention(lengths, coverage):
    additive_case("cpu", torch.float32, 13, 150, 70, lengths, coverage).check(torch.float32)


@pytest.mark.parametrize(
    ("rows", "segments", "size", "heads"), [(1, 1, 3, 1), (37, 5, 69, 3), (2, 32, 40, 2)]
)
def test_self_attention(rows, segments, size, heads):
    lengths = [segments, *torch.randint(segments + 1, (rows - 1,)).tolist()]
    case = self_attention("cpu", torch.float32, segments, size, heads, lengths=lengths, feedforward=size + 6)
    case.check(torch.float32)


@pytest.mark.parametrize("normalize", ["softmax", "none"])
@pytest.mark.parametrize(
    ("rows", "words", "segments", "size"), [(1, 1, 1, 1), (19, 45, 3, 70), (3, 67, 64, 21)]
)
def test_co_attention(rows, words, segments, size, normalize):
    lengths = [[most, *torch.randint(most + 1, (rows - 1,)).tolist()] for most in (words, segments)]
    co_attention("cpu", torch.float32, normalize, words, segments, size, lengths).check(torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("rows", "width", "vocabulary"), [(1, 3, 2), (14, 35, 1003)])
def test_loss(rows, width, vocabulary, reduction):
    inputs = pointer_inputs("cpu", rows=rows, steps=21, width=width, vocabulary=vocabulary)
    inputs["target"][0, 1::2] = inputs["target"][0, 0] = -100
    inputs["bias"] += torch.arange(vocabulary) / 128  # so that the running maximum keeps rising
    assert_same_function(pointer_generator_loss, textbook_loss, inputs, torch.float32, reduction=reduction)


@pytest.mark.parametrize("smoothing", [0.2, 1.0])
def test_smoothed_loss(smoothing):
    inputs = pointer_inputs("cpu", rows=3, steps=5, vocabulary=301)
    assert_same_function(
        pointer_generator_loss, textbook_loss, inputs, torch.float32, label_smoothing=smoothing
    )


@pytest.mark.parametrize("rows", [1, 3, 9, 45])
@pytest.mark.parametrize(("vocabulary", "k"), [(3, 9), (7001, 5), (500, 120)])
def test_top_k(rows, vocabulary, k):
    inputs = pointer_inputs("cpu", rows=rows, steps=3, width=37, vocabulary=vocabulary, length=30)
    del inputs["target"]
    _, best = pointer_generator_topk(**inputs, k=2)
    check_topk(inputs, k, banned=F.pad(best, (0, 1), value=-1))


@pytest.mark.parametrize("variant", ["paper", "coverage", "no-video"])
@pytest.mark.parametrize(
    "settings",
    [
        SearchSettings(beams=1, min_length=0, max_length=4, no_repeat_ngram=1),
        SearchSettings(beams=3, min_length=2, max_length=9, no_repeat_ngram=2, n_best=3, length_penalty=0.6),
        SearchSettings(beams=5, min_length=0, max_length=7, no_repeat_ngram=0, n_best=2, length_penalty=0.0),
    ],
)
def test_search(variant, settings):
    (model, textbook), batch = twins(variant, "cpu"), mixed_batch(rows=14)
    for twin in (model, textbook):  # so that articles end at different steps
        twin.decoder.generator.bias.data[EOS] += 1.5
    found = Predictor(model, settings)(batch)
    tokens, scores, _ = predict(textbook.eval(), in_float64(batch), settings)
    assert found.tokens.tolist() == tokens.tolist()
    assert_near(found.scores, scores, torch.float32)


def test_the_search_follows_weights_that_change_in_place():
    (model, _), (other, _), batch = twins("paper", "cpu"), twins("paper", "cpu"), mixed_batch()
    predictor, expected = (Predictor(each.eval(), SearchSettings(max_length=5)) for each in (model, other))
    before = predictor(batch)
    for weight, new in zip(model.parameters(), other.parameters(), strict=True):
        weight.data.copy_(new)
    assert not before.scores.equal(expected(batch).scores)
    assert predictor(batch).scores.equal(expected(batch).scores)


@pytest.mark.parametrize(
    ("name", "decay"), [("adam", 0.0), ("adam", 0.1), ("adagrad", 0.0), ("adagrad", 0.1)]
)
def test_optimizer(name, decay):
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(9001, 19), (50, 3), (7,), (140_001,)]]
    exact = [nn.Parameter(weight.detach().double()) for weight in weights]
    ours = FlatOptimizer(
        weights, OptimizerSettings(name, 0.1, clip_value=1.0, weight_decay=decay), torch.float32
    )
    oracle = (
        torch.optim.Adam(exact, lr=0.1)
        if name == "adam"
        else torch.optim.Adagrad(exact, lr=0.1, initial_accumulator_value=0.1, eps=1e-8)
    )
    for _ in range(3):
        rows = torch.tensor([9000, 0, 5, 0, *torch.randint(9001, (200,))])
        sparse = torch.sparse_coo_tensor(rows[None], torch.randn(204, 19), (9001, 19), check_invariants=True)
        gradients = [sparse, torch.randn(3, 50).T, None, torch.randn(140_001)]
        ours.step([None if gradient is None else 4 * gradient for gradient in gradients], scale=0.25)
        for weight, gradient in zip(exact, gradients, strict=True):
            weight.grad = (
                torch.zeros_like(weight) if gradient is None else gradient.double().to_dense().clamp(-1, 1)
            )
            weight.data *= 1 - 0.1 * decay
        oracle.step()
    for weight, expected in zip(weights, exact, strict=True):
        assert_near(weight, expected, torch.float32)


def test_dropout():
    x = (torch.rand(700, 301) + 1).T.requires_grad_()
    first, second = dropout(x, 0.3, training=True), dropout(x, 0.3, training=True)
    kept = first != 0
    assert_near(first, x.double() * kept / 0.7, torch.float32)
    assert_near(torch.autograd.grad(first, x, x.detach())[0], first, torch.float32)
    # Five standard errors, for the share kept and for its independence of neighbours and of the next call.
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.005)
    for other in (kept.roll(1, 0), kept.roll(1, 1), kept.roll(16, 1), second != 0):
        assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.007)


def test_dropout_follows_from_torchs_random_state(use_threads):
    x, state = torch.ones(200_003), torch.get_rng_state()
    first = dropout(x, 0.5, training=True)
    torch.set_rng_state(state)
    use_threads(2)
    with native.use_instruction_set(native.library.instruction_sets()[-1]):
        assert dropout(x, 0.5, training=True).equal(first)


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "gate_logit", "attention"])
def test_nan_reaches_the_loss_and_the_best_words(name):
    inputs = pointer_inputs("cpu", rows=1, steps=1)
    inputs["target"][0, 0] = inputs["source_ids"][0, 0]
    inputs[name].view(-1)[0] = torch.nan
    assert pointer_generator_loss(**inputs).isnan()
    del inputs["target"]
    assert pointer_generator_topk(**inputs, k=3)[0].isnan().any()


def test_nan_in_any_weight_of_the_decoder_or_the_encoder_reaches_the_results():
    (model, _), batch = twins("coverage", "cpu"), mixed_batch()
    predictor = Predictor(model.eval(), SearchSettings(max_length=3))
    for weight in [*model.decoder.parameters(), *model.text_encoder.parameters()]:
        saved, weight.data.view(-1)[0] = weight.data.clone(), torch.nan
        assert model(batch).summary.isnan()
        assert predictor(batch).scores.isnan().all()
        weight.data.copy_(saved)


def test_nan_passes_through_attention_dropout_and_the_optimizer():
    keys = torch.randn(2, 5, 8)
    keys[0, 3, 7] = torch.nan
    _, attention = additive_attention(torch.randn(2, 1, 8), keys, torch.randn(8), torch.randn(2, 5, 4))
    assert attention.isnan().flatten(1).tolist() == [[True] * 5, [False] * 5]
    assert dropout(torch.full((40,), torch.nan), 0.5, training=True).isnan().all()
    weight = nn.Parameter(torch.zeros(2))
    FlatOptimizer([weight], OptimizerSettings(), torch.float32).step([torch.tensor([torch.nan, 1.0])])
    assert weight.isnan().tolist() == [True, False]
