"""The faults that fused attention kernels are known for, on each of the three."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops import attention_cases
from tests.oracle import assert_near

MAKERS = {
    "self": partial(attention_cases.self_attention, layers=1),
    "co": attention_cases.co_attention,
    "additive": attention_cases.additive_attention,
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def outputs_and_gradients(case, change=lambda tensor: tensor):
    inputs = {name: change(value) for name, value in case.inputs.items()}
    outputs = tree_leaves(case.module(**inputs))
    loss = sum(output.float().sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, list(case.module.parameters()))]


def sliced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


def chunked(tensor):
    """Contiguous, but at an address with no alignment."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize("layout", [sliced, transposed, chunked])
def test_any_layout(backend, device, make, layout):
    make(device, torch.float32).check(torch.float32, layout)


def test_expanded_inputs_and_gradients(backend, device, make):
    case = make(device, torch.float32)
    values = [expanded(value) if name in case.inputs else value for name, value in case.values.items()]
    floating = [value.requires_grad_() for value in values if value.is_floating_point()]
    results = []
    for module in (case.module, case.textbook):
        output = tree_leaves(case.function(module)(*values))[0]
        results.append([output, *torch.autograd.grad(output.sum(), floating)])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, torch.float32)


def test_int32_lengths(backend, device, make):
    narrow = lambda tensor: tensor.int() if tensor.dtype == torch.int64 else tensor  # noqa: E731
    make(device, torch.float32).check(torch.float32, narrow)


def test_all_rows_empty(backend, device, make):
    nothing = lambda tensor: tensor if tensor.is_floating_point() else torch.zeros_like(tensor)  # noqa: E731
    assert not any(result.any() for result in outputs_and_gradients(make(device, torch.float32), nothing))


def test_empty_batch(backend, device, make):
    results = outputs_and_gradients(make(device, torch.float32), lambda tensor: tensor[:0])
    assert len(results[0]) == 0
    assert not any(result.any() for result in results)


def test_backward_twice_gives_the_same_bits(backend, device, make):
    case = make(device, torch.bfloat16)
    loss = sum(output.float().sin().sum() for output in tree_leaves(case.module(**case.inputs)))
    first, second = (torch.autograd.grad(loss, case.module.parameters(), retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))


def test_frozen_weights(backend, device, make):
    case = make(device, torch.float32)
    case.textbook.load_state_dict(case.module.state_dict())
    first, *others = case.inputs.values()
    gradients = [
        torch.autograd.grad(tree_leaves(module(first.requires_grad_(), *others))[0].sin().sum(), first)[0]
        for module in (case.module.requires_grad_(False), case.textbook)
    ]
    assert_near(*gradients, torch.float32)


@pytest.mark.cuda
def test_on_a_side_stream_of_the_last_gpu(make):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        make(device, torch.float32).check(torch.float32)


@pytest.mark.cuda
def test_graph_replay_equals_eager(device, make):
    case = make(device, torch.bfloat16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        outputs_and_gradients(case)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = outputs_and_gradients(case)
    next(iter(case.inputs.values())).normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, outputs_and_gradients(case)))
