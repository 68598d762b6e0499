import pytest
import torch

import fastdims
from bench.drop_in.batches import Articles
from tests.nn.patching import stand_ins
from tests.nn.patching.models import PointerSummarizer
from tests.nn.patching.twins import assert_checkpoints_cross, assert_same_results, twins
from tests.oracle import assert_near

KNOWN = ["encoder", "decoder", "decoder.attention_network"]


def repository(source, coverage=True):
    return stand_ins.pointer_summarizer(source, vocab_size=40, emb_dim=6, hidden_dim=10, is_coverage=coverage)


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
