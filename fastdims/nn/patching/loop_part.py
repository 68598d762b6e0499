"""What the steps of a decoder's loop can share, while the loop itself stays the other repository's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastdims.nn.patching.fast_form import FastForm

_Made = TypeVar("_Made")
_STEPS_A_BLOCK = 32  # the loop's length is not known beforehand


class LoopPart(FastForm):
    """A module that a decoder calls at every step, with the same weights and the same memory."""

    _shared: dict[tuple[Any, ...], tuple[Tensor, Any]] | None = None

    @contextmanager
    def _in_loop(self) -> Iterator[None]:
        outer, self._shared = self._shared, {}
        try:
            yield
        finally:
            self._shared = outer

    def _once(self, make: Callable[[Tensor], _Made], tensor: Tensor) -> _Made:
        """`make(tensor)`, which a loop makes again only if the tensor changes."""
        if self._shared is None or tensor.is_inference():  # which does not count its changes
            return make(tensor)
        # Decoders pass a new view of the same memory at each step.
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor._version)
        key = (make, view, tensor.requires_grad, torch.is_grad_enabled())
        if key not in self._shared:
            self._shared[key] = (tensor, make(tensor))  # held, so that no other tensor gets its address
        _, made = self._shared[key]
        return made

    def _defers_gradients(self, like: Tensor) -> bool:
        """Only a CPU is known to gain: there, a large gradient at each step overflows the cache."""
        is_plain = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        return self._shared is not None and like.is_cpu and torch.is_grad_enabled() and is_plain

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right`, where every step has the same `right`."""
        if right.requires_grad and self._defers_gradients(right):
            return self._once(_SharedProduct, right)(left)
        return left @ right

    def _linear(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        if not self._defers_gradients(rows):
            return layer(rows)
        result = self._product(rows.flatten(0, -2), layer.weight.T).unflatten(0, rows.shape[:-1])
        return result if layer.bias is None else result + layer.bias

    def _results(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self._in_loop():
            return method(*arguments)


class _SharedProduct:
    """Gives `right` one gradient for a block of steps. Autograd would make one a step, and add them up."""

    def __init__(self, right: Tensor) -> None:
        self.right = right
        self.lefts: list[Tensor] = []
        self.taps: tuple[Tensor, ...] = ()

    def __call__(self, left: Tensor) -> Tensor:
        product = left @ self.right.detach()
        if len(self.lefts) == len(self.taps) or product.shape != self.taps[0].shape:
            self.lefts = []
            self.taps = _Taps.apply(self.right, self.lefts, product.shape)
        tap = self.taps[len(self.lefts)]
        self.lefts.append(left.detach().clone())
        return product + tap


class _Taps(torch.autograd.Function):
    """Zeros, one for each step of a block. Added to the steps' products, they collect their gradients."""

    @staticmethod
    def forward(ctx: Any, right: Tensor, lefts: list[Tensor], shape: torch.Size) -> tuple[Tensor, ...]:
        ctx.lefts = lefts  # which the steps fill in later
        ctx.set_materialize_grads(False)
        return tuple(right.new_zeros(()).expand(shape) for _ in range(_STEPS_A_BLOCK))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_products: Tensor | None) -> tuple[Tensor | None, None, None]:
        steps = [(left, d) for left, d in zip(ctx.lefts, d_products, strict=False) if d is not None]
        if not steps:
            return None, None, None
        lefts, upstream = (torch.cat(parts, -2) for parts in zip(*steps, strict=True))
        return lefts.mT @ upstream, None, None
