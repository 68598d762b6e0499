from types import SimpleNamespace

import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.models import PAD, Articles, PointerSummarizer
from tests.nn.patching.twins import assert_checkpoints_cross, assert_same_results, twins
from tests.oracle import assert_near

KNOWN = ["encoder", "decoder", "decoder.attention_network"]


def repository(source, coverage=True):
    return repositories.pointer_summarizer(
        source, vocab_size=40, emb_dim=6, hidden_dim=10, is_coverage=coverage
    )


@pytest.mark.parametrize(("coverage", "training"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("fused", [False, True], ids=["dense", "fused"])
def test_same_loss_and_gradients(summarizer_source, backend, device, fused, coverage, training):
    patched, original = twins(PointerSummarizer(repository(summarizer_source, coverage)), device, KNOWN)
    for model in (patched, original):
        model.decoder.training = training  # not `train`: cuDNN's LSTM has no backward pass in evaluation
    batch = Articles.random(2, 6, 4, 40, device)
    assert_same_results(patched(batch, fused), original(batch), patched, original)


@pytest.mark.parametrize("fused", [False, True], ids=["dense", "fused"])
def test_under_autocast(device, fused):
    patched, original = twins(PointerSummarizer(repository(None)), device, KNOWN)
    batch = Articles.random(2, 6, 4, 40, device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = patched(batch, fused)
    loss.backward()
    assert_near(loss, original(batch), torch.bfloat16)


def test_checkpoints_load_both_ways(summarizer_source, device):
    assert_checkpoints_cross(*twins(PointerSummarizer(repository(summarizer_source)), device, KNOWN))


def test_the_real_model_object_and_its_stand_in(request):
    real = repository(
        request.config.getoption("--pointer-summarizer") or pytest.skip("needs --pointer-summarizer")
    )
    assert list(fastdims.patch(real.Model()).swapped) == KNOWN

    model, stand_in = twins(PointerSummarizer(real), "cpu", KNOWN)[1], PointerSummarizer(repository(None))
    stand_in.load_state_dict(model.state_dict())
    batch = Articles.random(2, 6, 4, 40, "cpu")
    assert_same_results(stand_in(batch), model(batch), stand_in, model)


@pytest.mark.parametrize("coverage", [False, True])
@pytest.mark.parametrize("rows", [3, 4], ids=["batch of 3", "batch as long as the target"])
def test_their_own_training_steps_are_unchanged(request, coverage, rows):
    checkout = request.config.getoption("--pointer-summarizer") or pytest.skip("needs --pointer-summarizer")
    sizes = {"vocab_size": 40, "emb_dim": 6, "hidden_dim": 10, "trunc_norm_init_std": 0.3}
    script = repositories.pointer_summarizer_module(checkout, "train", **sizes, is_coverage=coverage)
    articles = Articles.random(rows, 6, 4, 40, "cpu")
    batch = SimpleNamespace(
        enc_batch=articles.known(articles.source).numpy(),
        enc_padding_mask=(articles.source != PAD).numpy(),
        enc_lens=articles.lengths,
        enc_batch_extend_vocab=articles.source.numpy(),
        max_art_oovs=1,
        dec_batch=articles.known(articles.target).roll(1, 1).numpy(),
        dec_padding_mask=(articles.target != PAD).numpy(),
        dec_lens=(articles.target != PAD).sum(1).numpy(),
        target_batch=articles.target.numpy(),
    )

    def losses(patched):
        torch.manual_seed(0)
        trainer = script.Train.__new__(script.Train)  # its __init__ opens the corpus
        trainer.setup_train()
        if patched:
            assert list(fastdims.patch(trainer.model).swapped) == KNOWN
        return [trainer.train_one_batch(batch) for _ in range(20)]

    expected = losses(patched=False)
    assert expected[-1] < 0.8 * expected[0]
    assert losses(patched=True) == pytest.approx(expected, rel=1e-3)
