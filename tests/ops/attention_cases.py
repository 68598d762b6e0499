"""An attention module beside its textbook twin, as functions of their inputs and parameters."""

from dataclasses import dataclass

import torch
from torch.func import functional_call

import fastdims.nn
from bench.baseline import attention as baseline
from tests.oracle import assert_same_function


@dataclass
class Case:
    module: torch.nn.Module
    textbook: torch.nn.Module
    inputs: dict

    @property
    def values(self):
        return self.inputs | {name: weight.detach() for name, weight in self.module.named_parameters()}

    def function(self, module):
        names, count = list(self.values), len(self.inputs)
        return lambda *all: functional_call(
            module, dict(zip(names[count:], all[count:], strict=True)), all[:count]
        )

    def check(self, dtype, change=lambda tensor: tensor):
        values = {name: None if value is None else change(value) for name, value in self.values.items()}
        assert_same_function(self.function(self.module), self.function(self.textbook), values, dtype)


class CoAttentionCase(Case):
    """Compares each projection as one matrix [W | b].

    A softmax ignores a shift, so the terms of a bias's gradient cancel, down to exactly zero. Its rounding
    error, in the textbook form too, has the scale of those terms, which is the scale of W's gradient.
    """

    @property
    def values(self):
        parts = {"text map": self.module.text, "video map": self.module.video}
        return self.inputs | {
            name: torch.column_stack([f.weight, f.bias]).detach() for name, f in parts.items()
        }

    def function(self, module):
        def call(*values):
            maps = dict(zip(("text", "video"), values[4:], strict=True))
            weights = {f"{name}.weight": matrix[:, :-1] for name, matrix in maps.items()}
            biases = {f"{name}.bias": matrix[:, -1] for name, matrix in maps.items()}
            return functional_call(module, weights | biases, values[:4])

        return call


def _case(name, settings, inputs, device, dtype):
    module, textbook = (getattr(home, name)(*settings).to(device, dtype) for home in (fastdims.nn, baseline))
    with torch.no_grad():
        for weight in module.parameters():
            if weight.dim() == 1:  # many start as 0 or 1, which would hide faults
                weight += 0.2 * torch.randn_like(weight)
    for key, value in inputs.items():
        if value is not None:
            value = torch.as_tensor(value, device=device)
            inputs[key] = value.to(dtype) if value.is_floating_point() else value
    return (CoAttentionCase if name == "CoAttention" else Case)(module, textbook, inputs)


def self_attention(device, dtype, segments=3, size=32, heads=2, layers=2, lengths=(3, 1), feedforward=None):
    batch = 2 if lengths is None else len(lengths)
    inputs = {
        "x": torch.randn(batch, segments, size),
        "condition": torch.randn(batch, size),
        "lengths": lengths,
    }
    case = _case("ConditionalSelfAttention", (size, heads, layers, feedforward), inputs, device, dtype)
    if dtype.itemsize == 2:  # keep each ReLU far from its kink, where one rounding would switch a gradient
        for layer in case.module.layers:
            layer.linear1.bias.data.sign_()
            layer.linear1.weight.data *= 0.3
    return case


def co_attention(device, dtype, normalize="softmax", words=7, segments=3, size=32, lengths=((7, 4), (2, 3))):
    batch = len(lengths[0] or lengths[1] or "ab")
    inputs = {"text": torch.randn(batch, words, size), "video": torch.randn(batch, segments, size)}
    inputs |= {"text_lengths": lengths[0], "video_lengths": lengths[1]}
    return _case("CoAttention", (size, normalize), inputs, device, dtype)


def additive_attention(device, dtype, steps=3, source=7, size=24, lengths=(7, 4), coverage=True):
    queries = (2 if lengths is None else len(lengths), *([steps] if steps else []))
    inputs = {"query": torch.randn(*queries, 20), "memory": torch.randn(queries[0], source, 12), "mask": None}
    if lengths is not None:
        inputs["mask"] = (torch.arange(source) < torch.tensor(lengths)[:, None]).roll(1, 1)
    inputs["coverage"] = torch.rand(*queries, source) if coverage else None
    case = _case("AdditiveAttention", (20, 12, size, coverage), inputs, device, dtype)
    case.module.score.weight.data *= 4
    return case
