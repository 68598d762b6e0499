"""One training step: forward, backward, clipping and update, as a single CUDA graph on a GPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, distributed, nn

from fastdims.model.batch import Batch
from fastdims.model.dims import Losses
from fastdims.model.graphs import runner
from fastdims.ops.dispatch import runs_natively
from fastdims.runtime.device import fastest_dtype
from fastdims.runtime.distributed import world_size
from fastdims.settings import OptimizerSettings
from fastdims.training.optimizer import FlatOptimizer


class TrainingStep:
    """Takes over a module that maps a `Batch` to `Losses`, and trains its parameters that require a gradient.

    In a process group, every process must call it equally often, and all make the update of their joined
    batch.

    Args:
        model: Such as `DIMS`. It is moved to the device and the type.
        settings: The optimizer and its rates.
        device: On a GPU, each shape of batch becomes one CUDA graph.
        dtype: Of the model's weights; the device's fastest by default. The optimizer keeps them in fp32.

    Example:
        >>> step = TrainingStep(DIMS(DIMSConfig(vocab_size=100, frame_feature_size=0)), OptimizerSettings())
        >>> source = torch.randint(4, 100, (2, 9))
        >>> loss = step(Batch(source, source_length=torch.tensor([9, 5]), target=source[:, :3]))
    """

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.model = model.to(self.device, torch.float32).train()
        self._shared = world_size() > 1
        if self._shared:
            for tensor in model.state_dict().values():
                distributed.broadcast(tensor, 0)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._fixed = {name: w.clone() for name, w in model.state_dict().items() if name not in self._trained}
        dtype = dtype or fastest_dtype(self.device, large=False)
        self.optimizer = FlatOptimizer(list(self._trained.values()), settings, dtype)
        model.to(dtype)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.sparse = self.device.type == "cpu"
        sizes = sum(weight.numel() for weight in self._trained.values())
        case = f"{type(model).__name__}, {sizes:,} weights, {settings.name}, {dtype}"
        changed = [*self.optimizer.state().values(), self.optimizer.working, *model.buffers()]
        if self._shared:
            changed.append(self.optimizer.gradient)
        self._run = runner(self.device, "the training step's graph", case, state=changed)

    def __call__(self, batch: Batch) -> Tensor:
        """Updates the model once.

        Args:
            batch: On any device.

        Returns:
            The mean loss of a row, on the device: reading it waits for the step.
        """
        (result,) = self._run(self._step, batch)
        if not self._shared:
            return result.clone()
        # Outside the graph: NCCL needs all processes to replay or none, and each meets its own shapes.
        for sums in (result, self.optimizer.gradient):
            distributed.all_reduce(sums)
        total, rows = result.unbind()
        rows = rows.clamp(min=1)
        self.optimizer.gradient /= rows
        self.optimizer.apply()
        return total / rows

    def _step(self, batch: Batch) -> Iterator[Tensor]:
        """Alone, the whole step and its loss. In a group, this process's gradient, total loss and rows."""
        total, rows = self.model(batch).total, batch.source_length.clamp(max=1).sum()
        weights = list(self._trained.values())
        divisor = torch.ones_like(rows) if self._shared else rows.clamp(min=1)
        # The CPU's kernel divides as it updates, which spares the loss a pass over its largest gradient.
        divides_late = runs_natively(self.optimizer.working)
        gradients: Sequence[Tensor | None] = [None] * len(weights)
        if total.requires_grad:
            upstream = None if divides_late else divisor.reciprocal()
            gradients = torch.autograd.grad(total, weights, upstream, allow_unused=True)
        if self._shared:
            self.optimizer.gather(gradients)
            yield torch.stack([total.detach(), rows.to(total.dtype)])
        else:
            self.optimizer.step(gradients, scale=1 / divisor.item() if divides_late else 1.0)
            yield total.detach() / divisor

    @torch.no_grad()
    def loss(self, batch: Batch) -> Losses:
        """Without dropout or an update."""
        try:
            return self.model.eval()(batch.to(self.device))
        finally:
            self.model.train()

    def set_learning_rate(self, rate: float) -> None:
        self.optimizer.learning_rate.fill_(rate)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's state dict, in fp32 on the CPU. What is not trained is as it came."""
        trained = zip(self._trained, self.optimizer.views(self.optimizer.master), strict=True)
        return {name: weight.to("cpu", copy=True) for name, weight in (self._fixed | dict(trained)).items()}

    def state_dict(self) -> dict[str, Tensor]:
        """All that training changes, by parameter name, copied to the CPU."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._state().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        own = self._state()
        if differing := [
            n for n in own | state if n not in own or n not in state or own[n].shape != state[n].shape
        ]:
            raise ValueError(f"the saved state is of another model or optimizer: {differing[0]} differs")
        for name, tensor in own.items():
            tensor.copy_(state[name])
        self.optimizer.working.copy_(self.optimizer.master)

    def _state(self) -> dict[str, Tensor]:
        state = {}
        for kind, flat in self.optimizer.state().items():
            if flat.dim() == 0:
                state[kind] = flat
            elif len(flat):
                state |= {
                    f"{kind}.{name}": view
                    for name, view in zip(self._trained, self.optimizer.views(flat), strict=True)
                }
        return state
