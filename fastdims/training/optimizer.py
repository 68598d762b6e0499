"""Clipping by value and AdamW or Adagrad, over a model's weights laid out in one buffer."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

from fastdims import native
from fastdims.ops.dispatch import custom_op, runs_natively
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel
from fastdims.settings import OptimizerSettings

_ALIGNMENT = 64  # elements; kernels and cuBLAS load aligned weights faster
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_ADAGRAD_START = 0.1  # TensorFlow's default, which the paper's code uses


class FlatOptimizer:
    """Keeps fp32 master weights, and points the parameters at a working copy in `dtype`.

    The learning rate and the step count are tensors, so a CUDA graph follows them. With a kernel, clipping,
    the update and the working copy are one pass over memory, which reads each gradient where it lies.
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
        self._gradients, self._zero = self.views(self.gradient), self.working.new_zeros(())

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a flat buffer."""
        extents = zip(self._starts, self._shapes, strict=True)
        return [flat[start : start + shape.numel()].view(shape) for start, shape in extents]

    def state(self) -> dict[str, Tensor]:
        return {
            name: getattr(self, name) for name in ("master", "squares", "momentum", "steps", "learning_rate")
        }

    def step(self, gradients: Sequence[Tensor | None], scale: float = 1.0) -> None:
        """Each gradient is dense, sparse in its rows, or None for zero. It counts `scale` times."""
        uses_kernel = self._uses_kernel()
        if not uses_kernel and runs_natively(self.master):
            self._step_natively(gradients, scale)
            return
        if scale != 1:
            gradients = [None if gradient is None else gradient * scale for gradient in gradients]
        if uses_kernel:
            self._step_by_kernel(gradients)
        elif self.master.is_cpu and not self.adam:
            self._step_adagrad_on_cpu(gradients)
        else:
            self.gather(gradients)
            self.apply()

    def apply(self) -> None:
        """Update from `self.gradient`."""
        if self._uses_kernel():
            self._step_by_kernel(self._gradients)
        elif runs_natively(self.master):
            self._step_natively(self._gradients, scale=1.0)
        else:
            self._step_in_pytorch()

    def _uses_kernel(self) -> bool:
        widths = {"adam": self.adam, "decays": self.settings.weight_decay > 0, "tensors": len(self._shapes)}
        return _KERNEL.runs(self.working, widths)

    def _step_by_kernel(self, gradients: Sequence[Tensor | None]) -> None:
        self.steps += 1
        _optimizer_step(
            master=self.master,
            squares=self.squares,
            momentum=self.momentum if self.adam else None,
            working=None if self.working is self.master else self.working,
            gradients=[
                self._zero.expand(shape) if gradient is None else gradient.to_dense().to(self.working.dtype)
                for gradient, shape in zip(gradients, self._shapes, strict=True)
            ],
            starts=self._starts,
            steps=self.steps,
            learning_rate=self.learning_rate,
            clip_value=self.settings.clip_value,
            weight_decay=self.settings.weight_decay,
        )

    def gather(self, gradients: Sequence[Tensor | None]) -> None:
        """Copy into `self.gradient`."""
        if any(gradient is None for gradient in gradients):
            self.gradient.zero_()
        for contiguous in (True, False):  # one strided tensor would make torch copy them all one by one
            destinations, sources = [], []
            for destination, gradient in zip(self._gradients, gradients, strict=True):
                if gradient is not None and not gradient.is_sparse and gradient.is_contiguous() == contiguous:
                    destinations.append(destination)
                    sources.append(gradient)
            if sources:
                torch._foreach_copy_(destinations, sources)
        for destination, gradient in zip(self._gradients, gradients, strict=True):
            if gradient is not None and gradient.is_sparse:
                destination.zero_().add_(gradient)

    def _step_natively(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        self.steps += 1
        native.call(
            "optimizer_step",
            gradients=list(gradients),
            starts=self._starts,
            sizes=[shape.numel() for shape in self._shapes],
            weights=self.master,
            squares=self.squares,
            momentum=self.momentum if self.adam else None,
            step=self.steps.item(),
            learning_rate=self.learning_rate.item(),
            gradient_scale=scale,
            clip_value=self.settings.clip_value,
            weight_decay=self.settings.weight_decay,
            beta1=_BETA1,
            beta2=_BETA2,
            epsilon=_EPSILON,
        )
        self.working.copy_(self.master)

    def _step_adagrad_on_cpu(self, gradients: Sequence[Tensor | None]) -> None:
        """It leaves a weight with no gradient as it is, and those are most of an embedding."""
        clip, rate = self.settings.clip_value, self.learning_rate.item()

        def update(weight: Tensor, squares: Tensor, gradient: Tensor) -> None:
            adagrad(
                params=[weight],
                grads=[gradient.float().clamp(-clip, clip).contiguous()],
                state_sums=[squares],
                state_steps=[self.steps.clone()],  # which it counts up
                fused=True,
                lr=rate,
                weight_decay=0.0,
                lr_decay=0.0,
                eps=_EPSILON,
                maximize=False,
            )

        self.steps += 1
        if self.settings.weight_decay:
            self.master.mul_(1 - rate * self.settings.weight_decay)
        states = zip(self.views(self.master), self.views(self.squares), gradients, strict=True)
        for weight, squares, gradient in states:
            if gradient is not None and gradient.is_sparse:
                summed = gradient.coalesce()
                (rows,) = summed.indices()
                used_weight, used_squares = weight[rows], squares[rows]
                update(used_weight, used_squares, summed.values())
                weight[rows], squares[rows] = used_weight, used_squares
            elif gradient is not None:
                update(weight, squares, gradient)
        self.working.copy_(self.master)

    def _step_in_pytorch(self) -> None:
        clip, rate = self.settings.clip_value, self.learning_rate
        gradient = self.gradient.float().clamp_(-clip, clip)
        if self.settings.weight_decay:
            self.master.mul_(1 - rate * self.settings.weight_decay)
        if self.adam:
            adam(
                params=[self.master],
                grads=[gradient],
                exp_avgs=[self.momentum],
                exp_avg_sqs=[self.squares],
                max_exp_avg_sqs=[],
                state_steps=[self.steps],  # which it counts up
                fused=True,
                amsgrad=False,
                beta1=_BETA1,
                beta2=_BETA2,
                lr=rate,
                weight_decay=0.0,
                eps=_EPSILON,
                maximize=False,
            )
        else:  # torch's own Adagrad reads the rate back
            self.steps += 1
            root = self.squares.addcmul_(gradient, gradient).sqrt().add_(_EPSILON)
            self.master.addcdiv_(gradient.mul_(-rate), root)
        self.working.copy_(self.master)


@custom_op(lambda: None, mutates=("master", "squares", "momentum", "working"))
def _optimizer_step(
    master: Tensor,
    squares: Tensor,
    momentum: Tensor | None,
    working: Tensor | None,
    gradients: list[Tensor],
    starts: list[int],
    steps: Tensor,
    learning_rate: Tensor,
    clip_value: float,
    weight_decay: float,
) -> None:
    from fastdims_kernels import optimizer

    optimizer.step(
        gradients=gradients,
        starts=starts,
        master=master,
        squares=squares,
        momenta=momentum,
        working=working,
        steps=steps,
        learning_rate=learning_rate,
        clip_value=clip_value,
        weight_decay=weight_decay,
        beta1=_BETA1,
        beta2=_BETA2,
        epsilon=_EPSILON,
    )


def _trial(draw: Draw, *, adam: bool, decays: bool = True, tensors: int = 3) -> Callable[[], Any]:
    """The first tensor spans several programs, and the gradients are strided and partly zero."""
    shapes = [(150, 33)] + [(7, 5)] * (tensors - 1)
    weights = [nn.Parameter(draw.normal(*shape).detach()) for shape in shapes]
    drawn = [draw.normal(3, rows, columns + 1, scale=2.0).detach() for rows, columns in shapes]
    for gradients in drawn:
        gradients[:, ::3] = 0
    name: Any = "adam" if adam else "adagrad"
    settings = OptimizerSettings(name=name, learning_rate=0.1, weight_decay=0.1 if decays else 0.0)

    @torch.no_grad()
    def three_steps() -> tuple[Tensor, ...]:
        optimizer = FlatOptimizer(weights, settings, draw.dtype)
        start = optimizer.master.clone()
        for step in range(3):
            optimizer.step([gradients[step, :, 1:] for gradients in drawn])
        return optimizer.master - start, optimizer.squares, optimizer.working

    return three_steps


_KERNEL = Kernel("optimizer kernel", _trial)
