import pytest
import torch

pytest.importorskip("triton")

from fastdims_kernels import products as module
from fastdims_kernels.products import Product, linear_gradients, products
from tests.oracle import assert_near


@pytest.mark.parametrize("largest_depth", [2048, 80, 0], ids=["one launch", "mixed", "library"])
def test_products_and_sums(monkeypatch, device, dtype, largest_depth):
    monkeypatch.setattr(module, "_LARGEST_DEPTH", largest_depth)
    shapes = [(90, 70), (70, 67), (90, 67)]
    upstream, weight, inputs = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    results = products(
        Product(upstream, weight, inputs),
        linear_gradients(upstream, inputs),
        Product(weight[::2], sums=torch.float32),
        Product(inputs, weight[0, :, None]),
    )
    actual = [tensor for result in results for tensor in result if tensor is not None]
    upstream, weight, inputs = upstream.double(), weight.double(), inputs.double()
    expected = [upstream @ weight + inputs, upstream.T @ inputs, upstream.sum(0), weight[::2].sum(1)]
    assert [result.dtype for result in actual] == [dtype, dtype, dtype, torch.float32, dtype]
    for got, wanted in zip(actual, [*expected, inputs @ weight[0, :, None]], strict=True):
        assert_near(got, wanted, got.dtype)
