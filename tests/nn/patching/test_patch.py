import pickle
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastdims
from tests.nn.patching import stand_ins

TWO, THREE = stand_ins.opennmt(2), stand_ins.opennmt(3)
SUMMARIZER = stand_ins.pointer_summarizer(None, vocab_size=40, emb_dim=6, hidden_dim=10, is_coverage=False)


class Generator(TWO.CopyGenerator):
    """A subclass with another name, which pickle can find."""


def generator():
    return Generator(8, 20, 1)


def arguments():
    return torch.randn(4, 8), torch.rand(4, 5), torch.rand(5, 2, 3)


def test_keeps_the_module_its_parameters_and_its_hooks():
    model, calls = nn.ModuleDict({"output": generator(), "other": nn.Linear(2, 2)}), []
    module, weights = model.output, list(model.parameters())
    module.register_forward_hook(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()

    assert str(fastdims.patch(model)) == "swapped output: OpenNMT-py 2 CopyGenerator"
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.output is module and isinstance(module, Generator) and type(module) is not Generator
    assert all(
        now is before and now.grad is None for now, before in zip(model.parameters(), weights, strict=True)
    )
    module(*arguments())
    assert calls == [1]
    assert fastdims.patch(model).left == {"output": "it is already patched"}


@pytest.mark.parametrize("copy", [deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_stays_patched(copy):
    fastdims.patch(module := generator())
    twin, inputs = copy(module), arguments()
    assert type(twin) is type(module) and twin.linear.weight is not module.linear.weight
    assert torch.equal(twin(*inputs), module(*inputs))


def test_works_on_any_device_type_and_mode():
    module = generator().to("meta", torch.float16).requires_grad_(False).eval()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert fastdims.patch(module).swapped
    assert not module.training


def test_a_patched_module_compiles():
    fastdims.patch(attention := TWO.GlobalAttention(8))
    inputs = (torch.randn(2, 3, 8), torch.randn(2, 5, 8), torch.tensor([5, 2]))
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), attention(*inputs))


def test_an_object_that_holds_modules():
    shared = generator()
    report = fastdims.patch(SimpleNamespace(first=shared, again=shared, steps=3))
    assert (list(report.swapped), report.left) == (["first"], {})
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        fastdims.patch("model.pt")


class Encoder(nn.Module):
    """Another library's."""


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.LSTM(2, 2), Encoder()], ids=lambda m: type(m).__name__)
def test_with_nothing_to_swap_the_report_points_to_the_other_routes(model):
    report = fastdims.patch(model)
    assert not report.swapped
    assert "fastdims.with_copy_head" in str(report) and "fastdims.ops.pointer_generator_loss" in str(report)


class Sharpened(Generator):
    def forward(self, hidden, attn, src_map):
        return super().forward(hidden, attn.square(), src_map)


class Detached(Generator):
    def forward(self, hidden, attn, src_map):
        return super().forward(hidden, attn.detach(), src_map)


class WithDropout(Generator):
    def forward(self, hidden, attn, src_map):
        return super().forward(nn.functional.dropout(hidden, 0.1, self.training), attn, src_map)


class TimeOrdered(Generator):
    def forward(self, hidden, attn, src_map):
        return super().forward(hidden, attn, src_map.transpose(0, 1))


class WithTemperature(Generator):
    def forward(self, hidden, attn, src_map, temperature=1.0):
        return super().forward(hidden / temperature, attn, src_map)


class Unfinished(Generator):
    def forward(self, hidden, attn, src_map):
        raise NotImplementedError("later")


def changed(module, change):
    change(module)
    return module


def squashed_decoder():
    decoder = SUMMARIZER.Decoder()
    decoder.out1 = nn.Sequential(decoder.out1, nn.Tanh())
    return decoder


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Sharpened(8, 20, 1), "outputs or gradients differ"),
        (Detached(8, 20, 1), "outputs or gradients differ"),
        (WithDropout(8, 20, 1), "outputs or gradients differ"),
        (TimeOrdered(8, 20, 1), "outputs or gradients differ"),
        (WithTemperature(8, 20, 1), "takes (hidden, attn, src_map, temperature)"),
        (Unfinished(8, 20, 1), "NotImplementedError: later"),
        (THREE.GlobalAttention(8, attn_type="cosine"), "its attn_type is 'cosine'"),
        (
            changed(THREE.GlobalAttention(8), lambda m: setattr(m, "attn_func", "sparsemax")),
            "its attn_func is",
        ),
        (squashed_decoder(), "no plain torch.nn.Linear called out1"),
        (changed(SUMMARIZER.Decoder(), lambda m: delattr(m, "p_gen_linear")), "called p_gen_linear"),
        (changed(generator(), lambda m: nn.utils.parametrizations.weight_norm(m.linear)), "called linear"),
        (changed(generator(), lambda m: m.linear.register_forward_hook(print)), "its linear has hooks"),
        (changed(generator(), lambda m: setattr(m, "forward", print)), "replaced its forward"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_differs_is_left_with_a_reason(module, reason):
    kind, report = type(module), fastdims.patch(module)
    assert type(module) is kind
    assert reason in report.left[kind.__name__]
    assert f"left {kind.__name__}: " in str(report)


def test_the_fused_loss_needs_a_patched_generator():
    fastdims.patch(criterion := TWO.CopyGeneratorLoss(20, False, 1))
    with pytest.raises(TypeError, match="generator must be"):
        criterion.fused(generator(), *arguments(), torch.zeros(4).long(), torch.zeros(4).long())
