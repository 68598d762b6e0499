import pytest
import torch
from torch import nn

from fastdims.ops import use_backend
from fastdims.ops.embedding import embed
from tests.oracle import assert_near

BOS, UNKNOWN, VOCABULARY = 2, 1, 21


def inputs_for(device, words=7, steps=3):
    source, target = (torch.randint(3, VOCABULARY + 5, (3, size), device=device) for size in (words, steps))
    return {"source": source, "source_length": torch.tensor([words, 2, 0], device=device), "target": target}


def textbook(weight, source, source_length, target):
    def lookup(ids):
        return torch.stack([weight[word if word < VOCABULARY else UNKNOWN] for word in ids])

    article = torch.stack([lookup(row) for row in source.tolist()])
    previous = torch.stack([lookup([BOS, *row[:-1]]) for row in target.tolist()])
    means = [
        row[:length].sum(0) / max(length, 1)
        for row, length in zip(article, source_length.tolist(), strict=True)
    ]
    return article, previous, torch.stack(means)


@pytest.mark.parametrize(("width", "words"), [(10, 7), (130, 127)])
def test_matches_a_lookup_word_by_word(width, words, backend, device, dtype):
    table, inputs = nn.Embedding(VOCABULARY, width).to(device, dtype), inputs_for(device, words)
    exact = table.weight.detach().double().requires_grad_()
    actual, expected = (
        embed(table, **inputs, bos=BOS, unknown=UNKNOWN, with_mean=True),
        textbook(exact, **inputs),
    )
    upstream = [torch.randn_like(tensor) for tensor in actual]
    torch.autograd.backward(actual, upstream)
    torch.autograd.backward(expected, [gradient.double() for gradient in upstream])
    for got, wanted in zip([*actual, table.weight.grad], [*expected, exact.grad], strict=True):
        assert_near(got, wanted, dtype)


def test_each_dropout_takes_its_share(backend, device):
    table, inputs = nn.Embedding(VOCABULARY, 16).to(device), inputs_for(device, words=500)
    nn.init.ones_(table.weight).data[UNKNOWN] = -1
    inputs["source"].clamp_(max=VOCABULARY - 1)
    options = {"bos": BOS, "unknown": UNKNOWN, "with_mean": False, "word_dropout": 0.1, "dropout": 0.2}
    article = embed(table, **inputs, **options).article
    assert article.unique().tolist() == [-1.25, 0, 1.25]
    assert (article == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert (article.sum(2) < 0).float().mean().item() == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("teaching", [True, False])
def test_both_paths_drop_the_same_from_one_seed(teaching, device):
    pytest.importorskip("triton")
    table, inputs = nn.Embedding(VOCABULARY, 16).to(device), inputs_for(device)
    inputs["target"] = inputs["target"] if teaching else None
    results = []
    for backend in ("triton", "torch"):
        torch.manual_seed(1)
        with use_backend(backend):
            embedded = embed(
                table, **inputs, bos=BOS, unknown=UNKNOWN, with_mean=True, word_dropout=0.3, dropout=0.4
            )
        loss = sum(tensor.sin().sum() for tensor in embedded if tensor is not None)
        results.append([*embedded, *torch.autograd.grad(loss, table.weight)])
    torch.testing.assert_close(*results)
