from itertools import pairwise

import pytest
import torch

from bench.baseline.search import predict
from fastdims.model.config import PAD
from fastdims.model.predictor import Predictor
from fastdims.settings import SearchSettings
from tests.tiny import mixed_batch, twins

FAVOURITE = 17


def stuttering(device):
    """Models that would write one word again and again. Only the first article has it twice in a row."""
    (model, textbook), batch = twins("coverage", device), mixed_batch(device)
    for twin in (model, textbook):
        twin.decoder.generator.bias.data[FAVOURITE] = 20.0
        twin.decoder.gate.bias.data.fill_(10.0)
    batch.source[batch.source == FAVOURITE] += 1
    batch.source[0, :2] = batch.source[1, 0] = batch.source[1, 2] = FAVOURITE
    return model, textbook.eval(), batch


def stutters(tokens):
    return [any(a == b != PAD for a, b in pairwise(best)) for best in tokens[:, 0].tolist()]


def test_a_word_follows_itself_only_as_in_the_article(backend, device):
    model, textbook, batch = stuttering(device)
    settings = SearchSettings(beams=2, min_length=4, max_length=4)
    found = Predictor(model, settings, device, torch.float32)(batch)
    assert stutters(found.tokens) == [True, False, False]
    _, scores, _ = predict(textbook, batch._replace(frames=batch.frames.double()), settings)
    assert found.scores.flatten().tolist() == pytest.approx(scores.flatten().tolist(), rel=1e-3)


def test_with_no_blocking_any_word_may_follow_itself(device):
    model, _, batch = stuttering(device)
    settings = SearchSettings(beams=2, min_length=4, max_length=4, no_repeat_ngram=0)
    assert all(stutters(Predictor(model, settings, device, torch.float32)(batch).tokens))
