import pytest
import torch

from fastdims.ops import LayerWeights, conditional_self_attention
from tests.ops.attention_cases import self_attention


def test_equals_the_textbook(backend, device, dtype):
    self_attention(device, dtype, segments=2, size=64, heads=4, lengths=(2, 1, 2)).check(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    "shape",
    [
        {"segments": 70, "size": 40, "heads": 2, "layers": 1, "lengths": (70, 33)},
        {"segments": 3, "size": 72, "heads": 3, "layers": 1, "feedforward": 100, "lengths": None},
        {"segments": 1, "size": 16, "heads": 1, "layers": 3, "lengths": (1,)},
        {"segments": 5, "size": 264, "heads": 3, "layers": 1, "feedforward": 24, "lengths": (4,)},
        {"segments": 3, "size": 136, "heads": 1, "layers": 1, "lengths": (3, 2)},
    ],
    ids=["several tiles", "odd sizes", "one segment", "wide", "huge head"],
)
def test_any_shape(backend, device, dtype, shape):
    self_attention(device, dtype, **shape).check(dtype)


def test_lengths_outside_the_range_are_clamped(backend, device):
    self_attention(device, torch.float32, layers=1, lengths=(0, -3, 2, 99)).check(torch.float32)


def test_large_scores_stay_finite(backend, device):
    case = self_attention(device, torch.float32, layers=1)
    x = (100 * case.inputs["x"]).requires_grad_()
    output = case.module(x, case.inputs["condition"], case.inputs["lengths"])
    output.sum().backward()
    assert all(value.isfinite().all() for value in (output, x.grad, case.module.gate.weight.grad))


def test_layers_load_a_transformer_encoder():
    case = self_attention("cpu", torch.float32, lengths=None)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2)
    case.module.layers.load_state_dict(encoder.layers.state_dict())
    torch.nn.init.constant_(case.module.gate.bias, 100.0)
    torch.testing.assert_close(case.module(**case.inputs), encoder(case.inputs["x"]))


@pytest.mark.parametrize("name", LayerWeights._fields)
def test_a_wrong_weight_is_named(name):
    case = self_attention("cpu", torch.float32, layers=1)
    layer, gate = LayerWeights(*case.module.layers.parameters()), case.module.gate
    for wrong in (getattr(layer, name)[..., 1:], getattr(layer, name).double(), 1.0):
        with pytest.raises((TypeError, ValueError), match=name):
            layers = [layer._replace(**{name: wrong})]
            conditional_self_attention(*case.inputs.values(), layers, gate.weight, gate.bias, 2)


@pytest.mark.cuda
@pytest.mark.parametrize(("segments", "size", "batch"), [(2, 256, 16), (1000, 256, 3), (50, 1024, 2)])
def test_full_sizes(device, dtype, segments, size, batch):
    lengths = torch.randint(1, segments + 1, (batch,)).tolist()
    case = self_attention(device, dtype, segments, size, heads=8, lengths=lengths)
    for layer in case.module.layers:  # among millions of ReLUs, even fp32 rounds one across its kink
        layer.linear1.bias.data.sign_()
        layer.linear1.weight.data *= 0.3
    case.check(dtype)
