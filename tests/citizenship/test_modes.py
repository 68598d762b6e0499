"""Every op and module works with the rest of PyTorch, on both backends."""

import pickle
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fastdims.nn
from tests.citizenship.cases import CASES, TRAINABLE, inputs_for, loss_of, module_for, results
from tests.oracle import assert_near

every_case = pytest.mark.parametrize("name", CASES)
every_trainable_case = pytest.mark.parametrize("name", TRAINABLE)


def assert_all_near(actual, expected, dtype=torch.float32):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_near(got, wanted, dtype, f"result {index}")


def test_every_module_has_a_case():
    exported = (getattr(fastdims.nn, name) for name in fastdims.nn.__all__)
    modules = {
        kind.__name__ for kind in exported if isinstance(kind, type) and issubclass(kind, torch.nn.Module)
    }
    assert modules <= set(CASES)


@every_case
def test_compiles_once_into_one_graph_for_all_shapes(backend, device, name):
    torch.compiler.reset()
    module = module_for(name, device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, length, stance in [(2, 5, "default"), (3, 7, "fail_on_recompile")]:
        inputs = inputs_for(name, device, batch, length)
        with torch.compiler.set_stance(stance):
            assert_all_near(results(compiled, module, inputs), results(module, module, inputs))


@pytest.mark.cuda
@every_case
def test_compiles_with_inductor(device, name):
    torch.compiler.reset()
    module, inputs = module_for(name, device), inputs_for(name, device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_all_near(results(compiled, module, inputs), results(module, module, inputs))


@every_case
def test_autocast(backend, device, name):
    module, inputs = module_for(name, device), inputs_for(name, device)
    if name == "ConditionalSelfAttention":  # rounding must not switch a ReLU
        module.layers[0].linear1.bias.data.sign_().mul_(3)
    expected = results(module, module, inputs)
    actual = results(torch.autocast(device.type, torch.bfloat16)(module.forward), module, inputs)
    assert_all_near(actual, expected, torch.bfloat16)
    assert actual[0].dtype == (torch.float32 if name.startswith("Pointer") else torch.bfloat16)
    assert not torch.equal(actual[0].float(), expected[0])


@every_case
def test_inference_mode(backend, device, name):
    module, inputs = module_for(name, device), inputs_for(name, device)
    expected = tree_leaves(module(**inputs))
    with torch.inference_mode():
        assert_all_near(tree_leaves(module.eval()(*(value.clone() for value in inputs.values()))), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@every_trainable_case
def test_activation_checkpointing(backend, device, name, reentrant):
    module, inputs = module_for(name, device), inputs_for(name, device)
    gradients = []
    for wrap in (partial(checkpoint, use_reentrant=reentrant), lambda function, *values: function(*values)):
        module.zero_grad()
        wrap(lambda *values: loss_of(module(*values)), *inputs.values()).backward()
        gradients.append([weight.grad for weight in module.parameters()])
    assert_all_near(*gradients)


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("error:Grad strides")
@pytest.mark.usefixtures("process_group")
@every_trainable_case
def test_distributed_data_parallel(backend, device, name):
    """The second step fails if DDP did not see every weight's gradient in the first."""
    module, inputs = module_for(name, device), inputs_for(name, device)
    expected = results(module, module, inputs)[-1]
    parallel = DistributedDataParallel(module, gradient_as_bucket_view=True)
    for _ in range(2):
        loss_of(parallel(**inputs)).backward()
    assert_near(
        torch.cat([weight.grad.flatten() for weight in module.parameters()]), 2 * expected, torch.float32
    )


@pytest.mark.parametrize(
    "copy", [deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["deep", "pickle"]
)
@every_case
def test_a_copy_is_equal_and_independent(device, name, copy):
    module, inputs = module_for(name, device), inputs_for(name, device)
    expected, twin = results(module, module, inputs), copy(module)
    for weight in module.parameters():
        weight.data.zero_()
    assert_all_near(results(twin, twin, inputs), expected)


@every_case
def test_deterministic_switch(backend, device, name):
    """The switch refuses ops that have no deterministic form."""
    module, inputs = module_for(name, device), inputs_for(name, device)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (results(module, module, inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


FAULTS = {
    "shape": lambda tensor: tensor[..., None, None],
    "type": lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.float(),
    "device": lambda tensor: tensor.to("meta"),
    "list": torch.Tensor.tolist,
}


@pytest.mark.parametrize("fault", FAULTS)
@every_case
def test_a_wrong_argument_is_named(device, name, fault):
    module, inputs = module_for(name, device), inputs_for(name, device)
    for argument, value in inputs.items():
        if argument != "target" or name.endswith("loss"):
            with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b"):
                module(**inputs | {argument: FAULTS[fault](value)})
