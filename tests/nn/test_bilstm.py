import pytest
import torch
from torch import nn

from fastdims.nn import BiLSTM
from fastdims.ops import dispatch, use_backend
from tests.oracle import assert_near


def check(device, dtype, lengths, inputs=10, hidden=20, layers=1):
    """Each row alone through torch's LSTM is the oracle."""
    ours, oracle = BiLSTM(inputs, hidden, layers), nn.LSTM(inputs, hidden, layers, bidirectional=True)
    ours.load_state_dict(oracle.to(dtype).state_dict())
    ours, oracle = ours.to(device, dtype), oracle.double()
    x = torch.randn(len(lengths), max(lengths) + 1, inputs).to(dtype)
    exact = x.double().requires_grad_()
    expected = [
        exact.new_zeros(*x.shape[:2], 2 * hidden),
        *(exact.new_zeros(2 * layers, len(x), hidden) for _ in "hc"),
    ]
    for row, length in enumerate(lengths):
        x[row, length:] = torch.nan  # padding is never read
        if length:
            expected[0][row, :length], (expected[1][:, row], expected[2][:, row]) = oracle(
                exact[row, :length]
            )

    x = x.to(device).requires_grad_()
    output, last = ours(x, torch.tensor(lengths, device=device))
    upstream = [torch.randn(tensor.shape).to(dtype) for tensor in expected]
    torch.autograd.backward([output, *last], [gradient.to(device) for gradient in upstream])
    torch.autograd.backward(expected, [gradient.double() for gradient in upstream])
    for actual, wanted in zip([output, *last, x.grad], [*expected, exact.grad], strict=True):
        assert_near(actual, wanted, dtype)
    for name, weight in ours.named_parameters():
        assert_near(weight.grad, oracle.get_parameter(name).grad, dtype, name)


def test_matches_torch(backend, device, dtype):
    check(device, dtype, [3, 6, 0, 1])


def test_two_layers_and_more_rows_than_a_tile(backend, device):
    check(device, torch.float32, [1, 2, 3] * 6, layers=2)


@pytest.mark.parametrize(("inputs", "hidden"), [(1, 1), (128, 128), (130, 200)])
def test_other_widths(inputs, hidden, backend, device):
    check(device, torch.bfloat16, [4, 2], inputs, hidden)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_registers_where_shared_memory_is_small(dtype, device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "_SHARED_MEMORY_WITHOUT_GPU", 99 * 1024)
    with use_backend("triton"):
        check(device, dtype, [4, 2], hidden=100)


def test_the_approximate_tanh_does_not_drift_over_a_long_row(backend, device):
    check(device, torch.float16, [120], inputs=4, hidden=8)


def test_inference_gives_the_outputs_of_training(backend, device):
    lstm, x, lengths = BiLSTM(4, 6).to(device), torch.randn(2, 3, 4, device=device), torch.tensor([2, 1])
    expected = lstm(x, lengths.to(device))
    with torch.no_grad():
        torch.testing.assert_close(lstm(x, lengths.to(device)), expected)


def test_lengths_past_the_ends_are_clamped(backend, device):
    lstm, x = BiLSTM(4, 6).to(device), torch.randn(2, 3, 4, device=device)
    outside, inside = (lstm(x, torch.tensor(lengths, device=device)) for lengths in ([-2, 9], [0, 3]))
    torch.testing.assert_close(outside, inside)


def test_no_lengths_means_whole_rows(backend, device):
    ours, oracle = BiLSTM(4, 6), nn.LSTM(4, 6, bidirectional=True, batch_first=True)
    oracle.load_state_dict(ours.state_dict())
    x = torch.randn(2, 3, 4)
    assert_near(ours.to(device)(x.to(device))[0], oracle(x)[0], torch.float32)


@pytest.mark.cuda
def test_the_papers_sizes():
    check("cuda", torch.bfloat16, torch.randint(1, 100, (40,)).tolist(), 128, 128)
