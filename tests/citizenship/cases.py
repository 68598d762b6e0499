"""Every public op and module as a small module, with a maker of its inputs for any batch and length."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fastdims.nn
from fastdims import ops

SIZE, WORDS = 16, 30


class Pointer(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.method, self.pointer = method, fastdims.nn.PointerGenerator(SIZE, WORDS)

    def forward(self, hidden, gate_logit, attention, source_ids, target):
        inputs = (hidden, gate_logit, attention, source_ids)
        if self.method == "dense":
            return self.pointer(*inputs, WORDS + 2).exp()
        if self.method == "topk":
            return self.pointer.topk(*inputs, 3)[0]
        loss = self.pointer.loss(*inputs, target, ignore_index=7, reduction="none", label_smoothing=0.1)
        return loss, ops.coverage_loss(attention)


def _sequence(batch, length):
    return torch.randn(batch, length, SIZE)


def _lengths(batch, length):
    return length - torch.arange(batch)


def _pointer_inputs(batch, length):
    source = torch.randint(WORDS + 2, (batch, length))
    source[:, 0] = 7
    attention = torch.randn(batch, 4, length).softmax(2)
    inputs = {"hidden": _sequence(batch, 4), "gate_logit": torch.randn(batch, 4), "attention": attention}
    return inputs | {"source_ids": source, "target": source[:, :4].clone()}


def _two_sequences(batch, length):
    inputs = {"text": _sequence(batch, length), "video": _sequence(batch, 4)}
    return inputs | {"text_lengths": _lengths(batch, length), "video_lengths": _lengths(batch, 4)}


CASES = {
    "ConditionalSelfAttention": (
        lambda: fastdims.nn.ConditionalSelfAttention(SIZE, heads=1, layers=1),
        lambda b, n: {"x": _sequence(b, n), "condition": torch.randn(b, SIZE), "lengths": _lengths(b, n)},
    ),
    "CoAttention": (lambda: fastdims.nn.CoAttention(SIZE), _two_sequences),
    "AdditiveAttention": (
        lambda: fastdims.nn.AdditiveAttention(SIZE, SIZE, coverage=True),
        lambda b, n: {
            "query": torch.randn(b, SIZE),
            "memory": _sequence(b, n),
            "mask": torch.arange(n) < _lengths(b, n)[:, None],
            "coverage": torch.rand(b, n),
        },
    ),
    "BiLSTM": (
        lambda: fastdims.nn.BiLSTM(SIZE, 8),
        lambda b, n: {"x": _sequence(b, n), "lengths": _lengths(b, n)},
    ),
    "PointerGenerator": (lambda: Pointer("dense"), _pointer_inputs),
    "PointerGenerator.loss": (lambda: Pointer("loss"), _pointer_inputs),
    "PointerGenerator.topk": (lambda: Pointer("topk"), _pointer_inputs),
}
TRAINABLE = [name for name in CASES if not name.endswith("topk")]


def module_for(name, device):
    return CASES[name][0]().to(device)


def inputs_for(name, device, batch=2, length=5):
    inputs = CASES[name][1](batch, length)
    return {key: value.to(device).requires_grad_(value.is_floating_point()) for key, value in inputs.items()}


def loss_of(outputs):
    return sum(output.float().sin().sum() for output in tree_leaves(outputs))


def results(call, module, inputs):
    """The outputs, then the gradients of the inputs, then those of all weights as one vector."""
    outputs = tree_leaves(call(*inputs.values()))
    if not outputs[0].requires_grad:
        return outputs
    varying = [value for value in inputs.values() if value.requires_grad]
    gradients = torch.autograd.grad(loss_of(outputs), [*varying, *module.parameters()])
    return [*outputs, *gradients[: len(varying)], torch.cat([g.flatten() for g in gradients[len(varying) :]])]
