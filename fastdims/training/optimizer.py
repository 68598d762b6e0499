"""Clipping by value and AdamW or Adagrad, over a model's weights laid out in one buffer."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

from fastdims.ops.dispatch import custom_op
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel
from fastdims.settings import OptimizerSettings

_ALIGNMENT = 64  # elements; kernels and cuBLAS load aligned weights faster
_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_ADAGRAD_START = 0.1  # TensorFlow's default, which the paper's code uses


class FlatOptimizer:
    """Keeps fp32 master weights, and points the parameters at a working copy in `dtype`.

    The learning rate and the step count are tensors, so a CUDA graph follows them. With the kernel, clipping,
    the update and the working copy are one pass over memory.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], settings: OptimizerSettings, dtype: torch.dtype
    ) -> None:
        self.settings, self._shapes = settings, [parameter.shape for parameter in parameters]
        sizes = (-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in self._shapes)
        *self._starts, total = accumulate(sizes, initial=0)
        self.master = torch.zeros(total, device=parameters[0].device)
        torch._foreach_copy_(self.views(self.master), [parameter.detach() for parameter in parameters])
        self.working, self.gradient = self.master.to(dtype), torch.zeros_like(self.master, dtype=dtype)
        for parameter, view in zip(parameters, self.views(self.working), strict=True):
            parameter.data = view

        self.adam = settings.name == "adam"
        self.squares = torch.full_like(self.master, 0.0 if self.adam else _ADAGRAD_START)
        self.momentum = self.master.new_zeros(total if self.adam else 0)
        self.steps = self.master.new_zeros(())
        self.learning_rate = self.master.new_full((), settings.learning_rate)
        self._gradients = self.views(self.gradient)
        self._state = [self.views(flat) for flat in (self.master, self.squares, self.momentum) if len(flat)]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a flat buffer."""
        places = zip(self._starts, self._shapes, strict=True)
        return [flat[start : start + shape.numel()].view(shape) for start, shape in places]

    def state(self) -> dict[str, Tensor]:
        return {
            name: getattr(self, name) for name in ("master", "squares", "momentum", "steps", "learning_rate")
        }

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """Each gradient is dense, sparse in its rows, or None for zero. They may be overwritten."""
        if self.master.is_cpu and not self._uses_kernel():
            self._step_in_place(gradients)
        else:
            self.gather(gradients)
            self.apply()

    def apply(self) -> None:
        """Update from `self.gradient`."""
        self.steps += 1
        if self._uses_kernel():
            working = None if self.working is self.master else self.working
            state = (self.master, self.squares, self.momentum, working, self.steps, self.learning_rate)
            _optimizer_step(self.gradient, *state, self.settings.clip_value, self.settings.weight_decay)
        else:
            self._update([self.gradient.float()], [self.master], [self.squares], [self.momentum])
            self.working.copy_(self.master)

    def _uses_kernel(self) -> bool:
        return _KERNEL.runs(self.working, widths={"adam": self.adam})

    def gather(self, gradients: Sequence[Tensor | None]) -> None:
        """Copy into `self.gradient`."""
        present = [
            (to, g.to_dense()) for to, g in zip(self._gradients, gradients, strict=True) if g is not None
        ]
        if len(present) < len(gradients):
            self.gradient.zero_()
        for contiguous in (True, False):  # one strided tensor would make torch copy them all one by one
            if pairs := [pair for pair in present if pair[1].is_contiguous() == contiguous]:
                torch._foreach_copy_([to for to, _ in pairs], [gradient for _, gradient in pairs])

    def _step_in_place(self, gradients: Sequence[Tensor | None]) -> None:
        """The CPU is bound by memory, so it updates from the gradients where they lie."""
        self.steps += 1
        dense: list[tuple[Tensor, ...]] = []
        used_rows = []
        for gradient, zeros, *state in zip(gradients, self._gradients, *self._state, strict=True):
            if gradient is not None and gradient.is_sparse:
                gradient = gradient.coalesce()
                rows, values = gradient.indices()[0], gradient.values()
                if not (self.adam or self.settings.weight_decay):  # Adagrad leaves the other rows as they are
                    picked = [tensor[rows] for tensor in state]
                    self._update([values.float()], *([tensor] for tensor in picked))
                    for tensor, updated in zip(state, picked, strict=True):
                        tensor[rows] = updated
                    continue
                gradient = zeros.index_copy_(0, rows, values)
                used_rows.append((zeros, rows))
            dense.append(((zeros if gradient is None else gradient).float().contiguous(), *state))
        self._update(*map(list, zip(*dense, strict=True)))
        for zeros, rows in used_rows:
            zeros.index_fill_(0, rows, 0)
        self.working.copy_(self.master)

    def _update(
        self,
        gradients: list[Tensor],
        weights: list[Tensor],
        squares: list[Tensor],
        momenta: Sequence[Tensor] = (),
    ) -> None:
        clip, rate = self.settings.clip_value, self.learning_rate
        for gradient in gradients:
            gradient.clamp_(-clip, clip)
        if self.settings.weight_decay:
            torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
        steps = list((self.steps - 1).repeat(len(weights)))  # torch counts them up itself
        shared: dict[str, Any] = {"fused": True, "weight_decay": 0.0, "eps": _EPSILON, "maximize": False}
        if self.adam:
            betas: dict[str, Any] = {"beta1": _BETAS[0], "beta2": _BETAS[1], "amsgrad": False}
            adam(weights, gradients, list(momenta), squares, [], steps, lr=rate, **betas, **shared)
        elif rate.is_cpu:
            adagrad(weights, gradients, squares, steps, lr=rate.item(), lr_decay=0.0, **shared)
        else:  # torch's own reads the rate back
            for gradient, weight, square in zip(gradients, weights, squares, strict=True):
                weight.addcdiv_(gradient * -rate, square.addcmul_(gradient, gradient).sqrt().add_(_EPSILON))


@custom_op(lambda *_: None, mutates=("master", "squares", "momentum", "working"))
def _optimizer_step(
    gradient: Tensor,
    master: Tensor,
    squares: Tensor,
    momentum: Tensor,
    working: Tensor | None,
    steps: Tensor,
    learning_rate: Tensor,
    clip_value: float,
    weight_decay: float,
) -> None:
    from fastdims_kernels import optimizer

    state = (master, squares, momentum, working, steps, learning_rate)
    optimizer.step(gradient, *state, clip_value, weight_decay, *_BETAS, _EPSILON)


def _trial(draw: Draw, *, adam: bool) -> Callable[[], Any]:
    weight = nn.Parameter(draw.normal(5000).detach())
    gradients = draw.normal(3, 5000, scale=2.0).detach()
    settings = OptimizerSettings(name="adam" if adam else "adagrad", learning_rate=0.1, weight_decay=0.1)

    @torch.no_grad()
    def three_steps() -> tuple[Tensor, ...]:
        optimizer = FlatOptimizer([weight], settings, draw.dtype)
        start = optimizer.master.clone()
        for gradient in gradients:
            optimizer.step([gradient.clone()])
        return optimizer.master - start, optimizer.squares, optimizer.working

    return three_steps


_KERNEL = Kernel("optimizer kernel", _trial)
