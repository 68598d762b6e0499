"""The LSTM cell and its gradient, with the gates in `torch.nn.LSTM`'s order."""

import triton
import triton.language as tl

from fastdims_kernels.common import sigmoid, tanh


@triton.jit
def load_gates(first, mask, WIDTH: tl.constexpr):
    """The four gates' values in fp32, given pointers to the first's."""
    return (
        tl.load(first, mask, other=0.0).to(tl.float32),
        tl.load(first + WIDTH, mask, other=0.0).to(tl.float32),
        tl.load(first + 2 * WIDTH, mask, other=0.0).to(tl.float32),
        tl.load(first + 3 * WIDTH, mask, other=0.0).to(tl.float32),
    )


@triton.jit
def store_gates(first, gates, mask, WIDTH: tl.constexpr):
    for gate in tl.static_range(4):
        tl.store(first + gate * WIDTH, gates[gate], mask)


@triton.jit
def add_gates(left, right):
    left_input, left_forget, left_candidate, left_output = left
    right_input, right_forget, right_candidate, right_output = right
    return (
        left_input + right_input,
        left_forget + right_forget,
        left_candidate + right_candidate,
        left_output + right_output,
    )


@triton.jit
def lstm_cell(gates, cell, APPROXIMATE: tl.constexpr = False):
    """The next hidden state and cell, and the activated gates. `APPROXIMATE` is as for `tanh`."""
    input_gate, forget_gate, candidate, output_gate = gates
    input_gate, forget_gate = sigmoid(input_gate, APPROXIMATE), sigmoid(forget_gate, APPROXIMATE)
    candidate, output_gate = tanh(candidate, APPROXIMATE), sigmoid(output_gate, APPROXIMATE)
    cell = forget_gate * cell + input_gate * candidate
    return output_gate * tanh(cell, APPROXIMATE), cell, (input_gate, forget_gate, candidate, output_gate)


@triton.jit
def lstm_cell_backward(gates, earlier_cell, d_hidden, d_cell, APPROXIMATE: tl.constexpr = False):
    """From the activated gates: the gradient of the gates before activation, and of the earlier cell."""
    input_gate, forget_gate, candidate, output_gate = gates
    squashed = tanh(forget_gate * earlier_cell + input_gate * candidate, APPROXIMATE)
    d_cell += d_hidden * output_gate * (1.0 - squashed * squashed)
    d_gates = (
        d_cell * candidate * input_gate * (1.0 - input_gate),
        d_cell * earlier_cell * forget_gate * (1.0 - forget_gate),
        d_cell * input_gate * (1.0 - candidate * candidate),
        d_hidden * squashed * output_gate * (1.0 - output_gate),
    )
    return d_gates, d_cell * forget_gate
