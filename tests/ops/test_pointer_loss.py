import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from bench.baseline import pointer as textbook
from fastdims.ops import coverage_loss, pointer_generator_loss, use_backend
from fastdims.ops.pointer import softmax_tiles
from fastdims.ops.pointer.loss import IMPOSSIBLE_LOSS
from tests.ops.pointer_inputs import in_float64, pointer_inputs, scattered
from tests.oracle import assert_near, assert_same_function

FLOATING = ("hidden", "weight", "bias", "gate_logit", "attention")


def check(inputs, dtype=torch.float32, **options):
    assert_same_function(pointer_generator_loss, textbook.pointer_generator_loss, inputs, dtype, **options)


def loss_and_gradients(inputs, names=FLOATING, **options):
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    loss = pointer_generator_loss(**inputs | leaves, **options)
    return loss, dict(zip(names, torch.autograd.grad(loss.sum(), list(leaves.values())), strict=True))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_matches_the_textbook(reduction, backend, device, dtype):
    inputs = pointer_inputs(device, dtype)
    inputs["target"][0, 1] = -100
    inputs["target"][1, 0] = 149  # in the last, partial tile
    check(inputs, dtype, reduction=reduction)


@given(
    sizes=st.tuples(
        st.integers(1, 3), st.integers(1, 4), st.integers(1, 70), st.integers(2, 140), st.integers(2, 140)
    ),
    bias=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2]),
)
def test_any_sizes(sizes, bias, smoothing, backend, device):
    torch.manual_seed(0)
    inputs = pointer_inputs(device, torch.float32, *sizes)
    check(inputs if bias else inputs | {"bias": None}, reduction="none", label_smoothing=smoothing)


def test_many_tiles_of_rows_and_words(backend, device, dtype, monkeypatch):
    monkeypatch.setattr(softmax_tiles, "_TILE_ROWS", 32)
    monkeypatch.setattr(softmax_tiles, "_TILE_LOGITS_ON_CPU", 64 * 256)
    inputs = pointer_inputs(device, dtype, rows=3, steps=25, vocabulary=700)
    inputs["target"][:, 23:] = -100
    check(inputs, dtype)


def test_more_word_tiles_than_splits(backend, device):
    check(pointer_inputs(device, rows=1, steps=2, width=16, vocabulary=2200))


@pytest.mark.parametrize("width", [128, 300, 768, 1024])
def test_wide_rows(width, backend, device):
    check(pointer_inputs(device, torch.bfloat16, width=width), torch.bfloat16)


