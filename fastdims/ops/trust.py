"""Decides between a kernel and PyTorch's path. A kernel runs only after it has checked itself on the card."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastdims.ops import dispatch
from fastdims.ops.dispatch import is_exporting
from fastdims.ops.trial import Draw, Trial, compare, time_as_graph
from fastdims.runtime.device import is_ampere_or_newer
from fastdims.runtime.toolchain import triton_fault
from fastdims.runtime.verdicts import Verdict, switch, verdict_on

Sizes = tuple[tuple[str, int], ...]

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_choices: dict[str, bool] = {}
_pinned: dict[str, bool] = {}


class _OnTrial(threading.local):
    """In a trial's own thread, the one kernel that runs."""

    active = False
    name: str | None = None


_on_trial = _OnTrial()


class Kernel:
    """An op's kernels, forward and backward, with the trial that compares them with the op's PyTorch path.

    Args:
        name: As `fastdims doctor` shows it.
        trial: Takes a `Draw` and the sizes given to `runs`, and returns a call of the op on drawn inputs.
        timed: Whether the library can be the faster. Then both are timed, and the faster runs.
    """

    by_name: ClassVar[dict[str, "Kernel"]] = {}

    def __init__(self, name: str, trial: Trial, *, timed: bool = False) -> None:
        self.name, self.trial, self.timed = name, trial, timed
        Kernel.by_name[name] = self

    def runs(self, like: Tensor, widths: Mapping[str, int], counts: Mapping[str, int] | None = None) -> bool:
        """Whether to launch the kernel, which the caller has found to fit the card's shared memory.

        Args:
            like: Gives the device and the floating type.
            widths: The model's own sizes and switches, which the trial gets as they are.
            counts: Sizes that change from batch to batch. The trial gets the next power of two; or, under
                `torch.compile`, where they may be symbols, its own defaults.
        """
        if _on_trial.active:
            return _on_trial.name == self.name
        if dispatch.forced == "torch" or like.dtype not in _KERNEL_TYPES or is_exporting():
            return False
        if dispatch.forced == "triton" or not like.is_cuda:
            return dispatch.forced == "triton"
        return _is_chosen(self.name, like.device, like.dtype, torch.is_grad_enabled(), _sizes(widths, counts))

    def check(self, device: torch.device, dtype: torch.dtype, training: bool, sizes: Sizes) -> Verdict:
        """Runs the trial in a new thread, which has none of the caller's autocast, hooks or modes."""
        with ThreadPoolExecutor(max_workers=1) as thread:
            return thread.submit(self._check, device, dtype, training, sizes).result()

    def _check(self, device: torch.device, dtype: torch.dtype, training: bool, sizes: Sizes) -> Verdict:
        def trial_with(kernel: str | None) -> Trial:
            def trial(draw: Draw) -> Callable[[], Any]:
                _on_trial.active, _on_trial.name = True, kernel
                return self.trial(draw, **dict(sizes))

            return trial

        ours, library = trial_with(self.name), trial_with(None)
        with torch.set_grad_enabled(training), torch.cuda.device(device if device.type == "cuda" else -1):
            if fault := compare(ours, library, device, dtype):
                return Verdict(fault)
            if not (self.timed and device.type == "cuda"):
                return Verdict()
            return Verdict(
                milliseconds=time_as_graph(ours, device, dtype),
                library_milliseconds=time_as_graph(library, device, dtype),
            )


def fastest(
    designs: Sequence[Kernel], like: Tensor, widths: Mapping[str, int], counts: Mapping[str, int]
) -> Kernel | None:
    """Of an op's timed kernels, the fastest that `runs`, or None. Untimed, it is the first that does."""
    running = [kernel for kernel in designs if kernel.runs(like, widths, counts)]
    if len(running) < 2 or dispatch.forced != "auto":
        return running[0] if running else None
    names = tuple(kernel.name for kernel in running)
    return running[_fastest(names, like.device, like.dtype, torch.is_grad_enabled(), _sizes(widths, counts))]


def why_no_kernels(device: torch.device) -> str | None:
    """Why every op takes its PyTorch path on this device, or None."""
    if device.type != "cuda":
        return "there is no GPU"
    if fault := triton_fault():
        return fault
    if not is_ampere_or_newer(device):
        return "the kernels need an Ampere GPU or a newer one"
    return "FASTDIMS_KERNELS is off" if switch("FASTDIMS_KERNELS") is False else None


@dispatch.constant_when_compiled
def _is_chosen(name: str, device: torch.device, dtype: torch.dtype, training: bool, sizes: Sizes) -> bool:
    if why_no_kernels(device):
        return False
    if switch("FASTDIMS_KERNELS"):
        return True
    key, verdict = _verdict(name, device, dtype, training, sizes)
    if verdict.fault or not Kernel.by_name[name].timed:
        return not verdict.fault
    _choices[key] = _pinned.get(key, not verdict.is_slower)
    return _choices[key]


@dispatch.constant_when_compiled
def _fastest(
    names: tuple[str, ...], device: torch.device, dtype: torch.dtype, training: bool, sizes: Sizes
) -> int:
    if switch("FASTDIMS_KERNELS"):
        return 0
    verdicts = dict(_verdict(name, device, dtype, training, sizes) for name in names)
    winner = min(verdicts, key=lambda key: (key not in _pinned, verdicts[key].milliseconds))
    _choices.update({key: key == winner for key in verdicts})
    return list(verdicts).index(winner)


def _sizes(widths: Mapping[str, int], counts: Mapping[str, int] | None) -> Sizes:
    sizes = [(name, operator.index(width)) for name, width in widths.items()]
    if counts and not torch.compiler.is_compiling():
        sizes += [(name, 1 << (count - 1).bit_length()) for name, count in counts.items()]
    return tuple(sizes)


def _verdict(
    name: str, device: torch.device, dtype: torch.dtype, training: bool, sizes: Sizes
) -> tuple[str, Verdict]:
    """The key of a case among the `choices`, and the verdict on it."""
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "tf32" if tf32 else str(dtype).removeprefix("torch.")
    described = [f"{size} {int(value)}" for size, value in sizes]
    case = ", ".join([precision, "training" if training else "inference", *described])
    check = partial(Kernel.by_name[name].check, device, dtype, training, sizes)
    return f"{name} ({case})", verdict_on(name, case, device, check)


def choices() -> dict[str, bool]:
    """For each case that timing has decided in this process, whether the kernel runs."""
    return _pinned | _choices


@contextmanager
def pinned(earlier: Mapping[str, bool]) -> Iterator[None]:
    """Repeats earlier `choices`, so that a resumed run rounds as before. A faulty kernel still never runs."""
    before = dict(_pinned)
    _pinned.update(earlier)
    for key in earlier:
        _choices.pop(key, None)
    try:
        yield
    finally:
        _pinned.clear()
        _pinned.update(before)
