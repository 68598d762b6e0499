"""Runs each kernel in bf16 and compares it with the PyTorch path in fp32, for `fastdims doctor`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastdims import nn
from fastdims.model.batch import Batch
from fastdims.model.config import EOS, DIMSConfig
from fastdims.model.dims import DIMS
from fastdims.model.predictor import Predictor
from fastdims.ops import use_backend
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep

_LARGEST_ERROR = 0.1  # of a result's norm: bf16 gives about 0.02, and a broken kernel about 1
_WORDS, _WIDTH = 300, 128


class _Cases:
    """Each case returns the tensors to compare. Inputs are drawn on the CPU, the same for both sides."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.lengths = torch.tensor([9, 4], device=device)
        self.source = torch.randint(EOS + 1, _WORDS, (2, 9)).to(device)
        self.batch = Batch(self.source, self.lengths, self.source[:, :3])

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape).to(self.device, self.dtype)

    def through(self, module: torch.nn.Module, *inputs: Any, method: str = "forward") -> list[Tensor]:
        """The outputs, and the gradient of the weights."""
        outputs = tree_leaves(getattr(module.to(self.device, self.dtype), method)(*inputs))
        torch.cat([output.float().flatten() for output in outputs]).sin().sum().backward()
        return [*outputs, torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])]

    def bilstm(self) -> list[Tensor]:
        return self.through(nn.BiLSTM(_WIDTH, _WIDTH), self.normal(2, 9, _WIDTH), self.lengths)

    def self_attention(self) -> list[Tensor]:
        inputs = (self.normal(2, 9, _WIDTH), self.normal(2, _WIDTH), self.lengths)
        return self.through(nn.ConditionalSelfAttention(_WIDTH, heads=2, layers=1), *inputs)

    def co_attention(self, normalize: Any) -> list[Tensor]:
        inputs = (self.normal(2, 9, _WIDTH) / 4, self.normal(2, 9, _WIDTH) / 4, self.lengths, self.lengths)
        return self.through(nn.CoAttention(_WIDTH, normalize), *inputs)

    def additive_attention(self) -> list[Tensor]:
        inputs = (self.normal(2, 3, _WIDTH), self.normal(2, 9, _WIDTH))
        return self.through(nn.AdditiveAttention(_WIDTH, _WIDTH), *inputs)

    def pointer(self, method: str) -> list[Tensor]:
        inputs = (self.normal(2, 3, _WIDTH), self.normal(2, 3), self.normal(2, 3, 9).softmax(2), self.source)
        last = self.batch.target if method == "loss" else _WORDS
        return self.through(nn.PointerGenerator(_WIDTH, _WORDS), *inputs, last, method=method)

    def model(self) -> DIMS:
        return DIMS(DIMSConfig(vocab_size=_WORDS, frame_feature_size=0, dropout=0.0, word_dropout=0.0))

    def cover_selector(self) -> list[Tensor]:
        config = DIMSConfig(
            _WORDS,
            frame_feature_size=8,
            summary=False,
            conditional_self_attention=False,
            global_attention=False,
        )
        batch = self.batch._replace(
            frames=self.normal(2, 9, 8), frame_count=self.lengths, cover=self.lengths - 1
        )
        return self.through(DIMS(config).eval(), batch)

    def beam_search(self) -> list[Tensor]:
        """Three calls, of which a GPU replays the last two."""
        predictor = Predictor(self.model(), SearchSettings(beams=2, max_length=2), self.device, self.dtype)
        return tree_leaves([predictor(self.batch).scores for _ in range(3)])

    def training(self) -> list[Tensor]:
        step = TrainingStep(self.model(), OptimizerSettings("adagrad", 0.01), self.device, self.dtype)
        before = step.optimizer.master.clone()
        return [*(step(self.batch) for _ in range(3)), step.optimizer.master - before]


_CASES: dict[str, Callable[[_Cases], list[Tensor]]] = {
    "BiLSTM": _Cases.bilstm,
    "conditional self-attention": _Cases.self_attention,
    "co-attention": partial(_Cases.co_attention, normalize="none"),
    "co-attention with softmax": partial(_Cases.co_attention, normalize="softmax"),
    "additive attention": _Cases.additive_attention,
    "pointer loss": partial(_Cases.pointer, method="loss"),
    "copy distribution": partial(_Cases.pointer, method="forward"),
    "cover selector": _Cases.cover_selector,
    "decoder step, top k and beam selection": _Cases.beam_search,
    "decoder and optimizer": _Cases.training,
}


def check_kernels(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Each check's name, with what went wrong or None."""
    for name, case in _CASES.items():
        try:
            actual = _run(case, "triton", device, torch.bfloat16)
            expected = _run(case, "torch", torch.device("cpu"), torch.float32)
            errors = [
                (a.cpu() - e).norm() / e.norm().clamp(min=1e-6) for a, e in zip(actual, expected, strict=True)
            ]
            worst = torch.stack(errors).max().item()
            fault = None if worst <= _LARGEST_ERROR else f"differs from the PyTorch path by {worst:.0%}"
        except Exception as error:  # whatever a driver or compiler raises is the finding
            fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        yield name, fault


def _run(case: Callable[[_Cases], list[Tensor]], backend: Any, *where: Any) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]), use_backend(backend):
        torch.default_generator.manual_seed(0)
        return [tensor.detach() for tensor in case(_Cases(*where))]
