from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.batches import PAD, Articles
from bench.drop_in.trainers import opennmt_loss, opennmt_trainer
from tests.nn.patching import loss_stand_ins, stand_ins
from tests.nn.patching.twins import assert_same_results, saved_tensor_shapes, twins
from tests.oracle import assert_near, gradient_of

WORDS, SIZE = 12, 8  # so few words that many predictions are right


def make_loss(onmt, force_copy=False, **attributes):
    loss = opennmt_loss(onmt, onmt.CopyGenerator(SIZE, WORDS, PAD), WORDS, force_copy)
    vars(loss).update(attributes)
    return loss


def decoded(onmt, articles, dtype):
    """A batch, and what an input-feeding decoder might give for it."""
    (rows, steps), generator = articles.target.shape, torch.Generator().manual_seed(0)
    output = torch.randn((steps, rows, SIZE) if onmt.major == 2 else (rows, steps, SIZE), generator=generator)
    std, copy = torch.randn(2, steps, rows, articles.source.shape[1], generator=generator).mul(2).softmax(3)
    tensors = (output, std, copy, std.cumsum(0))
    output, std, copy, coverage = (
        t.to(articles.source.device, dtype, copy=True).requires_grad_() for t in tensors
    )
    return articles.for_opennmt(onmt.major, dtype), output, {"std": std, "copy": copy, "coverage": coverage}


def assert_same_statistics(actual, expected):
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
    for name in ("n_words", "n_correct", "n_sents"):
        assert getattr(actual, name, None) == getattr(expected, name, None)


@pytest.mark.parametrize(
    "options", [{}, {"force_copy": True}, {"lambda_coverage": 0.5}, {"normalize_by_length": True}], ids=str
)
def test_same_loss_statistics_and_gradients(opennmt_source, device, options):
    onmt, articles = stand_ins.opennmt(opennmt_source), Articles.random(7, 24, 20, WORDS, device)
    holder = torch.nn.ModuleDict({"loss": make_loss(onmt, **options)})
    patched, original = twins(holder, device, ["loss", "loss.generator", "loss.criterion"])
    ours, theirs = decoded(onmt, articles, torch.float32), decoded(onmt, articles, torch.float64)
    (actual, statistics), (expected, expected_statistics) = patched.loss(*ours), original.loss(*theirs)

    assert 5 < expected_statistics.n_correct < expected_statistics.n_words
    assert_same_statistics(statistics, expected_statistics)
    assert_same_results(actual, expected, patched, original)
    inputs = ([output, *attns.values()] for _, output, attns in (ours, theirs))
    for got, wanted in zip(*inputs, strict=True):
        assert_near(gradient_of(got), gradient_of(wanted), torch.float32)


def test_no_scores_are_kept_for_the_gradient(opennmt_source):
    onmt = stand_ins.opennmt(opennmt_source)
    loss, inputs = make_loss(onmt), decoded(onmt, Articles.random(3, 6, 5, WORDS, "cpu"), torch.float32)

    def keeps_scores():
        with saved_tensor_shapes() as shapes:
            loss(*inputs)
        return any(shape[:1] == (3 * 5,) and shape[-1] >= WORDS for shape in shapes if len(shape) > 1)

    assert keeps_scores()
    fastdims.patch(loss)
    assert not keeps_scores()


def test_the_stand_in_is_faithful(opennmt_release):
    real = repositories.opennmt(opennmt_release)
    theirs, ours = (make_loss(onmt, lambda_coverage=0.5) for onmt in (real, stand_ins.opennmt(real.major)))
    ours.load_state_dict(theirs.state_dict())
    inputs = decoded(real, Articles.random(7, 24, 20, WORDS, "cpu"), torch.float32)
    assert_same_statistics(ours(*inputs)[1], theirs(*inputs)[1])


@pytest.mark.parametrize(
    "window", [{}, {"shard_size": 3}, {"shard_size": 2, "trunc_start": 3, "trunc_size": 4}], ids=str
)
def test_their_default_model_with_dropout_shards_and_truncation(opennmt_release, window):
    onmt = repositories.opennmt(opennmt_release)
    if window and onmt.major == 3:
        pytest.skip("version 3 has no shards, and fails past the first window")
    original = opennmt_trainer(onmt, vocabulary=WORDS, size=SIZE)
    patched = deepcopy(original)
    assert {"model.encoder.rnn", "train_loss", "valid_loss"} < set(fastdims.patch(patched).swapped)
    batch = Articles.random(5, 12, 8, WORDS, "cpu").for_opennmt(onmt.major)
    fields = SimpleNamespace(**batch) if onmt.major == 3 else batch
    start = window.get("trunc_start", 0)
    words = fields.tgt[start : start + window["trunc_size"]] if start else fields.tgt

    def statistics(trainer):
        torch.manual_seed(0)
        loss, result = trainer.train_loss(batch, *trainer.model(fields.src, words, fields.srclen), **window)
        if loss is not None:  # shards take their own backward pass
            loss.backward()
        return result

    assert_same_statistics(statistics(patched), statistics(original))
    for got, wanted in zip(patched.model.parameters(), original.model.parameters(), strict=True):
        assert_near(gradient_of(got), gradient_of(wanted), torch.float32)


class Smoothed(loss_stand_ins.LossCompute):
    def forward(self, batch, output, attns, trunc_start=0, trunc_size=None):
        loss, statistics = super().forward(batch, output, attns)
        return loss + 0.1 * output.square().sum(), statistics


class UnmergedAccuracy(loss_stand_ins.LossCompute):
    def merged(self, scores, sources, words):
        return scores


def fork(kind):
    loss = make_loss(stand_ins.opennmt(3))
    loss.__class__ = kind
    return loss


def hooked():
    loss = make_loss(stand_ins.opennmt(3))
    loss.generator.register_forward_hook(print)
    return loss


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (fork(Smoothed), "differ from those of every known version"),
        (fork(UnmergedAccuracy), "differ from those of every known version"),
        (make_loss(stand_ins.opennmt(3), copy_attn=False), "its copy_attn is False"),
        (make_loss(stand_ins.opennmt(3), lm_prior_model=torch.nn.Identity()), "its lm_prior_model is"),
        (opennmt_loss(stand_ins.opennmt(2), torch.nn.Linear(2, 2), 2), "generator is not a swapped"),
        (hooked(), "its generator has hooks"),
    ],
)
def test_what_cannot_be_served_is_left_with_a_reason(loss, reason):
    kind = type(loss)
    assert reason in fastdims.patch(SimpleNamespace(loss=loss)).left["loss"]
    assert type(loss) is kind
