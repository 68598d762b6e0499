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
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@triton.jit
def lstm_cell(gates, cell):
    """The next hidden state and cell, and the activated gates."""
    enter, forget, candidate, leave = sigmoid(gates[0]), sigmoid(gates[1]), tanh(gates[2]), sigmoid(gates[3])
    cell = forget * cell + enter * candidate
    return leave * tanh(cell), cell, (enter, forget, candidate, leave)


@triton.jit
def lstm_cell_backward(gates, earlier_cell, d_hidden, d_cell):
    """From the activated gates: the gradient of the gates before activation, and of the earlier cell."""
    enter, forget, candidate, leave = gates
    squashed = tanh(forget * earlier_cell + enter * candidate)
    d_cell += d_hidden * leave * (1.0 - squashed * squashed)
    d_gates = (
        d_cell * candidate * enter * (1.0 - enter),
        d_cell * earlier_cell * forget * (1.0 - forget),
        d_cell * enter * (1.0 - candidate * candidate),
        d_hidden * squashed * leave * (1.0 - leave),
    )
    return d_gates, d_cell * forget
