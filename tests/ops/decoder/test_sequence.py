from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.ops import use_backend
from fastdims.ops.decoder import AttentionWeights, Memory, attention_decoder, sequence
from tests.oracle import assert_same_function


@pytest.fixture(params=["by_row", "by_step"])
def design(request, backend, monkeypatch):
    """Each of the kernels' designs, where the widths allow it."""
    if request.param == "by_step":
        if backend != "triton":
            pytest.skip("only the kernels have two designs")
        monkeypatch.setattr(sequence, "_WIDEST_ROW", {"hidden": 0})


def fused(inputs, lengths, initial, recurrent, values, keys, source_lengths, *weights):
    memory = Memory(values, keys, source_lengths)
    return attention_decoder(inputs, lengths, initial, recurrent, memory, AttentionWeights(*weights))


def row_by_row(
    inputs, lengths, initial, recurrent, values, keys, source_lengths, query, query_bias, score, coverage
):
    states = inputs.new_zeros(*inputs.shape[:2], initial.shape[1])
    attention = inputs.new_zeros(*inputs.shape[:2], values.shape[2])
    for row, (length, words) in enumerate(zip(lengths.tolist(), source_lengths.tolist(), strict=True)):
        state, cell, covered = initial[row], 0, inputs.new_zeros(words)
        for step in range(length):
            input_gate, forget, candidate, output_gate = (inputs[row, step] + recurrent @ state).chunk(4)
            cell = forget.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            asked = query @ hidden + query_bias
            gate = asked[-1].sigmoid() if values.shape[1] == 2 else 1
            key, value = (gate * m[row, 0, :words] + (1 - gate) * m[row, -1, :words] for m in (keys, values))
            inner = key + asked[: len(score)] + (0 if coverage is None else covered[:, None] * coverage)
            weights = (inner.tanh() @ score).softmax(0)
            states[row, step] = state = torch.cat([hidden, weights @ value])
            attention[row, step, :words], covered = weights, covered + weights
    return states, attention


def check(device, dtype, lengths, source_lengths, hidden=12, value=20, key=10, versions=2, coverage=True):
    rows, steps, size = len(lengths), max(lengths) + 1, max(source_lengths) + 1

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape)).to(device, dtype)

    inputs = {
        "inputs": normal(rows, steps, 4 * hidden),
        "lengths": torch.tensor(lengths, device=device),
        "initial": normal(rows, hidden + value),
        "recurrent": normal(4 * hidden, hidden + value, scale=(hidden + value) ** -0.5),
        "values": normal(rows, size, versions, value).transpose(1, 2),
        "keys": normal(rows, versions, size, key),
        "source_lengths": torch.tensor(source_lengths, device=device),
        "query": normal(key + versions - 1, hidden, scale=hidden**-0.5),
        "query_bias": normal(key + versions - 1),
        "score": normal(key, scale=key**-0.5),
        "coverage": normal(key) if coverage else None,
    }
    assert_same_function(fused, row_by_row, inputs, dtype)


def test_matches_the_equations(design, device, dtype):
    check(device, dtype, lengths=[2, 4, 0, 1], source_lengths=[70, 3, 5, 0])


@settings(max_examples=3)
@given(
    sizes=st.tuples(
        st.integers(1, 140), st.integers(1, 300), st.integers(1, 140), st.integers(1, 2), st.booleans()
    ),
    source=st.integers(1, 70),
)
def test_any_sizes(sizes, source, design, device):
    torch.manual_seed(0)
    check(device, torch.float32, [2], [source], *sizes)


def test_many_rows_of_any_lengths(backend, device):
    check(device, torch.float32, torch.randint(5, (19,)).tolist(), torch.randint(1, 9, (19,)).tolist())


@pytest.mark.cuda
@pytest.mark.parametrize("hidden", [128, 256, 600])
def test_full_sizes(hidden):
    lengths, source_lengths = torch.randint(1, 20, (16,)).tolist(), torch.randint(1, 400, (16,)).tolist()
    check("cuda", torch.bfloat16, lengths, source_lengths, hidden, 2 * hidden, hidden)


@pytest.mark.parametrize(("lengths", "source_lengths"), [([1], [520]), ([0] * 16 + [1], [2] * 17)])
def test_by_step_with_many_splits_or_rows(lengths, source_lengths, device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(sequence, "_WIDEST_ROW", {"hidden": 0})
    with use_backend("triton"):
        check(device, torch.float32, lengths, source_lengths, versions=1)


@pytest.mark.parametrize("name", ["inputs", "keys", "values"])
def test_a_nan_reaches_its_own_row(name, design, device):
    shapes = {"inputs": (2, 2, 32), "keys": (2, 2, 5, 8), "values": (2, 2, 5, 16)}
    tensors = {key: torch.randn(shape, device=device) for key, shape in shapes.items()}
    tensors[name][0, 0, 0] = torch.nan
    lengths, zeros = torch.tensor([2, 2], device=device), partial(torch.zeros, device=device)
    memory = Memory(tensors["values"], tensors["keys"], lengths)
    weights = AttentionWeights(zeros(9, 8), zeros(9), zeros(8) + 1, zeros(8))
    states, _ = attention_decoder(tensors["inputs"], lengths, zeros(2, 24), zeros(32, 24), memory, weights)
    assert states[:, 0].isnan().any(1).tolist() == [True, False]
