"""Counts what a training step and a search step ask a GPU to run, beside the baseline. Needs no GPU.

    python -m bench.launches

A launch is a Triton kernel, or a torch op that computes. A library op may start several kernels, and an LSTM
of the baseline starts hundreds, but each counts as one.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from bench.baseline import search
from bench.baseline.strong import StrongDIMS
from bench.baseline.training import BaselineStep
from bench.workloads import of_preset, optimizer_of
from fastdims import DIMS
from fastdims.model.predictor import Predictor
from fastdims.ops import use_backend
from fastdims.settings import SearchSettings
from fastdims.training.step import TrainingStep

_KEYS = torch._C.DispatchKey
_NO_WORK = ("empty", "_unsafe_view", "_local_scalar_dense", "record_function")


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fastdims":  # count what it does inside
            with self:
                return op.redispatch(torch._C.DispatchKeySet(_KEYS.CPU), *args, **kwargs or {})
        if op.has_kernel_for_dispatch_key(_KEYS.CompositeImplicitAutograd):
            with self:
                return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs or {})
        nothing = op.is_view or any(word in op.name() for word in _NO_WORK)
        if not (nothing or (op is torch.ops.aten.copy_.default and args[0] is args[1])):
            self.launches[op.name()] += 1
        return op(*args, **kwargs or {})


def count(job: Callable[[], Any]) -> Counter[str]:
    """The job's launches by name. Its kernels are not run."""
    counting = _Counting()

    def launch(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *_, **__: counting.launches.update([kernel.fn.__name__])

    with (
        patch.object(triton.runtime.jit.KernelInterface, "__getitem__", launch),
        use_backend("triton"),
        counting,
    ):
        job()
    return counting.launches


def table(vocabulary: int = 1000) -> dict[str, dict[str, int]]:
    """With the default preset at batch 48; the counts do not depend on the vocabulary's."""
    workload = of_preset("default", rows=48)
    workload = replace(workload, config=replace(workload.config, vocab_size=vocabulary))
    batch, config, settings = workload.batch(), workload.config, optimizer_of(workload)
    step = TrainingStep(DIMS(config), settings, dtype=torch.bfloat16)
    step.model.embedding.sparse = False  # as on a GPU
    model, baseline = step.model, StrongDIMS(config)
    baseline_step = BaselineStep(baseline, settings)
    halves = batch._replace(frames=batch.frames.bfloat16())

    def search_step(run: Callable[[SearchSettings], Any]) -> int:
        longer, shorter = (count(lambda n=n: run(SearchSettings(max_length=n))).total() for n in (5, 4))
        return longer - shorter

    def ours(rules: SearchSettings) -> Any:
        with torch.no_grad():
            return list(Predictor(model, rules, dtype=torch.bfloat16)._stages(halves))

    return {
        "training step": {
            "fastdims": count(lambda: step(halves)).total(),
            "eager": count(lambda: baseline_step(batch)).total(),
        },
        "search step": {
            "fastdims": search_step(ours),
            "eager": search_step(lambda rules: search.predict(baseline, batch, rules, early_exit=False)),
        },
    }


if __name__ == "__main__":
    for job, counts in table().items():
        print(f"{job}: {counts['fastdims']} launches, against the baseline's {counts['eager']}")
