import pytest
import torch

from fastdims.ops.decoder.readout import ReadoutWeights, read_out
from tests.oracle import assert_near, assert_same_function


def inputs_of(device, dtype, *, state, embedding, output):
    shapes = {
        "states": (2, 19, state),
        "previous": (2, 19, embedding),
        "readout": (output, state),
        "readout_bias": (output,),
        "gate": (1, state + embedding),
        "gate_bias": (1,),
    }
    return {name: (0.3 * torch.randn(shape)).to(device, dtype) for name, shape in shapes.items()}


def ours(states, previous, *weights, **options):
    return read_out(states, previous, ReadoutWeights(*weights), **options)


def textbook(states, previous, readout, readout_bias, gate, gate_bias, sigmoid, factors=1):
    sums = (factors * states) @ readout.T + readout_bias
    gate_logit = (torch.cat([states, previous], 2) * gate).sum(2) + gate_bias
    return sums.sigmoid() if sigmoid else sums.tanh(), gate_logit


@pytest.mark.parametrize(("state", "embedding", "output", "sigmoid"), [(5, 3, 7, True), (135, 70, 66, False)])
def test_values_and_gradients(backend, device, dtype, state, embedding, output, sigmoid):
    inputs = inputs_of(device, dtype, state=state, embedding=embedding, output=output)
    assert_same_function(ours, textbook, inputs, dtype, sigmoid=sigmoid)


def test_dropout_hides_its_share_of_the_states_from_the_readout_alone(backend, device):
    inputs = inputs_of(device, torch.float32, state=70, embedding=3, output=70)

    def with_one_mask(*tensors):
        torch.manual_seed(0)
        return ours(*tensors, sigmoid=False, dropout=0.25)

    revealing = {
        "states": torch.ones_like(inputs["states"]),
        "readout": torch.eye(70, device=device),
        "readout_bias": torch.zeros(70, device=device),
    }
    factors = with_one_mask(*(inputs | revealing).values())[0].atanh()
    assert 0.2 < (factors == 0).float().mean() < 0.3
    assert_near(factors, (factors != 0) / 0.75, torch.float32)
    assert_same_function(
        with_one_mask, lambda *tensors: textbook(*tensors, False, factors.double()), inputs, torch.float32
    )
