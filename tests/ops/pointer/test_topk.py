import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from bench.baseline.pointer import copy_distribution
from fastdims.ops import pointer_generator_topk
from tests.ops.pointer_inputs import in_float64, pointer_inputs, scattered
from tests.oracle import assert_near


def check(inputs, k, dtype=torch.float32, banned=None):
    inputs.pop("target", None)
    hidden, weight, bias, *copying = in_float64(inputs)
    dense = copy_distribution(F.linear(hidden, weight, bias), *copying, len(weight) + k + 1)
    if banned is not None:
        dense.scatter_(2, banned.where(banned >= 0, len(weight) + k), -torch.inf)
    log_probs, ids = pointer_generator_topk(**inputs, k=k, banned=banned)
    assert_near(log_probs, dense.topk(k).values, dtype)
    possible = log_probs != -torch.inf
    assert_near(dense.gather(2, ids)[possible], log_probs[possible], dtype)
    assert not ids[~possible].any()
    for row, kept in zip(ids.flatten(0, 1), possible.flatten(0, 1), strict=True):
        assert len(row[kept].unique()) == kept.sum()


def test_matches_the_dense_distribution(backend, device, dtype):
    check(pointer_inputs(device, dtype, vocabulary=700), 5, dtype)


@given(
    width=st.integers(1, 150), vocabulary=st.integers(2, 300), length=st.integers(2, 140), k=st.integers(1, 9)
)
def test_any_sizes(width, vocabulary, length, k, backend, device):
    torch.manual_seed(0)
    check(pointer_inputs(device, torch.float32, 2, 1, width, vocabulary, length) | {"bias": None}, k)


@pytest.mark.parametrize("gate", [-100, 0, 100])
def test_the_best_words_banned(gate, backend, device):
    inputs = pointer_inputs(device, steps=1, vocabulary=900)
    inputs["gate_logit"].fill_(gate)
    del inputs["target"]
    banned = F.pad(pointer_generator_topk(**inputs, k=70)[1], (1, 1), value=-1)
    check(inputs, 4, banned=banned)


def test_fewer_words_than_k(backend, device):
    check(pointer_inputs(device, vocabulary=3, length=2), 8)


def test_the_best_words_all_in_one_group(backend, device):
    inputs = pointer_inputs(device, vocabulary=400)
    inputs["bias"][130:140] += 20
    inputs["bias"][192:256] = -torch.inf
    check(inputs, 6)


def test_strided_inputs(backend, device):
    check({name: scattered(value) for name, value in pointer_inputs(device).items()}, 3)


def test_many_rows_on_the_cpu():
    check(pointer_inputs("cpu", rows=50, steps=4, width=64, vocabulary=30_011), 5)


@pytest.mark.cuda
def test_the_papers_sizes(dtype):
    check(
        pointer_inputs("cuda", dtype, rows=256, steps=4, width=128, vocabulary=50_000, length=100), 5, dtype
    )


@pytest.mark.parametrize("rows", [1, 9])
def test_several_programs_a_row_and_many_bans(rows, backend, device):
    inputs = pointer_inputs(device, rows=rows, steps=2, width=8, vocabulary=2100, length=5)
    del inputs["target"]
    banned = F.pad(pointer_generator_topk(**inputs, k=2)[1], (140, 0), value=-1)
    check(inputs, 3, banned=banned)


def test_one_word_all_through_a_long_source(backend, device):
    inputs = pointer_inputs(device, rows=1, steps=1, length=400)
    inputs["source_ids"][:, 20:] = 7
    check(inputs, 3)


@pytest.mark.parametrize(("width", "vocabulary"), [(768, 300), (1024, 300), (4, 66_000)])
def test_the_sizes_of_transformers(width, vocabulary, backend, device):
    check(pointer_inputs(device, torch.bfloat16, 1, 1, width, vocabulary, 9), 3, torch.bfloat16)


@pytest.mark.parametrize("name", ["hidden", "gate_logit", "attention"])
def test_a_nan_reaches_its_own_row(name, backend, device):
    inputs = pointer_inputs(device, rows=2, steps=1)
    del inputs["target"]
    inputs[name][0] = torch.nan
    assert pointer_generator_topk(**inputs, k=3)[0][:, 0, 0].isnan().tolist() == [True, False]
