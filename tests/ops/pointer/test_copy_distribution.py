import pytest
import torch

from bench.baseline.pointer import probabilities
from fastdims.ops import copy_distribution
from tests.ops.pointer_inputs import pointer_inputs, scattered
from tests.oracle import assert_near, assert_same_function


def dense_inputs(device, dtype=torch.float32, vocabulary=150, length=7):
    inputs = pointer_inputs(device, dtype, vocabulary=vocabulary, length=length)
    logits = {"logits": 2 * torch.randn(2, 3, vocabulary, device=device, dtype=dtype)}
    return logits | {name: inputs[name] for name in ("gate_logit", "attention", "source_ids")}


def textbook(*inputs, extended_size):
    mixture = probabilities(*inputs, extended_size)
    return mixture.where(mixture > 0, 1).log().where(mixture > 0, -torch.inf)


@pytest.mark.parametrize(("vocabulary", "length"), [(150, 7), (4200, 300)])
def test_matches_the_textbook(vocabulary, length, backend, device, dtype):
    inputs = dense_inputs(device, dtype, vocabulary, length)
    inputs["attention"] = inputs["attention"].float()  # its gradient reaches 1 / P(w), past fp16's range
    assert_same_function(copy_distribution, textbook, inputs, dtype, extended_size=vocabulary + 3)


def test_strided_inputs_a_masked_row_and_a_forbidden_word(backend, device):
    inputs = {name: scattered(value) for name, value in dense_inputs(device).items()}
    inputs["attention"][0, 1] = 0
    inputs["logits"][..., 4] = -torch.inf
    assert_same_function(copy_distribution, textbook, inputs, torch.float32, extended_size=151)


@pytest.mark.parametrize("gate", [-100, 100])
def test_saturated_gate(gate, backend, device):
    inputs = dense_inputs(device)
    inputs["gate_logit"].fill_(gate)
    leaves = [value.requires_grad_() for value in list(inputs.values())[:3]]
    output = copy_distribution(**inputs, extended_size=151)
    assert output.isfinite().all()
    assert_near(output.exp().sum(2), torch.ones(2, 3), torch.float32)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), leaves))


@pytest.mark.parametrize("word", [-1, 151, 2**40])
def test_attention_on_an_id_out_of_range_is_dropped(word, backend, device):
    inputs = dense_inputs(device)
    expected = copy_distribution(
        **inputs | {"attention": inputs["attention"].index_fill(2, torch.tensor(2, device=device), 0)},
        extended_size=151,
    )
    inputs["source_ids"][:, 2] = word
    output = copy_distribution(
        **inputs | {"attention": inputs["attention"].requires_grad_()}, extended_size=151
    )
    assert_near(output, expected, torch.float32)
    assert not torch.autograd.grad(output.sum(), inputs["attention"])[0][..., 2].any()


@pytest.mark.cuda
def test_more_than_2_to_the_31_logits():
    inputs = dense_inputs("cuda", torch.bfloat16, vocabulary=250_000)
    expected = copy_distribution(**inputs, extended_size=250_001)
    many = {name: value.repeat(1440, *[1] * (value.dim() - 1)) for name, value in inputs.items()}
    assert_near(copy_distribution(**many, extended_size=250_001)[-2:], expected, torch.float32)
