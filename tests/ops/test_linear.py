import pytest
import torch
from torch.nn import functional as F

from fastdims.ops.linear import bmm, linear, weight_gradient
from fastdims.ops.masks import length_mask
from tests.oracle import assert_near, assert_same_function


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("transposed", [False, True])
def test_equals_the_library(rows, transposed, backend):
    weight = torch.randn(150, 1770).T if transposed else torch.randn(1770, 150)
    inputs = {"rows": torch.randn(rows, 300)[:, ::2], "weight": weight}
    inputs["bias"] = None if transposed else torch.randn(1770)
    assert_same_function(linear, F.linear, inputs, torch.float32)
    with torch.no_grad():
        assert_near(linear(*inputs.values()), F.linear(*inputs.values()), torch.float32)


def test_an_expanded_gradient(backend):
    rows, weight = torch.randn(200, 150, requires_grad=True), torch.randn(170, 150, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(f(rows, weight).sum(), (rows, weight)) for f in (linear, F.linear)
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, torch.float32)


def test_rows_with_more_dimensions():
    inputs = {"rows": torch.randn(20, 10, 150).transpose(0, 1), "weight": torch.randn(170, 150)}
    assert_same_function(linear, F.linear, inputs, torch.float32)


def test_padded_sequences(backend):
    lengths = torch.tensor([40, 0, 17, 99])
    real = length_mask(lengths, 40)[:, None, :, None]
    inputs = {"rows": torch.randn(4, 2, 40, 150), "weight": torch.randn(170, 150), "bias": torch.randn(170)}
    assert_same_function(
        lambda rows, weight, bias: linear(rows * real, weight, bias, lengths),
        lambda rows, weight, bias: F.linear(rows * real, weight, bias),
        inputs,
        torch.float32,
    )
    d_outputs, rows = torch.randn(4, 40, 170) * real[:, 0], inputs["rows"][:, 0]
    expected = torch.einsum("bto,bti->oi", d_outputs.double(), rows.double())
    assert_near(weight_gradient(d_outputs, rows, lengths), expected, torch.float32)


@pytest.mark.parametrize("size", [0, 5, 330])
@pytest.mark.parametrize("transposed", ["left", "right"])
def test_batched_products(size, transposed):
    inputs = {"left": torch.randn(2, size, size), "right": torch.randn(2, size, size)}
    assert_same_function(bmm, torch.bmm, inputs | {transposed: inputs[transposed].mT}, torch.float32)
