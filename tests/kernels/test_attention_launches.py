"""How the attention kernels are launched: how often, and on tensors too large for 32-bit offsets."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from fastdims_kernels import add_norm, additive_attention, co_attention, multi_head, self_attention
from tests.ops import attention_cases

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")


@interpreted
def test_launches_at_the_papers_sizes(monkeypatch):
    launches = []
    monkeypatch.setattr(GridExecutor, "__call__", lambda kernel, *_, **__: launches.append(kernel.fn))

    class Library(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name():
                launches.append(op)
            return op(*args, **kwargs or {})

    case = attention_cases.self_attention("cpu", torch.bfloat16, 2, 256, 8, lengths=[2] * 16)
    *weights, gate_weight, gate_bias = (weight.detach() for weight in case.module.parameters())
    inputs = (*case.inputs.values(), gate_weight, gate_bias, weights)
    with Library():
        *kept, output = self_attention.forward(*inputs, 8)
        self_attention.backward(output, *inputs, kept)
    assert len(launches) == 17

    launches.clear()
    text, linear = output.new_zeros(16, 100, 256), weights[2:4]
    with Library():
        results = co_attention.forward(text, *linear, None, output, *linear, None, True)
        co_attention.backward(*results[:2], text, *linear, None, output, linear[0], None, results, True)
    assert len(launches) == 6


def multi_head_attention(new, batch):
    qkv, upstream = new(16, 3 * 64).flatten(0, 1), new(16, 64).flatten(0, 1)
    output, log_sums = torch.empty_like(upstream), qkv.new_empty(batch, 1, 16, dtype=torch.float32)
    multi_head.attend(qkv, None, output, log_sums)
    return output[-16:], multi_head.attend_backward(upstream, qkv, None, output, log_sums)[-16:]


def residual_norm(new, batch):
    rows, vector = new(16, 64).flatten(0, 1), new(64)[-1]
    weight, output = vector.diag(), torch.empty_like(rows)
    norm = add_norm.Norm(
        vector, vector, torch.empty_like(rows), rows.new_empty(len(rows), dtype=torch.float32)
    )
    add_norm.add_norm(rows, (weight, vector), rows, norm, output)
    gradients = add_norm.add_norm_backward(rows, norm, add_norm.new_norm_sums(rows, 1)[:, 0], weight)
    return [result[-16:] for result in (output, *gradients)]


def two_way_attention(new, batch):
    long, short, bias = new(4096, 16), new(2, 16), new(16)[-1]
    inputs = (long, bias.diag(), bias, torch.full((batch,), 9, device=long.device), short, bias.diag())
    results = co_attention.forward(*inputs, bias, None, True)
    gradients = co_attention.backward(long, short, *inputs, None, results, True)
    return [result[-1, :9] for result in (*results[:2], gradients[0])]


def additive(new, batch):
    inputs = (new(1, 128), new(512, 128), new(128)[-1])
    attention = additive_attention.forward(*inputs, None, None, None)
    return [
        result[-1] for result in (attention, *additive_attention.backward(attention, *inputs, None, None)[:2])
    ]


@pytest.mark.parametrize(
    ("launch", "batch"),
    [(multi_head_attention, 2**21), (residual_norm, 2**21), (two_way_attention, 2**15), (additive, 2**15)],
)
def test_a_sample_past_two_billion_elements_equals_itself_alone(monkeypatch, device, launch, batch):
    """Only the last sample is written, so on the CPU the others take no memory, and are not run."""
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of GPU memory")
    monkeypatch.setattr(add_norm, "_holds_products", lambda rows: True)
    for module in (co_attention, additive_attention):  # their sums over the batch are not compared
        monkeypatch.setattr(module, "products", _products_of_last_rows)

    def last_sample(count):
        def new(*shape):
            tensor = torch.empty(count, *shape, dtype=torch.float16, device=device)
            tensor[-1] = torch.randn(shape)
            return tensor

        torch.manual_seed(0)
        with monkeypatch.context() as patch:
            _run_last_sample_only(patch, count)
            return [result.clone() for result in tree_leaves(launch(new, count))]

    assert all(map(torch.equal, last_sample(batch + 1), last_sample(1)))


def _products_of_last_rows(*jobs):
    results = []
    for left, right, _, sums in jobs:
        if right is not None:
            results.append(left.new_empty(len(left), right.shape[1]))
            results[-1][-2:] = left[-2:, -16:].float() @ right[-16:].float()
        if sums is not None:
            results.append(left.new_empty(len(left), dtype=sums))
    return results


def _run_last_sample_only(patch, batch):
    launch, programs = GridExecutor.__call__, []

    def launch_part(kernel, *args, **kwargs):
        count, *others = kernel.grid
        programs[:] = range(count - count // batch, count)
        if (
            kernel.fn.__module__ == additive_attention.__name__ and others
        ):  # tiles of keys, then one query each
            programs[:] = [*range(count - batch - count // batch + 1, count - batch), count - 1]
        kernel.grid = (len(programs), *(min(size, 2) for size in others))
        return launch(kernel, *args, **kwargs)

    patch.setattr(GridExecutor, "__call__", launch_part)
    patch.setattr(
        InterpreterBuilder,
        "set_grid_idx",
        lambda self, x, y, z: setattr(self, "grid_idx", (programs[x], y, z)),
    )