def test_wide_rows_over_several_chunks_of_words(device, dtype, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fastdims_kernels.pointer.wide"), "_CHUNK", 256)
    width = 1040 // dtype.itemsize
    inputs = pointer_inputs(
        device, dtype, rows=2, steps=70 if dtype.itemsize == 2 else 40, width=width, vocabulary=300
    )
    inputs["target"][0, 5:9] = -100
    inputs["target"][1, 0] = 299
    with use_backend("triton"):
        check(inputs, dtype, reduction="none", label_smoothing=0.1)


def test_large_products_on_the_cpu():
    check(pointer_inputs("cpu", rows=8, steps=20, width=128, vocabulary=5000, length=30))


def test_smoothing_is_that_of_cross_entropy_when_nothing_is_copied(backend, device):
    inputs = pointer_inputs(device)
    inputs["gate_logit"].fill_(100)
    inputs["target"].clamp_(max=149)
    logits = F.linear(*in_float64(inputs)[:3])
    expected = F.cross_entropy(logits.flatten(0, 1), inputs["target"].flatten(), label_smoothing=0.1)
    assert_near(pointer_generator_loss(**inputs, label_smoothing=0.1), expected, torch.float32)


@pytest.mark.parametrize("gate", [-100, 100])
def test_saturated_gate(gate, backend, device, dtype):
    inputs = pointer_inputs(device, dtype, rows=1, steps=2)
    inputs["gate_logit"].fill_(gate)
    only_generated = next(word for word in range(150) if word not in inputs["source_ids"])
    inputs["target"][0] = torch.tensor([150, only_generated])
    loss, gradients = loss_and_gradients(inputs, reduction="none")
    hidden, weight, bias, gate_logit, attention, *_ = in_float64(inputs)
    copied = F.logsigmoid(-gate_logit[0, 0]) + attention[0, 0, -1].log()
    generated = (
        F.logsigmoid(gate_logit[0, 1]) + F.linear(hidden[0, 1], weight, bias).log_softmax(0)[only_generated]
    )
    assert_near(loss[0], -torch.stack([copied, generated]), dtype)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("word", [151, 2**40, -1, -7])
def test_an_impossible_target_costs_a_constant_and_gives_no_gradient(word, backend, device):
    inputs = pointer_inputs(device)
    inputs["source_ids"][0, 2] = -1
    inputs["target"][0, 0] = -100
    expected, expected_gradients = loss_and_gradients(inputs, reduction="none")
    inputs["target"][0, 0] = word
    loss, gradients = loss_and_gradients(inputs, reduction="none")
    assert loss[0, 0] == IMPOSSIBLE_LOSS
    assert_near(loss.flatten()[1:], expected.flatten()[1:], torch.float32)
    for name in FLOATING:
        assert_near(gradients[name], expected_gradients[name], torch.float32, name)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("width", [24, 260])
def test_no_targets_give_zeros(rows, width, backend, device):
    inputs = pointer_inputs(device, width=width)
    inputs["target"].fill_(-100)
    inputs["hidden"].fill_(torch.nan)  # what lies in ignored rows is never used
    inputs = {name: value if name in ("weight", "bias") else value[:rows] for name, value in inputs.items()}
    loss, gradients = loss_and_gradients(inputs)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_a_source_with_no_attention_and_a_word_that_is_never_generated(backend, device):
    inputs = pointer_inputs(device)
    inputs["attention"][1] = 0
    inputs["target"][1] = 5
    inputs["bias"][64:140] = -torch.inf
    inputs["target"][0] = inputs["source_ids"][0, 0] = 70
    check(inputs)


@pytest.mark.parametrize("name", FLOATING)
@pytest.mark.parametrize("width", [24, 260])
def test_only_one_input_needs_a_gradient(name, width, backend, device):
    inputs = pointer_inputs(device, width=width)
    expected = loss_and_gradients(inputs)[1][name]
    assert_near(loss_and_gradients(inputs, [name])[1][name], expected, torch.float32)


def test_backward_twice(backend, device):
    inputs = pointer_inputs(device)
    leaves = [inputs[name].requires_grad_() for name in FLOATING]
    loss = pointer_generator_loss(**inputs)
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    for once, again in zip(first, second, strict=True):
        assert_near(again, once, torch.float32)


def test_gradients_of_one_graph_accumulate(backend, device):
    inputs = pointer_inputs(device)
    loss = pointer_generator_loss(**inputs | {"weight": inputs["weight"].requires_grad_()}, reduction="sum")
    loss.backward(retain_graph=True)
    once = inputs["weight"].grad.clone()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near(inputs["weight"].grad, 3 * once, torch.float32)


def test_strided_and_expanded_inputs(backend, device):
    inputs = {name: scattered(value) for name, value in pointer_inputs(device).items()}
    check(inputs | {"gate_logit": inputs["gate_logit"][:1].expand(2, -1)}, reduction="none")


@pytest.mark.parametrize("width", [24, 520])
def test_a_small_upstream_gradient_survives_fp16(width, backend, device):
    inputs = pointer_inputs(device, torch.float16, width=width)
    inputs["bias"] = inputs["bias"].float().requires_grad_()
    (pointer_generator_loss(**inputs) * 2**-20).backward()
    assert_near(inputs["bias"].grad * 2**20, loss_and_gradients(inputs)[1]["bias"], torch.float16)


def test_coverage_loss():
    attention = torch.rand(2, 4, 5).softmax(2)
    expected = [attention[:, t].minimum(attention[:, :t].sum(1)).sum(1) for t in range(4)]
    assert_near(coverage_loss(attention), torch.stack(expected, 1), torch.float32)


@pytest.mark.cuda
def test_more_than_2_to_the_31_weights():
    inputs = pointer_inputs("cuda", torch.bfloat16, width=128)
    first = 2**31 // 128
    expected, expected_gradients = loss_and_gradients(inputs)
    far = {name: inputs[name] + first for name in ("source_ids", "target")}
    far["weight"] = F.pad(inputs["weight"], (0, 0, first, 0))
    far["bias"] = F.pad(inputs["bias"], (first, 0), value=-torch.inf)
    loss, gradients = loss_and_gradients(inputs | far)
    assert_near(loss, expected, torch.bfloat16)
    assert_near(gradients["weight"][first:], expected_gradients["weight"], torch.bfloat16)


@pytest.mark.cuda
def test_a_side_stream_on_the_last_gpu(backend):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        check(pointer_inputs(device))


@pytest.mark.cuda
def test_the_papers_sizes(dtype):
    check(
        pointer_inputs("cuda", dtype, rows=64, steps=30, width=128, vocabulary=50_000, length=100),
        dtype,
        reduction="sum",
    )
