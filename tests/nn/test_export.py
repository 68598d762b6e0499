"""Every module exports once for all batches and lengths, and gives the same results in onnxruntime."""

from functools import cache

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from tests.citizenship.cases import CASES, inputs_for, module_for
from tests.oracle import assert_near

SHAPES = [(3, 9), (1, 4), (70, 80)]
TRACED_BATCH, TRACED_LENGTH = 2, 7


def inputs_of(name, batch, length):
    return {key: value.detach() for key, value in inputs_for(name, "cpu", batch, length).items()}


@cache
def exported(name):
    module, inputs = module_for(name, "cpu").eval(), inputs_of(name, TRACED_BATCH, TRACED_LENGTH)
    dims = {TRACED_BATCH: Dim("batch"), TRACED_LENGTH: Dim("length")}
    shapes = {
        key: {axis: dims[size] for axis, size in enumerate(value.shape) if size in dims}
        for key, value in inputs.items()
    }
    return module, torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)


def assert_same(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_near(torch.as_tensor(got), wanted, torch.float32)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_exported_program_needs_only_torch(name):
    with torch.enable_grad():
        module, program = exported(name)
    assert "fastdims" not in " ".join(str(node.target) for node in program.graph.nodes)
    for shape in SHAPES:
        inputs = inputs_of(name, *shape).values()
        assert_same(program.module()(*inputs), module(*inputs))


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_gives_the_same_results(name):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    module, program = exported(name)
    converted = torch.onnx.export(program, verbose=False)
    session = onnxruntime.InferenceSession(converted.model_proto.SerializeToString())
    for shape in SHAPES:
        inputs = inputs_of(name, *shape)
        feed = {wanted.name: inputs[wanted.name].numpy() for wanted in session.get_inputs()}
        assert_same(session.run(None, feed), module(*inputs.values()))
