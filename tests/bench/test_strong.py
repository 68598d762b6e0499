"""The strong baseline does the textbook model's work, so that timing it is fair."""

import pytest
import torch

from bench.baseline import products
from bench.baseline.search import predict
from bench.baseline.strong import StrongDIMS
from fastdims.settings import SearchSettings
from tests.oracle import assert_near, assert_same_function, gradient_of
from tests.tiny import in_float64, mixed_batch, twins

every_variant = pytest.mark.parametrize("variant", ["paper", "coverage", "no-video"])


def baselines(variant):
    _, textbook = twins(variant, "cpu")
    strong = StrongDIMS(textbook.config).double()
    strong.load_state_dict(textbook.state_dict())
    return strong, textbook


@every_variant
def test_loss_and_gradients(variant):
    (strong, textbook), batch = baselines(variant), in_float64(mixed_batch())
    actual, expected = strong(batch), textbook(batch)
    assert_near(actual, expected, torch.float64)
    (actual + expected).backward()
    for name, weight in strong.named_parameters():
        assert_near(gradient_of(weight), gradient_of(textbook.get_parameter(name)), torch.float64, name)


@every_variant
def test_search(variant):
    settings = SearchSettings(beams=3, min_length=2, max_length=6, no_repeat_ngram=2, n_best=2)
    actual, expected = (predict(m.eval(), in_float64(mixed_batch()), settings) for m in baselines(variant))
    assert actual[0].tolist() == expected[0].tolist()
    assert_near(actual[1], expected[1], torch.float64)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(4, 128, 9000), (64, 64, 2000), (64, 2000, 64)])
def test_large_products(rows, inputs, outputs):
    arguments = {
        "x": torch.randn(2, rows, inputs),
        "w": torch.randn(outputs, inputs),
        "b": torch.randn(outputs),
    }
    assert_same_function(products.linear, torch.nn.functional.linear, arguments, torch.float32)
