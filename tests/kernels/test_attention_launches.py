"""How the attention kernels are launched: how often, and on tensors too large for 32-bit offsets."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from fastdims.ops import use_backend
from fastdims.ops.additive_attention import Terms
from fastdims_kernels import add_norm, additive_attention, co_attention, multi_head
from fastdims_kernels.products import Result
from tests.ops import attention_cases

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")


@interpreted
def test_launches_at_the_papers_sizes(monkeypatch):
    launches = []
    monkeypatch.setattr(GridExecutor, "__call__", lambda kernel, *_, **__: launches.append(kernel.fn))

    class Library(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fastdims":  # count what it does inside
                with self:
                    return op.redispatch(
                        torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {}
                    )
            if not op.is_view and "empty" not in op.name():
                launches.append(op)
            return op(*args, **kwargs or {})

    case = attention_cases.self_attention("cpu", torch.bfloat16, 2, 256, 8, lengths=[2] * 16)
    upstream = torch.ones_like(case.inputs["x"])
    with use_backend("triton"), Library():
        torch.autograd.grad(case.module(**case.inputs), case.module.parameters(), upstream)
    assert len(launches) == 17

    case = attention_cases.co_attention("cpu", torch.bfloat16, "softmax", 100, 2, 256, (None, None))
    upstream = [torch.ones_like(case.inputs[name]) for name in ("text", "video")]
    launches.clear()
    with use_backend("triton"), Library():
        torch.autograd.grad(case.module(**case.inputs), case.module.parameters(), upstream)
    assert len(launches) == 6


def multi_head_attention(new, batch):
    qkv, upstream = new(16, 3 * 64).flatten(0, 1), new(16, 64).flatten(0, 1)
    output, lse = torch.empty_like(upstream), qkv.new_empty(batch, 1, 16, dtype=torch.float32)
    multi_head.attend(qkv=qkv, lengths=None, output=output, lse=lse)
    d_qkv = multi_head.attend_backward(d_output=upstream, qkv=qkv, lengths=None, output=output, lse=lse)
    return output[-16:], d_qkv[-16:]


def residual_norm(new, batch):
    rows, vector = new(16, 64).flatten(0, 1), new(64)[-1]
    linear, output = add_norm.Linear(vector.diag(), vector), torch.empty_like(rows)
    norm = add_norm.Norm(
        vector, vector, torch.empty_like(rows), rows.new_empty(len(rows), dtype=torch.float32)
    )
    add_norm.add_norm(inputs=rows, linear=linear, residual=rows, norm=norm, output=output)
    gradients = add_norm.add_norm_backward(upstream=rows, norm=norm, linear_weight=linear.weight)
    return [result[-16:] for result in (output, gradients.d_residual, gradients.d_inputs)]


def two_way_attention(new, batch):
    def side(states, lengths):
        lse = states.new_empty(states.shape[:2], dtype=torch.float32)
        return co_attention.Side(states, bias.diag(), bias, lengths, torch.empty_like(states), lse)

    bias = new(16)[-1]
    long, short = side(new(4096, 16), torch.full((batch,), 9, device=bias.device)), side(new(2, 16), None)
    shared = {"long": long, "short": short, "softmax": True}
    d_long, _ = co_attention.backward(
        projections=co_attention.forward(**shared),
        d_long_output=long.states,
        d_short_output=short.states,
        **shared,
    )
    return [result[-1, :9] for result in (long.output, short.output, d_long.states)]


def additive(new, batch):
    terms = Terms(
        query=new(1, 128), keys=new(512, 128), vector=new(128)[-1], coverage=None, coverage_weight=None
    )
    attention = additive_attention.forward(terms, mask=None)
    gradients = additive_attention.backward(terms, d_scores=attention)
    return [result[-1] for result in (attention, gradients.query, gradients.keys)]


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
        product = None if right is None else left.new_empty(len(left), right.shape[1])
        if product is not None:
            product[-2:] = left[-2:, -16:].float() @ right[-16:].float()
        results.append(Result(product, None if sums is None else left.new_empty(len(left), dtype=sums)))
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
